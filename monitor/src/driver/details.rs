//! What events and listings say about a session, beyond what the engine needs for its decisions: the
//! owner's name and cgroup, the `meta`, and how the owner exited.
//!
//! The *owner* is the session's process, and `meta` is JSON for its peers to read. A *row* is the
//! session as the event store has it. A *claim* is a session that holds a name and has no file. An
//! *inherited* claim passes to its owner's descendants, so it can have several owners in turn.

use std::{sync::Arc, time::Duration};

use arcstr::ArcStr;
use presenced_api::{Actor, ExitCause, Meta, Outcome, Time, text::shared};
use presenced_core::{Death, EndedRecord, Ending, Exclusion, Process};
use rustix::time::ClockId;

use super::{exit_status::ExitStatus, token::Tokens, tools::Tools};
use crate::{
    events::{FailedProcess, KnownOwner, Row, exit},
    evidence::process::{self, Stat},
    pool::{ClaimRequest, FoundHolder},
    registry::record::{FileId, RecordFile},
    sources::{Report, Source},
    sys::clock,
    trees::Trees,
};

pub struct Details {
    /// The session as it was last given to the event store.
    row: Option<Arc<Row>>,
    /// The profile, if it has changed since. Otherwise it is read from the row, which saves memory.
    changed_profile: Option<Box<Profile>>,
    /// The record's device and inode when it was last read, by which /proc/locks names it. Both are
    /// zero until then, and no file has those.
    pub record_id: FileId,
    /// When the session began, in milliseconds since boot.
    pub began: u64,
    dying: Option<Box<Dying>>,
}

/// The facts about a session that go into its row, and that can change while it lives.
#[derive(Clone, Default)]
pub struct Profile {
    pub owner: Option<KnownOwner>,
    pub comm: Option<ArcStr>,
    pub cwd: Option<ArcStr>,
    pub started: Option<Time>,
    pub meta: Option<Meta>,
    /// A claim's heartbeat. Zero means that it has none.
    pub heartbeat: Duration,
    /// The first exit among an inherited claim's owners that was not clean. It is the claim's outcome.
    pub failure: Option<ExitCause>,
    pub failed_process: Option<FailedProcess>,
    /// The user whose process owns the claim, if another user took it on that one's behalf.
    pub proxy_for: Option<u32>,
    /// A claim asks for its owner's tree to be followed.
    pub tree: bool,
    /// Whom a claim excludes, and its slot if it was taken with slots.
    pub exclusion: Exclusion,
    pub slot: Option<u16>,
    /// A claim has ended before its claimant was told of it.
    pub was_unused: bool,
}

/// Only a session that may be dying has these, so they are allocated apart.
#[derive(Default)]
pub struct Dying {
    /// The first source that has reported since the last announcement, and the time of its report.
    pub first_report: Option<(Source, Duration)>,
    pub exit: ExitStatus,
    /// The operator who has last ordered the session removed.
    pub operator: Option<Actor>,
}

impl Profile {
    /// Returns the owner, unless it is another user's process.
    pub fn visible_owner(&self) -> Option<&KnownOwner> {
        self.owner.as_ref().filter(|owner| !owner.foreign)
    }

    /// Whether a request would change the claim that has this profile.
    pub fn is_changed_by(&self, request: &ClaimRequest) -> bool {
        (request.meta.is_some() && request.meta != self.meta)
            || request.heartbeat.is_some_and(|heartbeat| heartbeat != self.heartbeat)
            || (request.tree == Some(true) && !self.tree)
    }
}

impl Details {
    pub fn new() -> Self {
        Self {
            row: None,
            changed_profile: None,
            record_id: FileId::default(),
            began: clock(ClockId::Boottime).as_millis() as u64,
            dying: None,
        }
    }

    /// Takes up a row that an earlier run of the monitor stored.
    pub fn restore(&mut self, row: Arc<Row>, forgets_owner: bool) {
        self.began = row.memory.began;
        self.set_row(row);
        if forgets_owner {
            self.profile_mut().owner = None;
        }
    }

    pub fn row(&self) -> Option<&Arc<Row>> {
        self.row.as_ref()
    }

    /// The row must have been made from the present profile.
    pub fn set_row(&mut self, row: Arc<Row>) {
        self.row = Some(row);
        self.changed_profile = None;
    }

    pub fn profile(&self) -> Profile {
        if let Some(profile) = &self.changed_profile {
            return Profile::clone(profile);
        }
        let Some(row) = &self.row else { return Profile::default() };
        let terms = row.memory.terms().cloned().unwrap_or_default();
        Profile {
            owner: row.memory.owner.clone(),
            comm: row.session.comm.clone(),
            cwd: row.session.cwd.clone(),
            started: row.session.started,
            meta: row.session.meta.clone(),
            heartbeat: terms.heartbeat,
            failure: terms.failure,
            failed_process: terms.failed_process,
            proxy_for: terms.proxy_for,
            tree: terms.tree,
            exclusion: terms.exclusion,
            slot: row.session.slot,
            was_unused: terms.was_unused,
        }
    }

    pub fn profile_mut(&mut self) -> &mut Profile {
        let profile = self.changed_profile.take().unwrap_or_else(|| Box::new(self.profile()));
        self.changed_profile.insert(profile)
    }

