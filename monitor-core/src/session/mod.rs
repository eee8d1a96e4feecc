//! One session, from the moment it is found until its files are gone.
//!
//! A session is one run of a program that announces itself with a *record* (a pidfile, or a file like it),
//! with a UNIX socket (its *endpoint*), or by taking a claim. It can also be a program that was found by
//! its process name. Its *owner* is the process whose death ends it. That is the process that the record
//! names or, if the record names none, the *holder*: the process that has the socket open.
//!
//! A `Session` does no I/O, and knows of no other session. The engine gives it one input at a time,
//! and carries out the actions that it returns. `messages.rs` lists both.
//!
//! This file has the constructors and the getters. Five others change a session:
//!
//! - `inputs.rs` takes each input. Most inputs end with a request to be checked again.
//! - `check.rs` compares what a check observed with what the session knew, and gathers evidence.
//! - `judge.rs` acts on the verdict: alive, indeterminate or dead.
//! - `confirm.rs` announces a session that needs no further check once its owner is found.
//! - `cleanup.rs` removes the files of a session that has ended.
//!
//! The remaining files have either one of the session's parts, such as `record.rs`, or functions that
//! answer one question about a session and change nothing, such as `succession.rs`.

mod check;
mod cleanup;
mod confirm;
mod ended;
mod evidence;
mod handover;
mod inherited;
mod inputs;
mod judge;
mod may_remove;
mod messages;
mod observe;
mod owner;
mod polling;
mod possible_writers;
mod record;
mod record_lock;
mod restore;
#[cfg(test)]
mod scenarios;
mod searches;
mod socket;
mod step;
mod succession;
mod waits;

use alloc::{boxed::Box, sync::Arc};

pub(crate) use self::messages::{Attempt, SessionAction, SessionInput};
use self::{
    ended::Ended, inherited::InheritedClaim, owner::Owner, record::Record, record_lock::RecordLock,
    socket::Socket, waits::Waits,
};
use crate::{
    CarryOver, Evidence, FilePath, Holder, KeepReason, Kind, Moment, Observation, Observer,
    PidView, Policy, Process, Rules, SessionFile, SessionInfo, SocketId, StoredFacts,
    StoredSession,
};

/// The monitor keeps one of these for each session, so whatever is rarely needed is boxed.
#[derive(Clone, Debug)]
pub struct Session {
    uid: u32,
    /// The path of its record, or of its socket if it has no record. Without either, it is empty.
    path: FilePath,
    kind: Kind,
    info: SessionInfo,
    policy: Arc<Policy>,
    phase: Phase,
    owner: Owner,
    /// This is `None` if the session never had a record, and once its record has gone.
    record: Option<Record>,
    /// The socket file that was last seen at the endpoint.
    socket: Option<Socket>,
    /// This is set for a claim that was taken with `--inherit`.
    inherited: Option<Box<InheritedClaim>>,
    waits: Waits,
    /// The owner was seen running, or the socket was seen bound, since the monitor started.
    was_seen_living: bool,
    /// The record's program has another session already, by its process name or by another record.
    is_part_of_program: bool,
    /// The evidence from the last check that did not have to wait for a search.
    evidence: Option<Evidence>,
}

/// A session can go back and forth between `Live` and `Doubt`. Otherwise it only moves down this list.
#[derive(Clone, Debug)]
enum Phase {
    /// The session has had no verdict yet, so it has not been announced.
    Resolving,
    Live,
    /// The session is shown as indeterminate. `is_stuck` is set once that has lasted too long.
    Doubt {
        since: Moment,
        is_stuck: bool,
    },
    /// The session is dead or withdrawn, and its files may still be there.
    Ended(Box<Ended>),
    /// Nothing is left to do, and the engine is about to drop the session.
    Finished,
}

