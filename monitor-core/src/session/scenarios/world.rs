//! The pretend host on which a scenario runs: one record, one socket file and a few processes.
//!
//! A test sets the fields by hand. The session sees them through `Observer`, and through the answers
//! to its searches of /proc.

use alloc::collections::VecDeque;
use core::time::Duration;

use super::*;

/// The inode of the socket that is bound to the endpoint.
pub const SOCKET: u32 = 99;
pub const RECORD_PATH: &str = "/dir/pid";
pub const ENDPOINT: &str = "/a";

/// Returns what a connect probe finds. A different `birth` makes it a different socket file.
pub fn socket(birth: u64, bound: bool) -> ConnectProbe {
    ConnectProbe::Socket { id: socket_id(birth), bound }
}

/// Returns a process that has the record's pid, with nothing that speaks against it.
pub fn candidate(process: Process) -> Candidate {
    Candidate {
        process,
        start_matches: None,
        lateness: ms(0),
        name_matches: true,
        is_host_init: false,
        can_reach_record: true,
        is_found_by_name: false,
        has_owner_lock: None,
    }
}

/// Returns a process that has the record's id in its environment.
pub fn env_match(process: Process) -> EnvMatch {
    EnvMatch { process, parent: 1, is_launcher: false, is_orphan: false }
}

/// Returns the result of a search that finds the socket among this process's descriptors.
pub fn held_by(process: Process) -> HolderSearch {
    let descriptor = Some(Descriptor { process, thread: process.pid, fd: 3 });
    HolderSearch {
        found: Some(Holder { socket: SOCKET, exact: true, descriptor }),
        ancestors: vec![],
    }
}

pub struct World {
    pub version: FileVersion,
    pub inode: u64,
    pub age: Duration,
    /// What the record says.
    pub info: SessionInfo,
    /// If this is set, reading the record gives this, whatever the four fields above say.
    pub reading: Option<Reading>,
    /// The state of `OWNER`. Every other process runs.
    pub owner: Liveness,
    pub probe: ConnectProbe,
    /// `owner` and `probe` change to these just after the next connect probe, which stages a race.
    pub after_probe: Option<(Liveness, ConnectProbe)>,
    pub has_endpoint_directory: bool,
    /// The directory that the record is in.
    pub directory: DirectoryState,
    pub uptime: Duration,
    /// Whoever had the socket open has closed that descriptor.
    pub descriptor_closed: bool,
    /// /proc refuses to show that descriptor.
    pub descriptor_unreadable: bool,
    /// The files are on a network filesystem.
    pub remote: bool,
    /// Another session has the same endpoint.
    pub guarded: bool,
    pub tick: u64,
    /// The eBPF lock probe works, and nobody has ever locked the record.
    pub is_never_locked: bool,

    // Searches of /proc find these.
    pub candidates: Vec<Candidate>,
    pub env_matches: Vec<EnvMatch>,
    pub gap: Option<Doubt>,
    pub holder: HolderSearch,
    pub overlay: Result<bool, Doubt>,
    pub name: NameSearch,
    pub inheritor: InheritorSearch,
    pub locks: Locks,
    pub usage: Usage,

    /// Who has the record open when the reaper takes a lease on it.
    pub openers: Openers,
    /// The results of the next removals. When these are used up, removals succeed.
    pub removals: VecDeque<Removal>,

    // These record how the session has used the observer.
    pub record_readings: u32,
    pub process_checks: u32,
    pub directory_listings: u32,
    pub settled: Option<SocketId>,
}

