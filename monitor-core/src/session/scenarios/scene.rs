//! A `Scene` runs one session in a pretend `World`, in place of the engine and its driver.
//!
//! A method such as `check` gives the session one input, and carries out its actions until it is at
//! rest. It returns a line of text that lists what the session did, such as "try Record,
//! Dead(ProcessExit), removed Record, finish". `carry_out` has the text for each action.

use alloc::collections::VecDeque;
use core::time::Duration;

use super::*;

/// A session that was announced dies, and has only a record.
pub const RECORD_GOES: &str = "try Record, Dead(ProcessExit), removed Record, finish";
/// A session that was announced dies, and has a socket too.
pub const BOTH_GO: &str =
    "try Record, Dead(ProcessExit), removed Record, try Socket, removed Socket, finish";
/// A record's owner was gone before the monitor first read it.
pub const FOUND_DEAD: &str = "Dead(FoundDead), try Record, removed Record, finish";
pub const SOCKET_GOES: &str = "try Socket, removed Socket, finish";

/// The boot and the namespaces in which a scene's first monitor runs.
pub const FIRST_VIEW: PidView = PidView { boot: Some(1), pid_namespace: 1, boottime_offset_ns: 0 };

pub struct Scene {
    pub session: Session,
    pub world: World,
    /// `start` gives this to the session.
    pub policy: Policy,
    pub now: Moment,
    /// If this is set, answers wait in `pending` until `deliver`, so that a test can act in between.
    pub is_slow: bool,
    pub pending: VecDeque<SessionInput>,
    /// Most tests are not about companion files, so the text leaves them out unless this is set.
    pub shows_companions: bool,

    // These describe the latest input, and all that followed from it.
    /// What the session asked for, such as "locks owner+holder".
    pub asked: String,
    /// How soon it wants to be checked again.
    pub wake: Option<Duration>,
    pub stores: u32,
    pub watch_changes: u32,
    pub exit_watches: u32,

    // Each of these keeps the last value that the session gave.
    pub request: Option<SearchRequest>,
    pub searched_paths: Vec<FilePath>,
    pub target: Option<Target>,
    pub watched: (Option<Process>, Option<Holder>),
    pub adopted: Option<Process>,
    /// What it passed on to the next session at its record's path.
    pub carry_over: CarryOver,
    /// What it passed on with a socket that it gave up.
    pub left_with_socket: CarryOver,
}

enum Todo {
    Observe,
    Confirm,
    Give(SessionInput),
}

// A test can write `scene.probe` for `scene.world.probe`.
impl core::ops::Deref for Scene {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl core::ops::DerefMut for Scene {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

fn new_session(kind: Kind, info: SessionInfo, carry_over: CarryOver, now: Moment) -> Session {
    match kind {
        Kind::Claim | Kind::Process => Session::claim(UID, info, OWNER, now),
        Kind::Socket | Kind::Stray => {
            Session::new(UID, path(ENDPOINT), kind, info, carry_over, now)
        }
        Kind::Record | Kind::Detached => {
            Session::new(UID, path(RECORD_PATH), kind, info, carry_over, now)
        }
    }
}

impl Scene {
    /// Returns a scene in which `OWNER` runs and holds a bound socket. The session has had no input yet.
    fn new(kind: Kind, pid: Option<u32>, endpoint: Option<&str>) -> Self {
        let endpoint = endpoint.map(path);
        let info = SessionInfo { id: "a".into(), pid, endpoint, ..SessionInfo::default() };
        let now = at_ms(1_000_000);
        Self {
            session: new_session(kind, info.clone(), CarryOver::default(), now),
            world: World::new(info),
            policy: Policy { close_grace: ms(1000), stuck_after: ms(600_000), ..Policy::default() },
            now,
            is_slow: false,
            pending: VecDeque::new(),
            shows_companions: false,
            asked: String::new(),
            wake: None,
            stores: 0,
            watch_changes: 0,
            exit_watches: 0,
            request: None,
            searched_paths: Vec::new(),
            target: None,
            watched: (None, None),
            adopted: None,
            carry_over: CarryOver::default(),
            left_with_socket: CarryOver::default(),
        }
    }

    /// The record has a pid and no endpoint.
    pub fn pid_only() -> Self {
        Self::new(Kind::Record, Some(OWNER.pid), None)
    }

    /// The record has a pid and an endpoint.
    pub fn pid_and_socket() -> Self {
        Self::new(Kind::Record, Some(OWNER.pid), Some(ENDPOINT))
    }

    /// The record has an endpoint and no pid, so its owner is whoever holds the socket.
    pub fn no_pid() -> Self {
        Self::new(Kind::Record, None, Some(ENDPOINT))
    }