impl Session {
    /// Makes a session for a file that has just been found. `carry_over` has what the last session
    /// at the same path knew about that file.
    pub(crate) fn new(
        uid: u32,
        path: FilePath,
        kind: Kind,
        info: SessionInfo,
        carry_over: CarryOver,
        now: Moment,
    ) -> Self {
        let mut session = Self {
            uid,
            path,
            kind,
            info,
            // Nothing may be removed until the real policy has come.
            policy: Arc::new(Policy { ban: Some(KeepReason::ObserveOnly), ..Policy::default() }),
            phase: Phase::Resolving,
            owner: Owner::Unsought,
            record: None,
            socket: None,
            inherited: None,
            waits: Waits::default(),
            was_seen_living: false,
            is_part_of_program: false,
            evidence: None,
        };
        if kind.has_record() {
            let lock = RecordLock::carried_over(carry_over.lock_file);
            session.record = Some(Record::new(lock, carry_over.contested, now));
        }
        // A program that shuts down often removes its record first, which makes its socket a stray.
        // The stray remembers the owner, so as to give it time to unlink the socket itself.
        if kind == Kind::Stray
            && let Some((id, owner)) = carry_over.socket
        {
            session.owner = Owner::from_process(owner);
            session.socket = Some(Socket::known_from_before(id, true, now));
            session.was_seen_living = true;
        }
        session
    }

    /// Makes a session for a claim. Its owner needs no search, since the kernel says who has asked.
    pub(crate) fn claim(uid: u32, info: SessionInfo, owner: Process, now: Moment) -> Self {
        let path = FilePath::default();
        let mut session = Self::new(uid, path, Kind::Claim, info, CarryOver::default(), now);
        session.owner = Owner::known(owner);
        session
    }

    /// Makes a session for a running process that was found by its name.
    pub(crate) fn of_process(uid: u32, info: SessionInfo, owner: Process, now: Moment) -> Self {
        Self { kind: Kind::Process, was_seen_living: true, ..Self::claim(uid, info, owner, now) }
    }

    /// Makes a session from what an earlier run of the monitor has stored.
    pub(crate) fn restore(uid: u32, stored: StoredSession, view: PidView, now: Moment) -> Self {
        restore::from_stored(uid, stored, view, now)
    }

    /// Returns what must be stored for [`Session::restore`].
    pub fn stored_facts(&self) -> StoredFacts {
        restore::facts_to_store(self)
    }

    /// Reads the record, checks the owner and probes the endpoint.
    pub(crate) fn observe(&self, observer: &mut impl Observer, rules: &dyn Rules) -> Observation {
        observe::observe(self, observer, rules)
    }

    /// Whether the session could change with no event to say so. The arguments say whether the kernel
    /// will report its owner's exit, and the close of its socket.
    pub fn needs_polling(&self, sees_exit: bool, sees_close: bool) -> bool {
        polling::needs_polling(self, sees_exit, sees_close)
    }

    /// Whether the periodic check need only see that the owner runs and that the socket is bound.
    pub fn allows_quick_check(&self, now: Moment) -> bool {
        polling::allows_quick_check(self, now)
    }

    pub fn uid(&self) -> u32 {
        self.uid
    }