impl World {
    /// Returns a world in which `OWNER` runs and holds a bound socket.
    pub fn new(info: SessionInfo) -> Self {
        Self {
            version: 10,
            inode: 1,
            age: ms(60_000),
            info,
            reading: None,
            owner: Liveness::Runs,
            probe: socket(1, true),
            after_probe: None,
            has_endpoint_directory: true,
            directory: DirectoryState::Listed(listing(&[(RECORD_PATH, plain_file(10))])),
            uptime: ms(3_600_000),
            descriptor_closed: false,
            descriptor_unreadable: false,
            remote: false,
            guarded: false,
            tick: 1000,
            is_never_locked: false,
            candidates: vec![candidate(OWNER)],
            env_matches: vec![env_match(OWNER)],
            gap: None,
            holder: held_by(OWNER),
            overlay: Ok(false),
            name: NameSearch::Free,
            inheritor: InheritorSearch::Closed,
            locks: Locks::Free,
            usage: Usage::Unused,
            openers: Openers::Nobody,
            removals: VecDeque::new(),
            record_readings: 0,
            process_checks: 0,
            directory_listings: 0,
            settled: None,
        }
    }

    /// Returns a reading of the record's present version that has this content.
    pub fn file(&self, content: Content) -> Reading {
        Reading::File { version: self.version, inode: self.inode, age: self.age, content }
    }

    pub fn search(&self, request: &SearchRequest) -> SearchResult {
        SearchResult {
            context: request.context,
            owner: request.owner.as_ref().map(|naming| self.search_for_owner(naming)),
            holder: request.holder.then(|| self.holder.clone()),
            overlay: request.overlay.then_some(self.overlay),
            name: request.name.then_some(self.name),
            inheritor: request.inheritor.map(|_| self.inheritor),
        }
    }

    fn search_for_owner(&self, naming: &Naming) -> OwnerSearch {
        match naming {
            Naming::Pid { except, .. } => {
                let mut found = self.candidates.clone();
                found.retain(|candidate| Some(candidate.process) != *except);
                OwnerSearch::Pid(Search { found, gap: self.gap })
            }
            Naming::Environment { .. } => {
                OwnerSearch::Environment(Search { found: self.env_matches.clone(), gap: self.gap })
            }
        }
    }

    /// Plays the reaper, and returns the result of one removal.
    pub fn remove(&mut self, proof: &Proof) -> Removal {
        if let Target::Record(record) | Target::LockDirectory { record, .. } = proof.target()
            && let Some(obstacle) = record.obstacle(|| self.openers)
        {
            return obstacle;
        }
        self.removals.pop_front().unwrap_or(Removal::Done)
    }
}

impl Observer for World {
    fn record(&mut self, parsed: Option<FileVersion>) -> Reading {
        self.record_readings += 1;
        if let Some(reading) = &self.reading {
            reading.clone()
        } else if parsed == Some(self.version) {
            self.file(Content::Unchanged)
        } else {
            self.file(Content::Parsed(self.info.clone()))
        }
    }

    fn is_record_never_locked(&mut self) -> bool {
        self.is_never_locked
    }

    fn process(&mut self, process: Process) -> Liveness {
        self.process_checks += 1;
        if process == OWNER { self.owner } else { Liveness::Runs }
    }

    fn endpoint(&mut self, _: &FilePath, settled: Option<SocketId>) -> ConnectProbe {
        let found = self.probe;
        self.settled = settled;
        if let Some((owner, probe)) = self.after_probe.take() {
            self.owner = owner;
            self.probe = probe;
        }
        found
    }

    fn found_endpoint_directory(&self) -> bool {
        self.has_endpoint_directory
    }

    fn is_still(&mut self, _: &[u8], known: SocketId) -> bool {
        matches!(self.probe, ConnectProbe::Socket { id, .. } if id == known)
    }

    fn socket_at(&mut self, _: Descriptor) -> Result<Option<u32>, OsError> {
        if self.descriptor_unreadable {
            return Err(FAULT);
        }
        Ok(if self.descriptor_closed { None } else { Some(SOCKET) })
    }

    fn owner_lock(&mut self) -> Usage {
        Usage::Unused
    }

    fn directory(&mut self, _: &FilePath) -> DirectoryState {
        self.directory_listings += 1;
        self.directory.clone()
    }

    fn is_remote(&self, file: SessionFile) -> bool {
        self.remote && (file == SessionFile::Record || self.info.endpoint.is_some())
    }

    fn is_guarded(&self) -> bool {
        self.guarded
    }

    fn tick(&self) -> u64 {
        self.tick
    }

    fn uptime(&self) -> Duration {
        self.uptime
    }
}
