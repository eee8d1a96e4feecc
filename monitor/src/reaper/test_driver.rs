//! Gives the reaper's tests real proofs. Only an `Engine` can make one, so this drives an engine over
//! the files in a temporary directory, and stops whenever it asks for a removal.
//!
//! The files and sockets are real. The processes and the clock are not: a record says `dead` or `live`,
//! and time passes only when a test says so.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use arcstr::ArcStr;
use presenced_core::{
    Action, Answer, Candidate, Config, ConnectProbe, Content, Descriptor, DirectoryState, Engine,
    FilePath, FileState, FileVersion, HOLD, HolderSearch, Identity, Input, Inspect, Inspection,
    KeepReason, Listing, Liveness, LockReport, Locks, Moment, Naming, Notice, Observer, Openers,
    OsError, Outcome, OwnerSearch, PidView, Policy, Process, Proof, Query, Reading, Role, Rules,
    Search, SearchRequest, SearchResult, SessionFile, SessionInfo, SocketId, Target, Usage,
};
use rustix::fs::FileType;

use super::{Attempt, drop_name_link, put_back, read_hidden_name, remove_with_pause};
use crate::{
    evidence::{
        directory::directory_version,
        open_files::{OpenFile, OpenFiles},
        socket,
    },
    registry::{hidden, record::RecordFile},
    sys::{
        as_path,
        dir::{Dir, file_type},
        file_path,
        identity::own_uid,
    },
};

/// A record that says `live` names this process, which always runs.
const LIVE: Process = Process { pid: 100, start: 1 };
/// Any other record names this pid, which no process has.
const DEAD_PID: u32 = 200;

pub struct TestDriver {
    root: tempfile::TempDir,
    config: Config,
    engine: Engine,
    now: Moment,
    files: Files,
    /// The reason for each file that the engine has logged as kept.
    pub kept: Vec<KeepReason>,
}

impl TestDriver {
    pub fn new() -> Self {
        Self::with_policy(Policy::default())
    }

    /// Each record's directory is a `mkdir` lock, and goes with the record.
    pub fn with_lock_directories() -> Self {
        Self::with_policy(Policy { lock_directory: true, is_pidfile: true, ..Policy::default() })
    }