    /// The record has only an id, and its owner is the process that has that id in its environment.
    pub fn by_environment() -> Self {
        Self::new(Kind::Record, None, None).with(|scene| scene.policy.owner_env = true)
    }

    /// The session is a socket in a registry that has no records.
    pub fn bare_socket() -> Self {
        Self::new(Kind::Socket, None, Some(ENDPOINT))
    }

    /// The session is a socket that no record names, in a registry that has records.
    pub fn stray() -> Self {
        Self::new(Kind::Stray, None, Some(ENDPOINT))
    }

    /// The record was hidden by mistake, and could not be put back.
    pub fn detached() -> Self {
        Self::new(Kind::Detached, Some(OWNER.pid), Some(ENDPOINT))
    }

    pub fn claim() -> Self {
        Self::new(Kind::Claim, Some(OWNER.pid), None)
    }

    pub fn claim_with_endpoint() -> Self {
        Self::new(Kind::Claim, Some(OWNER.pid), Some(ENDPOINT))
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Starts the session, and asserts that it is announced as alive.
    #[track_caller]
    pub fn alive(mut self) -> Self {
        assert_eq!(self.start(), "alive");
        self
    }

    /// Replaces the session with the next one for the same file, and starts that.
    pub fn start_successor(&mut self, kind: Kind) -> String {
        let mut carry_over = self.left_with_socket;
        if carry_over == CarryOver::default() {
            carry_over = self.carry_over;
        }
        self.session = new_session(kind, self.info.clone(), carry_over, self.now);
        self.start()
    }

    /// Stores the session in this state, and restores it as a restarted monitor does.
    pub fn restart(&mut self, state: StoredState) -> String {
        self.restart_in(FIRST_VIEW, state)
    }

    pub fn restart_in(&mut self, view: PidView, state: StoredState) -> String {
        let stored = StoredSession {
            generation: 1,
            kind: self.session.kind(),
            path: self.session.path().clone(),
            info: self.session.info().clone(),
            state,
            age: ms(0),
            owner: self.session.owner().map(|owner| (owner, FIRST_VIEW)),
            facts: self.session.stored_facts(),
            exclusion: Default::default(),
            slot: 0,
            has_dubious_start_time: false,
        };
        self.session = Session::restore(UID, stored, view, self.now);
        self.start()
    }

    /// Makes `OWNER` gone and its socket unbound. The session is not told.
    pub fn kill(&mut self) {
        self.owner = Liveness::Gone;
        self.candidates.retain(|candidate| candidate.process != OWNER);
        self.env_matches.retain(|found| found.process != OWNER);
        self.close();
    }

    /// Makes the socket unbound. Its file stays.
    pub fn close(&mut self) {
        if let ConnectProbe::Socket { bound, .. } = &mut self.probe {
            *bound = false;
        }
    }

    pub fn rewrite(&mut self) {
        self.version += 1;
    }

    /// Gives the session its policy. That is its first input, and comes again with each reload.
    pub fn start(&mut self) -> String {
        self.feed(SessionInput::Configure(self.policy.clone().into()))
    }

    pub fn check(&mut self) -> String {
        self.run(Todo::Observe, false)
    }

    pub fn feed(&mut self, input: SessionInput) -> String {
        self.run(Todo::Give(input), false)
    }

    pub fn hint(&mut self, hint: Hint) -> String {
        self.feed(SessionInput::Hint(hint))
    }

    /// Lets time pass, and then fires the session's timer.
    pub fn after(&mut self, milliseconds: u64) -> String {
        self.now = self.now + ms(milliseconds);
        self.feed(SessionInput::Recheck)
    }

    /// Plays the eBPF exit probe, which says that `OWNER` is exiting and that these sockets close with it.
    pub fn report_exit(&mut self, doomed: &[u32]) -> String {
        self.hint(Hint::Exit { process: OWNER, doomed: doomed.to_vec() })
    }

    pub fn lock_report(&self) -> SessionInput {
        SessionInput::Locks(LockReport { inode: self.inode, locks: self.locks })
    }

    /// Plays `presenced reap`, for which the engine reads /proc/locks and then checks the session.
    pub fn reap(&mut self) -> String {
        self.session.step(self.lock_report(), self.now);
        self.run(Todo::Observe, true)
    }

    /// Gives the session the oldest answer that is waiting.
    pub fn deliver(&mut self) -> String {
        let answer = self.pending.pop_front().expect("nothing was asked");
        self.feed(answer)
    }

    /// Returns what the session did until it came to rest. Immediate repeats are left out.
    fn run(&mut self, first: Todo, mut is_reap: bool) -> String {
        self.asked.clear();
        self.wake = None;
        self.stores = 0;
        self.watch_changes = 0;
        self.exit_watches = 0;
        let mut todo = VecDeque::from([first]);
        let mut done = Vec::new();
        for _ in 0..100 {
            let Some(input) = self.next_input(&mut todo, is_reap) else {
                done.dedup();
                return done.join(", ");
            };
            for action in self.session.step(input, self.now) {
                if matches!(action, SessionAction::Refuse(_)) {
                    is_reap = false;
                }
                if let Some(text) = self.carry_out(action, &mut todo) {
                    done.push(text);
                }
            }
        }
        panic!("the session never comes to rest: {done:?}");
    }

    fn next_input(&mut self, todo: &mut VecDeque<Todo>, is_reap: bool) -> Option<SessionInput> {
        match todo.pop_front() {
            Some(Todo::Give(input)) => Some(input),
            Some(Todo::Observe) => {
                let seen = Box::new(self.session.observe(&mut self.world, &RulesBySuffix));
                Some(if is_reap { SessionInput::Reap(seen) } else { SessionInput::Observed(seen) })
            }
            Some(Todo::Confirm) => {
                Some(SessionInput::Confirmed(self.session.confirm(false, &mut self.world)))
            }
            None if self.is_slow => None,
            None => self.pending.pop_front(),
        }
    }

    /// Carries out one action, and returns its text if it has any.
    fn carry_out(&mut self, action: SessionAction, todo: &mut VecDeque<Todo>) -> Option<String> {
        use SessionAction as A;
        match action {
            A::Observe => todo.push_back(Todo::Observe),
            A::Confirm => todo.push_back(Todo::Confirm),
            A::Reconfigure => {
                todo.push_back(Todo::Give(SessionInput::Configure(self.policy.clone().into())));
            }
            A::WakeAt(due) => self.wake = Some(due.since(self.now)),
            A::Search(request) => {
                let result = Box::new(self.search(&request));
                self.answer_later(&describe(&request), SessionInput::SearchFinished(result));
                self.request = Some(*request);
            }
            A::ReadLocks => self.answer_later("locks", self.lock_report()),
            A::SearchForUsers(paths) => {
                self.searched_paths = paths;
                self.answer_later("usage", SessionInput::Usage(self.usage));
            }
            A::AwaitRecords => self.answer_later("records", SessionInput::RecordsRead),
            A::AwaitStored => self.answer_later("stored", SessionInput::Stored),
            A::Adopt(owner) => self.adopted = owner,
            A::Watch(owner, holder) => {
                self.watched = (owner, holder);
                self.watch_changes += 1;
            }
            A::WatchExitCompletion(_) => self.exit_watches += 1,
            A::Store => self.stores += 1,
            A::Remove(proof, attempt) => {
                assert_eq!((proof.uid(), proof.origin()), (UID, attempt.origin));
                todo.push_back(Todo::Give(SessionInput::Removed(attempt, self.remove(&proof))));
                self.target = Some(proof.target().clone());
                return Some(format!("try {:?}", attempt.file));
            }
            A::Announce(None) => return Some("alive".into()),
            A::Announce(Some(doubt)) => return Some(format!("{doubt:?}")),
            A::End(ending) => return Some(format!("{ending:?}")),
            A::LogRemoved(file, Origin::Autonomous) => return Some(format!("removed {file:?}")),
            A::LogRemoved(file, Origin::Operator) => return Some(format!("reaped {file:?}")),
            A::LogKept(file, why) => return Some(format!("kept {file:?} {why:?}")),
            A::Vacate(None) => {}
            A::Vacate(Some(carry_over)) => {
                self.carry_over = carry_over;
                return Some("successor".into());
            }
            A::LeaveSocket(carry_over) => {
                self.left_with_socket = carry_over;
                return Some("give up socket".into());
            }
            A::Finish => return Some("finish".into()),
            A::RemoveCompanions { .. } if !self.shows_companions => {}
            A::RemoveCompanions { role, origin, .. } => {
                return Some(format!("RemoveCompanions({role:?}, {origin:?})"));
            }
            A::RemoveDirectory(_) | A::Stuck | A::PutBack | A::Refuse(_) => {
                return Some(format!("{action:?}"));
            }
        }
        None
    }

    fn answer_later(&mut self, question: &str, answer: SessionInput) {
        if !self.asked.is_empty() {
            self.asked.push(' ');
        }
        self.asked.push_str(question);
        self.pending.push_back(answer);
    }
}

/// Returns the parts of a search, as in "owner+holder".
fn describe(request: &SearchRequest) -> String {
    let mut parts = Vec::new();
    for (is_asked, name) in [
        (request.owner.is_some(), "owner"),
        (request.holder, "holder"),
        (request.overlay, "overlay"),
        (request.name, "name"),
        (request.inheritor.is_some(), "inheritor"),
    ] {
        if is_asked {
            parts.push(name);
        }
    }
    parts.join("+")
}
