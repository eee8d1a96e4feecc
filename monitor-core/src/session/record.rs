//! What a session knows about its record: the pidfile, or the like, in which a program announces itself.
//!
//! A record can be rewritten at any time, and two very different things look the same. The session's
//! owner may have updated it. Or a *successor*, the next run of the program, may have taken the file
//! over, and in a container that run often has the same pid. So the owner's death permits removing
//! only the version of the file that the owner is known to have written. This type tracks which that is.

use alloc::{borrow::Cow, boxed::Box};

use super::{possible_writers::PossibleWriters, record_lock::RecordLock};
use crate::{
    Doubt, FileVersion, Moment, Observation, OwnerSearch, Process, SearchContext, StoredFacts,
    owner::Finding,
};

/// This stands for "no version yet". It is not 0, because 0 is stored for a record that has gone.
const NO_VERSION: FileVersion = FileVersion::MAX;

#[derive(Clone, Debug)]
pub struct Record {
    /// The version that the session's `SessionInfo` was parsed from.
    parsed_version: FileVersion,
    /// When this run of the monitor first read that version.
    first_read_at: Moment,
    /// The latest version that the owner is known to have written.
    owners_version: FileVersion,
    /// The version for which the last search for the owner was made.
    searched_version: FileVersion,
    /// A version whose pid several processes had, each in its own pid namespace. Any of them may have
    /// written it, so it does not become the survivor's when the others exit.
    contested_version: Option<Box<FileVersion>>,
    /// This is set only in a registry with `containers`, and only while the owner is in doubt.
    possible_writers: Option<Box<PossibleWriters>>,
    /// What the last search found out, if it was made after the owner's death and settled nothing.
    last_writer: Option<LastWriter>,
    /// A search has shown that the file belongs to a successor.
    is_successors: bool,
    lock: RecordLock,
}

/// What is known about whoever wrote a version that was first seen as the owner died, or afterwards.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LastWriter {
    /// The search could not tell, so the writer may be a living successor.
    Unknown,
    /// The writer no longer runs, so it was probably the owner. But it may have been a successor that
    /// bound a new socket, forked and exited. Only a connect probe after the search can rule that out.
    Gone,
}

impl Record {
    pub fn new(lock: RecordLock, contested_version: Option<FileVersion>, now: Moment) -> Self {
        Self {
            parsed_version: NO_VERSION,
            first_read_at: now,
            owners_version: NO_VERSION,
            searched_version: NO_VERSION,
            contested_version: contested_version.map(Box::new),
            possible_writers: None,
            last_writer: None,
            is_successors: false,
            lock,
        }
    }

    pub fn restore(facts: &StoredFacts, now: Moment) -> Self {
        let mut record = Self::new(RecordLock::restore(facts.lock_file), facts.contested, now);
        record.owners_version = facts.version;
        record
    }

    pub fn lock(&self) -> &RecordLock {
        &self.lock
    }

    pub fn lock_mut(&mut self) -> &mut RecordLock {
        &mut self.lock
    }

    pub fn parsed_version(&self) -> Option<FileVersion> {
        if self.parsed_version == NO_VERSION { None } else { Some(self.parsed_version) }
    }

    pub fn first_read_at(&self) -> Moment {
        self.first_read_at
    }

    pub fn note_parsed(&mut self, version: FileVersion, now: Moment) {
        if self.parsed_version().is_some_and(|earlier| earlier != version) {
            self.first_read_at = now;
        }
        self.parsed_version = version;
    }

    /// Makes the next check parse the file again, even if it has not changed.
    pub fn forget_parse(&mut self) {
        self.parsed_version = NO_VERSION;
    }

    pub fn owners_version(&self) -> FileVersion {
        self.owners_version
    }

    pub fn contested_version(&self) -> Option<FileVersion> {
        self.contested_version.as_deref().copied()
    }

    /// Whether the observed version is one that the owner is not yet known to have written. That is
    /// also so for a new session, until its owner has been searched for.
    pub fn is_rewritten(&self, seen: &Observation) -> bool {
        seen.version().is_some_and(|version| version != self.owners_version)
    }

    pub fn note_written_by_owner(&mut self, version: FileVersion) {
        self.owners_version = version;
        self.last_writer = None;
    }

    pub fn is_successors(&self) -> bool {
        self.is_successors
    }

    pub fn mark_as_successors(&mut self) {
        self.is_successors = true;
    }

    /// Whether the last search for the owner was made for the observed version.
    pub fn was_searched_for(&self, seen: &Observation) -> bool {
        seen.version() == Some(self.searched_version)
    }

    /// Returns what a search has left open about the writer of the observed version.
    pub fn last_writer(&self, seen: &Observation) -> Option<LastWriter> {
        if self.was_searched_for(seen) { self.last_writer } else { None }
    }

    pub fn is_last_writer_unsettled(&self) -> bool {
        self.last_writer.is_some()
    }

    /// Makes the next check search for the last writer again.
    pub fn forget_last_writer(&mut self) {
        self.last_writer = None;
    }

    /// Returns one of the processes that may have written the record, if it is not known which did.
    pub fn candidate_to_watch(&self) -> Option<Process> {
        self.possible_writers.as_ref()?.one_to_watch()
    }

    /// Takes the result of a search for the process that the record names, and returns whom it shows.
    /// `holder` is the process that has the record's socket open. The caller must go on to call
    /// `note_first_owner_found` or `decide_who_rewrote`.
    pub fn take_search(
        &mut self,
        search: &OwnerSearch,
        context: SearchContext,
        holder: Option<Process>,
        writers_are_in_containers: bool,
    ) -> Finding {
        let version = context.version.unwrap_or(self.owners_version);
        let mut search = Cow::Borrowed(search);
        let mut writers = self.possible_writers.take().map(|writers| *writers);
        if writers_are_in_containers && let OwnerSearch::Pid(search) = search.to_mut() {
            writers = PossibleWriters::narrow(writers, search, version);
        }
        let finding = search.conclude(context, holder, self.contested_version() == Some(version));
        if matches!(finding, Finding::Unsure(_)) {
            self.possible_writers = writers.map(Box::new);
        }
        if finding == Finding::Unsure(Doubt::PidAmbiguous) {
            self.contested_version = Some(Box::new(version));
        }
        self.searched_version = version;
        self.last_writer = None;
        finding
    }

    /// The session had no owner, so whatever the search found holds for the version that it was for.
    pub fn note_first_owner_found(&mut self) {
        self.owners_version = self.searched_version;
    }

    /// The session keeps its `owner`, and the search was made to learn who wrote a new version.
    /// `owner_ended` says that the owner had already died when the search was asked for.
    pub fn decide_who_rewrote(
        &mut self,
        finding: Finding,
        owner: Option<Process>,
        owner_ended: bool,
        session_ended: bool,
    ) {
        match finding {
            Finding::Owner(process) if Some(process) == owner => {
                self.owners_version = self.searched_version;
            }
            Finding::Nobody if session_ended => self.last_writer = Some(LastWriter::Gone),
            // The session's verdict is still to come, and will take a new connect probe into account.
            Finding::Nobody => self.owners_version = self.searched_version,
            // While the owner runs, nothing is removed, so the question can wait for its death.
            Finding::Owner(_) | Finding::Unsure(_) if !owner_ended => {}
            Finding::Unsure(Doubt::OwnerUnknown | Doubt::CheckFailed(_)) => {
                self.last_writer = Some(LastWriter::Unknown);
            }
            // Another process may have written it. A new session will find out whether that lives.
            Finding::Owner(_) | Finding::Unsure(_) => self.is_successors = true,
        }
    }
}