    fn with_policy(policy: Policy) -> Self {
        let rules = Arc::new(RulesByName(policy));
        let config = Config { rules, session_limit: 10, check_interval: None, is_one_pass: false };
        Self {
            root: tempfile::tempdir().unwrap(),
            engine: new_engine(&config, Moment::ZERO),
            config,
            now: Moment::ZERO,
            files: Files::default(),
            kept: Vec::new(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Lists the temporary directory, hidden names included.
    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.root.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Tells the engine that there is a record or a socket at this path.
    pub fn notice(&mut self, path: &Path) {
        let path = file_path(path);
        let role = self.config.rules.role_of(&path).unwrap();
        self.engine.handle(Input::File(path, role, Notice::Listed), self.now);
    }

    /// Replaces the engine with one that knows nothing, and shows it this hidden file.
    pub fn crash_and_find(&mut self, hidden: &FilePath) {
        self.files.0.close_all();
        self.engine = new_engine(&self.config, self.now);
        self.engine.handle(Input::HiddenFile(hidden.clone(), Notice::Listed), self.now);
    }

    /// Moves the clock to the end of every hold that has begun.
    pub fn end_holds(&mut self) {
        self.now = self.now + HOLD;
    }

    /// Runs the engine until it asks for a removal. Returns `None` if it runs out of work first.
    pub fn next_proof(&mut self) -> Option<Proof> {
        loop {
            while let Some(action) = self.engine.next_action() {
                if let Action::Remove(proof) = action {
                    self.wait_for_stray_descriptors(proof.target());
                    return Some(*proof);
                }
                if let Some(input) = self.perform(action) {
                    self.engine.handle(input, self.now);
                }
            }
            self.files.0.close_all();
            let has_started = self.engine.start_urgent_job(self.now)
                || self.engine.start_timer_job(self.now)
                || self.engine.start_job(self.now);
            if !has_started {
                return None;
            }
        }
    }

    /// Gives the proof to the reaper, and the result to the engine. `pause` runs between the reaper's
    /// last check and its first change.
    pub fn remove(&mut self, proof: Proof, pause: impl FnOnce()) -> Attempt {
        let (removal, hidden) = remove_with_pause(proof, &self.files.0, pause);
        self.engine.handle(Input::Outcome(Outcome::Removed(removal, hidden.clone())), self.now);
        (removal, hidden)
    }

    /// Carries out all that the engine wants done before more time passes.
    pub fn run(&mut self) {
        while let Some(proof) = self.next_proof() {
            self.remove(proof, || {});
        }
    }

    /// Opens the file again in place of the one that the engine judged.
    pub fn reopen(&mut self, path: &Path) {
        self.files.open(&file_path(path));
    }

    /// A child that another test is starting has a copy of all our descriptors until its `exec`. The
    /// reaper would take that for a process that is using the file.
    fn wait_for_stray_descriptors(&self, target: &Target) {
        let files = match target {
            Target::Record(record) => vec![record],
            Target::LockDirectory { record, other_files, .. } => {
                other_files.iter().chain([record]).collect()
            }
            _ => Vec::new(),
        };
        let deadline = Instant::now() + Duration::from_secs(30);
        for file in files {
            let file = self.files.0.plain(&file.path).unwrap();
            while matches!(file.openers(), Openers::Readers | Openers::Writers) {
                assert!(Instant::now() < deadline, "a process keeps the file open");
                std::thread::yield_now();
            }
        }
    }

    fn perform(&mut self, action: Action) -> Option<Input> {
        let outcome = match action {
            Action::Identify(file) => {
                let info = match file.role {
                    Role::Record => parse(&file.path),
                    Role::Socket => {
                        SessionInfo { endpoint: Some(file.path.clone()), ..SessionInfo::default() }
                    }
                };
                let identity = Identity::Session { info, socket_inode: None };
                Outcome::Identified(file.path, file.role, identity)
            }
            Action::Observe(key) => {
                let record = self.engine.session(key).unwrap().path();
                self.files.0.close_all();
                let mut observer = TestObserver { record, files: &mut self.files };
                let seen = Box::new(self.engine.observe(key, &mut observer).unwrap());
                Outcome::Observed { key, seen, neighbours: Vec::new() }
            }
            Action::Confirm(key) => Outcome::Confirmed(key, false),
            Action::Inspect(what) => Outcome::Inspected(self.files.inspect(&what)),
            Action::Watch(key, ..) => Outcome::Watching { key, sees_exit: true, sees_close: true },
            Action::Query(id, query) => return Some(Input::Answer(id, self.answer(query))),
            Action::PutBack(file) => Outcome::PutBack(put_back(own_uid(), &file)),
            Action::ReadHiddenName(path) => {
                let file = read_hidden_name(&path, own_uid(), is_record).unwrap();
                Outcome::HiddenNameRead { file, endpoint: None }
            }
            Action::ForgetHiddenFile(file) => {
                drop_name_link(own_uid(), &file);
                return None;
            }
            Action::LogKept(_, why, _) => {
                self.kept.push(why);
                return None;
            }
            // The other actions concern the log, the watches and requests.
            _ => return None,
        };
        Some(Input::Outcome(outcome))
    }

    /// No process has any file locked or open.
    fn answer(&self, query: Query) -> Answer {
        let unlocked = |path: &FilePath| {
            let inode = Dir::stat_at(as_path(path)).unwrap().st_ino;
            Answer::LocksOnRecord(LockReport { inode, locks: Locks::Free })
        };
        match query {
            Query::Search(_, request) => Answer::Search(Box::new(search(&request))),
            Query::LocksOnRecord(key) => unlocked(self.engine.session(key).unwrap().path()),
            Query::LocksOnHiddenFile(path) => unlocked(&path),
            Query::LockedRecords(_) => Answer::LockedRecords(Vec::new()),
            Query::Usage(_) => Answer::Usage(Usage::Unused),
            Query::CompanionGlobs(_) => unreachable!("these rules have no globs"),
            Query::RecordsDelivered => Answer::RecordsDelivered(true),
            Query::Stored => Answer::Stored(true),
        }
    }
}

fn new_engine(config: &Config, now: Moment) -> Engine {
    let pid_view = PidView { boot: None, pid_namespace: 0, boottime_offset_ns: 0 };
    Engine::new(own_uid(), pid_view, config.clone(), false, now)
}

fn is_record(path: &Path) -> bool {
    hidden::original_of(path).extension().is_some_and(|extension| extension == "pid")
}

fn parse(record: &FilePath) -> SessionInfo {
    let is_live = fs::read(as_path(record)).unwrap() == b"live";
    SessionInfo { pid: Some(if is_live { LIVE.pid } else { DEAD_PID }), ..SessionInfo::default() }
}

fn search(request: &SearchRequest) -> SearchResult {
    let mut result = SearchResult {
        context: request.context,
        owner: None,
        holder: request.holder.then(HolderSearch::default),
        overlay: request.overlay.then_some(Ok(false)),
        name: None,
        inheritor: None,
    };
    if let Some(Naming::Pid { pid, .. }) = request.owner {
        let mut found = Vec::new();
        if pid == LIVE.pid {
            found.push(Candidate {
                process: LIVE,
                start_matches: None,
                lateness: Duration::ZERO,
                name_matches: true,
                is_host_init: false,
                can_reach_record: true,
                is_found_by_name: false,
                has_owner_lock: None,
            });
        }
        result.owner = Some(OwnerSearch::Pid(Search { found, gap: None }));
    }
    result
}

/// Opens files for the engine, and keeps them open for the reaper.
#[derive(Default)]
struct Files(OpenFiles);

impl Files {
    fn open(&mut self, path: &FilePath) -> FileState {
        self.0.close(path);
        let Ok(stat) = Dir::stat_at(as_path(path)) else { return FileState::Missing };
        let (dir, name) = Dir::containing(as_path(path)).unwrap();
        match file_type(&stat) {
            FileType::Socket => {
                let file = socket::probe(&dir, name, None).unwrap();
                let state = FileState::Socket { id: file.id, may_be_bound: file.bound };
                self.0.keep(path.clone(), OpenFile::Socket(dir, file));
                state
            }
            FileType::RegularFile => {
                let file = RecordFile::open_in(dir, name).unwrap();
                let state = FileState::Plain { version: file.version, is_link: false };
                self.0.keep(path.clone(), OpenFile::Plain(file));
                state
            }
            _ => FileState::Other,
        }
    }

    fn list(&mut self, path: &FilePath) -> DirectoryState {
        let Ok(dir) = Dir::open(as_path(path)) else { return DirectoryState::Missing };
        let stat = dir.stat().unwrap();
        let version = directory_version(&dir).unwrap();
        let mut files = Vec::new();
        for name in dir.names().unwrap() {
            let path = file_path(&as_path(path).join(name.unwrap()));
            let state = self.open(&path);
            files.push((path, state));
        }
        self.0.keep(path.clone(), OpenFile::Directory(dir));
        let listing =
            Listing { inode: stat.st_ino, version, uid: stat.st_uid, is_sticky: false, files };
        DirectoryState::Listed(listing)
    }

    fn inspect(&mut self, what: &Inspect) -> Inspection {
        let exists = |path: &Option<FilePath>| path.as_ref().is_some_and(|it| as_path(it).exists());
        Inspection {
            owner: None,
            file: what.file.as_ref().map_or(FileState::Missing, |path| self.open(path)),
            may_be_record: false,
            directory: what.directory.as_ref().map_or(DirectoryState::Missing, |it| self.list(it)),
            main_file_may_exist: exists(&what.main_file),
            original_name_is_taken: exists(&what.original_name),
        }
    }
}

struct TestObserver<'a> {
    record: &'a FilePath,
    files: &'a mut Files,
}

impl Observer for TestObserver<'_> {
    fn record(&mut self, parsed: Option<FileVersion>) -> Reading {
        let FileState::Plain { version, .. } = self.files.open(self.record) else {
            return Reading::Missing;
        };
        let inode = self.files.0.plain(self.record).unwrap().stat.st_ino;
        let content = if parsed == Some(version) {
            Content::Unchanged
        } else {
            Content::Parsed(parse(self.record))
        };
        Reading::File { version, inode, age: Duration::from_secs(60), content }
    }

    fn is_record_never_locked(&mut self) -> bool {
        false
    }

    fn process(&mut self, process: Process) -> Liveness {
        if process == LIVE { Liveness::Runs } else { Liveness::Gone }
    }

    fn endpoint(&mut self, path: &FilePath, _: Option<SocketId>) -> ConnectProbe {
        match self.files.open(path) {
            FileState::Socket { id, may_be_bound } => {
                ConnectProbe::Socket { id, bound: may_be_bound }
            }
            _ => ConnectProbe::Missing,
        }
    }

    fn found_endpoint_directory(&self) -> bool {
        true
    }

    fn is_still(&mut self, _: &[u8], _: SocketId) -> bool {
        false
    }

    fn socket_at(&mut self, _: Descriptor) -> Result<Option<u32>, OsError> {
        Ok(None)
    }

    fn owner_lock(&mut self) -> Usage {
        Usage::Unused
    }

    fn directory(&mut self, path: &FilePath) -> DirectoryState {
        self.files.list(path)
    }

    fn is_remote(&self, _: SessionFile) -> bool {
        false
    }

    fn is_guarded(&self) -> bool {
        false
    }

    fn tick(&self) -> u64 {
        1000
    }

    fn uptime(&self) -> Duration {
        Duration::from_secs(1000)
    }
}

/// A registry whose records are `*.pid`, and whose sockets are `*.sock`.
struct RulesByName(Policy);

impl Rules for RulesByName {
    fn role_of(&self, path: &[u8]) -> Option<Role> {
        if path.ends_with(b".pid") {
            Some(Role::Record)
        } else if path.ends_with(b".sock") {
            Some(Role::Socket)
        } else {
            None
        }
    }

    fn has_globs(&self, _: Role) -> bool {
        true
    }

    fn is_excluded(&self, _: &[u8]) -> bool {
        false
    }

    fn is_in_other_registry(&self, _: &[u8]) -> bool {
        false
    }

    fn path_before_hiding(&self, path: &[u8]) -> Option<FilePath> {
        let path = as_path(path);
        if hidden::is_hidden(path) { Some(file_path(&hidden::original_of(path))) } else { None }
    }

    fn id_of_socket(&self, _: &[u8]) -> ArcStr {
        ArcStr::default()
    }

    fn companions_of(&self, _: Role, _: &[u8]) -> Vec<FilePath> {
        Vec::new()
    }

    fn companion_glob_prefixes(&self, _: Role, _: &[u8]) -> Vec<FilePath> {
        Vec::new()
    }

    fn matches_companion_glob(&self, _: Role, _: &[u8], _: &[u8]) -> bool {
        false
    }

    fn policy(&self, _: &SessionInfo, _: &[u8]) -> Policy {
        self.0.clone()
    }
}