    /// Returns the path of its record, or of its socket if it has no record.
    pub fn path(&self) -> &FilePath {
        &self.path
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Whether users see this as a session. One that they do not see is still removed when it is dead.
    pub fn is_shown(&self) -> bool {
        self.kind.can_be_shown() && !self.is_part_of_program
    }

    /// Keeps a new record from being a second session of its program.
    pub(crate) fn make_part_of_program(&mut self) {
        if self.is_resolving() {
            self.is_part_of_program = true;
        }
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn info(&self) -> &SessionInfo {
        &self.info
    }

    /// Whether the session names its owner, by a pid or through `owner_env`. If it does not, the owner
    /// is whichever process holds the socket.
    pub fn names_owner(&self) -> bool {
        self.info.pid.is_some() || (self.policy.owner_env && self.kind.has_record())
    }

    /// Returns the owner, if one has been found during this boot.
    pub fn owner(&self) -> Option<Process> {
        self.owner.process()
    }

    pub(crate) fn is_owner_unsought(&self) -> bool {
        self.owner == Owner::Unsought
    }

    /// Returns the identity of the socket file that was last seen at the endpoint.
    pub fn socket(&self) -> Option<SocketId> {
        self.socket.as_ref().map(Socket::id)
    }

    /// Returns the inode of the kernel's socket that is bound to that file, if a search has found it.
    pub fn bound_socket(&self) -> Option<u32> {
        Some(self.holder()?.socket)
    }

    pub fn evidence(&self) -> Option<Evidence> {
        self.evidence
    }

    /// Whether the session has had no verdict yet, and so has not been announced.
    pub(crate) fn is_resolving(&self) -> bool {
        matches!(self.phase, Phase::Resolving)
    }

    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Live)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended(_) | Phase::Finished)
    }

    /// Whether the session has asked for something, and will go on when the answer comes.
    pub fn is_waiting(&self) -> bool {
        self.waits.is_any_answer_due()
    }

    pub(crate) fn is_waiting_for_usage(&self) -> bool {
        self.waits.is_waiting_for_usage()
    }

    /// Returns the reason for which this file was last kept, after the session had ended.
    pub fn kept(&self, file: SessionFile) -> Option<KeepReason> {
        self.ended()?.kept(file)
    }

    /// Whether the file at the session's path is still its own, as far as it knows.
    pub fn holds_path(&self) -> bool {
        self.record.is_some() || self.kind.is_socket()
    }

    /// Whether the session has yet to deal with the socket file at its endpoint. While that is so, no
    /// other session may remove the file, and it does not count as a stray.
    pub fn guards_endpoint(&self) -> bool {
        if !matches!(self.kind, Kind::Record | Kind::Claim) {
            return false;
        }
        match &self.phase {
            Phase::Resolving | Phase::Live | Phase::Doubt { .. } => true,
            Phase::Ended(ended) => ended.is_socket_pending(),
            Phase::Finished => false,
        }
    }

    /// Whether the record has been seen locked, so that only an operator may remove it. A detached
    /// record does not count, because no program can find it under its hidden name to lock it.
    pub fn is_lock_file(&self) -> bool {
        self.kind == Kind::Record
            && self.record.as_ref().is_some_and(|record| record.lock().was_seen_locked())
    }

    /// Whether this is a claim whose owner has died, and which may not pass to the next claimant yet.
    pub(crate) fn is_handing_over(&self) -> bool {
        self.ended().is_some_and(Ended::is_handing_over)
    }

    /// Whether this is an inherited claim whose command has exited, and which a descendant now owns.
    pub(crate) fn has_passed_to_inheritor(&self) -> bool {
        self.inherited.as_ref().is_some_and(|claim| claim.inheritance().has_passed)
    }

    fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished)
    }

    fn ended(&self) -> Option<&Ended> {
        if let Phase::Ended(ended) = &self.phase { Some(ended) } else { None }
    }

    fn ended_mut(&mut self) -> Option<&mut Ended> {
        if let Phase::Ended(ended) = &mut self.phase { Some(ended) } else { None }
    }

    /// Returns the process whose exit is worth a check: the owner, or else one that may be the owner.
    fn process_to_watch(&self) -> Option<Process> {
        self.owner().or_else(|| self.record.as_ref()?.candidate_to_watch())
    }

    fn holder(&self) -> Option<Holder> {
        self.socket.as_ref()?.holder()
    }

    fn holder_process(&self) -> Option<Process> {
        self.holder()?.process()
    }

    /// Whether the observed record is a version that the owner is not yet known to have written.
    fn is_rewritten(&self, seen: &Observation) -> bool {
        self.record.as_ref().is_some_and(|record| record.is_rewritten(seen))
    }
}