    pub fn dying(&self) -> Option<&Dying> {
        self.dying.as_deref()
    }

    pub fn dying_mut(&mut self) -> &mut Dying {
        self.dying.get_or_insert_default()
    }

    /// Forgets the reports so far, because the session has been found to be alive or in doubt. In doubt,
    /// its owner may have exited all the same, so the exit status is kept.
    pub fn note_announcement(&mut self, is_alive: bool) {
        if is_alive {
            self.dying = None;
        } else if let Some(dying) = &mut self.dying {
            dying.first_report = None;
        }
    }

    /// Applies what a request for a new claim has given.
    pub fn begin_claim(&mut self, request: &ClaimRequest, slot: u16) {
        let profile = self.profile_mut();
        profile.proxy_for = request.proxy.map(|proxy| proxy.uid);
        profile.exclusion = request.exclusion;
        if request.exclusion.slots.is_some() {
            profile.slot = Some(slot);
        }
        self.update_claim(request);
    }

    /// Applies those of a request's fields that a renewal can change.
    pub fn update_claim(&mut self, request: &ClaimRequest) {
        if !self.profile().is_changed_by(request) {
            return;
        }
        let profile = self.profile_mut();
        if request.meta.is_some() {
            profile.meta = request.meta.clone();
        }
        if let Some(heartbeat) = request.heartbeat {
            profile.heartbeat = heartbeat;
        }
        profile.tree |= request.tree == Some(true);
    }

    /// With `is_claim`, the last owner's exit becomes the claim's outcome if it is the first failure.
    pub fn set_owner(&mut self, owner: Option<KnownOwner>, is_claim: bool, trees: &Trees) {
        let last_exit =
            self.dying.as_mut().and_then(|dying| std::mem::take(&mut dying.exit).cause(trees));
        let profile = self.profile_mut();
        let last_owner = std::mem::replace(&mut profile.owner, owner);
        let last_comm = profile.comm.take();
        profile.cwd = None;
        profile.started = None;
        let has_failed = last_exit.as_ref().is_some_and(|exit| exit.outcome() != Outcome::Clean);
        if is_claim && has_failed && profile.failure.is_none() {
            profile.failure = last_exit;
            profile.failed_process =
                last_owner.map(|owner| FailedProcess { pid: owner.process.pid, comm: last_comm });
        }
    }

    pub fn set_comm(&mut self, comm: &str) {
        let profile = self.profile();
        if profile.visible_owner().is_some() && profile.comm.as_deref() != Some(comm) {
            self.profile_mut().comm = Some(shared(comm));
        }
    }

    /// Reads the working directory of an owner that has just been seen running, unless a search has just
    /// read it for `holder`.
    pub fn read_owner(&mut self, uid: u32, holder: Option<FoundHolder>) {
        let profile = self.profile();
        let Some(owner) = profile.visible_owner().map(|owner| owner.process) else { return };
        let cwd = match holder {
            Some(holder) if holder.process == owner => holder.cwd,
            _ => process::cwd_if_visible(owner.pid, profile.proxy_for.unwrap_or(uid)),
        };
        let cwd = cwd.or(profile.cwd.clone());
        if cwd != profile.cwd || profile.started.is_none() {
            let profile = self.profile_mut();
            profile.cwd = cwd;
            profile.started.get_or_insert_with(|| Time::ago(process::age(owner)));
        }
    }

    /// Describes a session that has just been logged as ended. `record` is its file, if that is still there.
    pub fn ended_record(&self, ending: Ending, record: Option<&RecordFile>) -> EndedRecord {
        let exit = self.row.as_ref().and_then(|row| row.session.exit.as_ref());
        let was_killed = exit.is_some_and(|exit| exit.signal.is_some());
        let is_gone = matches!(ending, Ending::Dead(Death::ProcessExit | Death::FoundDead));
        EndedRecord {
            lifetime: clock(ClockId::Boottime).saturating_sub(Duration::from_millis(self.began)),
            record_age: record.map(RecordFile::age),
            has_exited: is_gone && !was_killed,
        }
    }

    /// Keeps what the `dead` or `exited` event will need of a source's report.
    pub fn note_report(&mut self, report: &Report) {
        let owner = self.profile().owner.map(|owner| owner.process);
        let dying = self.dying_mut();
        dying.first_report.get_or_insert((report.source, report.at));
        if let Some(exited) = dying.exit.take_report(report, owner) {
            let comm = exit::comm(&exited.comm);
            self.set_comm(&comm);
        }
    }

    /// Finds out how an owner that is exiting or gone has exited, while that can still be read.
    pub fn learn_cause(
        &mut self,
        owner: Process,
        stat: Option<&Stat>,
        tokens: Tokens,
        tools: &Tools,
    ) {
        if self.dying_mut().exit.has_report() {
            return;
        }
        self.dying_mut().exit.read_wait_status(&tools.watcher, owner, stat);
        // The exit probe's report has more, and may have come in only now.
        tools.watcher.drain_probes();
        tools.inbox.reports.peek(tokens.session, |report| self.note_report(report));
    }
}
