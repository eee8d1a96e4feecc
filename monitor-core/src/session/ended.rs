//! How a session ended, and how far the removal of its files has come. `cleanup.rs` drives this.

use super::handover::Handover;
use crate::{Death, Ending, KeepReason, Kind, Moment, Origin, SessionFile};

#[derive(Clone, Debug)]
pub struct Ended {
    ending: Ending,
    /// The ending was first seen at this time. After a restart of the monitor, that is before `since`.
    first_seen_at: Moment,
    since: Moment,
    /// The same time in clock ticks since boot, for comparing with start times. It is 0 if unknown.
    tick: u64,
    /// This is set when the record is retracted, and lasts until the next check has put it back or
    /// removed its companions.
    retraction: Option<Retraction>,
    handover: Handover,
    socket: SocketFate,
    /// Why each file was last kept. A reason is logged only when it differs from the one before.
    record_kept: Option<KeepReason>,
    socket_kept: Option<KeepReason>,
    /// An attempt to remove the record has failed, so the socket's removal no longer waits for it.
    is_record_blocked: bool,
}

/// A record is not unlinked at once. It is first *retracted*: renamed to a hidden name, from which it
/// can still be put back. This says when that was done, and on whose authority.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retraction {
    JustNow(Origin),
    /// An earlier run of the monitor renamed it, and was killed before it had done the rest.
    BeforeRestart(Origin),
}

/// What has become of the socket file at the session's endpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SocketFate {
    /// The file may still be there, and it is this session's job to remove it.
    Pending,
    /// The file is gone, or there never was one to remove.
    Gone,
    /// The file at that path belongs to another session.
    Taken,
}

impl Ended {
    pub fn new(kind: Kind, ending: Ending, since: Moment, tick: u64) -> Self {
        Self {
            ending,
            first_seen_at: since,
            since,
            tick,
            retraction: None,
            handover: Handover::after(kind, ending),
            socket: SocketFate::Pending,
            record_kept: None,
            socket_kept: None,
            is_record_blocked: false,
        }
    }

    /// Whether the session's death was proven. Otherwise it was only withdrawn.
    pub fn is_dead(&self) -> bool {
        matches!(self.ending, Ending::Dead(_))
    }

    /// Whether the session was dead before this run of the monitor ever saw it alive.
    pub fn was_found_dead(&self) -> bool {
        self.ending == Ending::Dead(Death::FoundDead)
    }

    pub fn since(&self) -> Moment {
        self.since
    }

    pub fn first_seen_at(&self) -> Moment {
        self.first_seen_at
    }

    pub fn backdate(&mut self, first_seen_at: Moment) {
        self.first_seen_at = first_seen_at;
    }

    pub fn tick(&self) -> u64 {
        self.tick
    }

    pub fn note_retraction(&mut self, retraction: Retraction) {
        self.retraction = Some(retraction);
    }

    pub fn take_retraction(&mut self) -> Option<Retraction> {
        self.retraction.take()
    }

    pub fn is_socket_pending(&self) -> bool {
        self.socket == SocketFate::Pending
    }

    pub fn is_socket_taken(&self) -> bool {
        self.socket == SocketFate::Taken
    }

    pub fn settle_socket(&mut self, fate: SocketFate) {
        self.socket = fate;
    }

    pub fn kept(&self, file: SessionFile) -> Option<KeepReason> {
        match file {
            SessionFile::Record | SessionFile::LockDirectory => self.record_kept,
            SessionFile::Socket => self.socket_kept,
        }
    }

    /// Notes why the record stays. Returns whether that is a new reason, which is to be logged.
    pub fn keep_record(&mut self, why: KeepReason) -> bool {
        self.record_kept.replace(why) != Some(why)
    }

    /// Notes why the socket stays. Returns whether that is a new reason, which is to be logged.
    /// A claim that waited only for the socket's removal may now pass on.
    pub fn keep_socket(&mut self, why: KeepReason) -> bool {
        self.handover.note_endpoint_kept();
        self.socket_kept.replace(why) != Some(why)
    }

    /// Notes that the reaper has tried to remove the record, and could not.
    pub fn note_record_blocked(&mut self) {
        self.is_record_blocked = true;
    }

    pub fn is_record_blocked(&self) -> bool {
        self.is_record_blocked
    }

    /// Whether this is a claim that may not pass to the next claimant yet. `handover.rs` says why.
    pub fn is_handing_over(&self) -> bool {
        match self.handover {
            Handover::AwaitsExit { .. } => true,
            Handover::AwaitsEndpoint => self.is_socket_pending(),
            Handover::Done => false,
        }
    }

    pub fn handover_mut(&mut self) -> &mut Handover {
        &mut self.handover
    }

    /// Whether nothing is left to do, once the record has gone.
    pub fn is_done(&self) -> bool {
        !self.is_socket_pending() && self.retraction.is_none() && !self.is_handing_over()
    }
}
