//! `Programs` makes sessions of the processes that a registry's `processes` and `command` match.
//!
//! One run of a program often has several such processes, and must still be one session:
//!
//! - A *wrapper* starts the real program, and only waits for it. The session passes from the wrapper to
//!   that child, because killing the wrapper would leave the program running.
//! - A *helper* is any other descendant, such as a worker or a language server. It is no session, even
//!   after the program has exited.
//!
//! Nothing in the kernel tells the two apart, so [`FoundProcess::relaunches`] goes by what a wrapper
//! must pass on to its child.

use alloc::{
    collections::{BTreeMap, BTreeSet},
    string::ToString,
    vec::Vec,
};
use core::time::Duration;

use super::{
    requests::Context,
    step::{Step, WhenToCheck},
};
use crate::{
    Action, Added, Limited, Moment, Process, Session, SessionInfo, SessionKey, Withdrawal,
    session::SessionInput,
};

/// A wrapper starts its program within this time. A later child is a helper, whatever it looks like.
const WRAPPER_DELAY: Duration = Duration::from_secs(30);
/// A process that exits cleanly within this time may only have forked a daemon.
const DAEMONIZE_DELAY: Duration = Duration::from_secs(2);
/// An ended session's owner is remembered for this long, for its children that are not found yet. A
/// wrapper that outlives its program by as much was no wrapper, and becomes a session again.
const AFTER_END: Duration = Duration::from_secs(5);

/// A running process of the engine's user that the registry matches.
#[derive(Clone, Debug, PartialEq)]
pub struct FoundProcess {
    pub process: Process,
    pub started: Moment,
    /// The parent comes first. Those that have exited are there if the fork probe has recorded them.
    pub ancestors: Vec<Process>,
    /// It is in the tree of another process's session in this registry.
    pub is_in_tree: bool,
    /// It has called `exec` since it was forked.
    pub has_execed: bool,
    /// Its parent has the same name, whoever's that is.
    pub has_parents_name: bool,
    /// The device number of its controlling terminal.
    pub terminal: Option<u64>,
    /// A digest of what its standard input and output are, as far as that can be read.
    pub input_and_output: u64,
    pub is_input_terminal: bool,
    /// A digest of the last word of its command line, without any directories.
    pub last_argument: u64,
}

impl FoundProcess {
    /// Whether this looks like the program that `wrapper` runs in its own place. That gets the wrapper's
    /// input and output, and the user's arguments or at least the user's terminal. A helper has arguments
    /// of its own, and its parent usually feeds it or reads what it prints.
    fn relaunches(&self, wrapper: &Self) -> bool {
        self.has_execed
            && self.input_and_output == wrapper.input_and_output
            && (self.last_argument == wrapper.last_argument || self.is_input_terminal)
    }
}

/// The result of a look at every process on the host.
#[derive(Clone, Debug, Default)]
pub struct ProcessListing {
    /// All of the user's processes that the registry matches.
    pub matching: BTreeSet<Process>,
    /// The owners of sessions that now run as another user.
    pub changed_user: BTreeSet<Process>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Owner(SessionKey),
    Wrapper(SessionKey),
    Helper,
}

struct Known {
    role: Role,
    /// A stored session's owner has none until it has been found again.
    found: Option<FoundProcess>,
    /// It has started several processes like itself, so they are its workers.
    has_workers: bool,
    /// It has exited cleanly, just after it started.
    may_have_daemonized: bool,
    session_ended_at: Option<Moment>,
}

impl Known {
    fn new(role: Role, found: Option<FoundProcess>) -> Self {
        Self { role, found, has_workers: false, may_have_daemonized: false, session_ended_at: None }
    }

    fn session(&self) -> Option<SessionKey> {
        match self.role {
            Role::Owner(key) | Role::Wrapper(key) => Some(key),
            Role::Helper => None,
        }
    }
}

/// What a newly found process is.
enum Judgement {
    NewSession,
    Helper,
    /// It is the program that this session's owner has started.
    TakesOver(SessionKey),
    /// It is a second worker of this process, which was taken for the first one's wrapper.
    SecondWorker(SessionKey, Process),
}

pub(super) struct Programs {
    uid: u32,
    known: BTreeMap<Process, Known>,
    /// The registry's patterns have changed, so the next listing says which sessions it still covers.
    must_match_again: bool,
    /// A process was left out for lack of room since the last listing, or before it.
    has_skipped: bool,
    is_over_limit: bool,
}

impl Programs {
    pub fn new(uid: u32) -> Self {
        let known = BTreeMap::new();
        Self { uid, known, must_match_again: false, has_skipped: false, is_over_limit: false }
    }

    /// The registry no longer finds processes by name.
    pub fn forget_all(&mut self, mut cx: Context) {
        self.set_over_limit(false, &mut cx);
        *self = Self::new(self.uid);
    }

    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    pub fn restore(&mut self, key: SessionKey, owner: Process) {
        self.known.insert(owner, Known::new(Role::Owner(key), None));
    }

    pub fn note_new_patterns(&mut self) {
        self.must_match_again = true;
    }

    /// Whether nothing would be learned by examining this process again, unless it calls `exec`.
    pub fn is_settled(&self, process: Process) -> bool {
        let found = self.known.get(&process).and_then(|known| known.found.as_ref());
        found.is_some_and(|found| found.has_execed)
    }

    /// Whether a session's owner has this pid, or had it until a moment ago.
    pub fn has_owner_with(&self, pid: u32) -> bool {
        let with_pid = Process { pid, start: 0 }..=Process { pid, start: u64::MAX };
        self.known.range(with_pid).any(|(_, known)| matches!(known.role, Role::Owner(_)))
    }

    pub fn owners(&self) -> Vec<Process> {
        let owners = self.known.iter().filter(|(_, known)| matches!(known.role, Role::Owner(_)));
        owners.map(|(process, _)| *process).collect()
    }

    pub fn take_found(&mut self, found: Vec<FoundProcess>, mut cx: Context) {
        let mut newcomers = Vec::new();
        for found in found {
            match self.known.get_mut(&found.process) {
                Some(known) if known.role != Role::Helper => known.found = Some(found),
                // A helper that has called `exec` since it was judged may now be the real program.
                Some(known) if known.found.as_ref().is_some_and(|it| it.has_execed) => {}
                _ => newcomers.push(found),
            }
        }
        if newcomers.is_empty() {
            return;
        }
        // An ancestor must be judged first, and may have started in the same clock tick.
        let pending: BTreeSet<Process> = newcomers.iter().map(|found| found.process).collect();
        newcomers.sort_by_cached_key(|found| {
            let pending_ancestors = found.ancestors.iter().filter(|it| pending.contains(it));
            (found.process.start, pending_ancestors.count())
        });
        let owners_below = self.owners_by_ancestor(&pending);
        for found in newcomers {
            let role = match self.session_wrapped_by(&found, &owners_below) {
                Some(key) => Some(Role::Wrapper(key)),
                None => self.admit(&found, &mut cx),
            };
            if let Some(role) = role {
                self.known.insert(found.process, Known::new(role, Some(found)));
            }
        }
    }

    /// Returns the sessions' owners that descend from each of these processes.
    fn owners_by_ancestor(&self, ancestors: &BTreeSet<Process>) -> BTreeMap<Process, Vec<Process>> {
        let mut owners = BTreeMap::<Process, Vec<Process>>::new();
        for (process, known) in &self.known {
            let (Role::Owner(_), Some(found)) = (known.role, &known.found) else { continue };
            for ancestor in found.ancestors.iter().filter(|it| ancestors.contains(it)) {
                owners.entry(*ancestor).or_default().push(*process);
            }
        }
        owners
    }

    /// A wrapper is found after its program if the monitor has restarted, since only owners are stored.
    fn session_wrapped_by(
        &self,
        found: &FoundProcess,
        owners_below: &BTreeMap<Process, Vec<Process>>,
    ) -> Option<SessionKey> {
        let mut owners = owners_below.get(&found.process)?.iter().map(|owner| &self.known[owner]);
        owners.find(|owner| owner.found.as_ref().is_some_and(|it| it.relaunches(found)))?.session()
    }

    /// Acts on a new process, and returns its role. Returns `None` if there is no room for its session.
    fn admit(&mut self, found: &FoundProcess, cx: &mut Context) -> Option<Role> {
        match self.judge(found, cx) {
            Judgement::Helper => Some(Role::Helper),
            Judgement::NewSession => self.add_session(found.process, cx).map(Role::Owner),
            Judgement::TakesOver(key) => {
                self.pass_session(key, found.process, Role::Wrapper(key), cx);
                Some(Role::Owner(key))
            }
            Judgement::SecondWorker(key, parent) => {
                self.pass_session(key, parent, Role::Helper, cx);
                self.known.entry(parent).and_modify(|known| {
                    known.role = Role::Owner(key);
                    known.has_workers = true;
                });
                Some(Role::Helper)
            }
        }
    }

    fn judge(&self, found: &FoundProcess, cx: &Context) -> Judgement {
        let nearest = found.ancestors.iter().find_map(|ancestor| {
            let known = self.known.get(ancestor)?;
            Some((known, known.found.as_ref()?))
        });
        let Some((known, ancestor)) = nearest else {
            // Its program is another user's, as with a server's workers, or was known to an earlier run.
            let is_worker = !found.has_execed && found.has_parents_name;
            let is_left_over = found.is_in_tree && found.terminal.is_none();
            return if is_worker || is_left_over {
                Judgement::Helper
            } else {
                Judgement::NewSession
            };
        };
        // A person has started it, perhaps in a tmux server that the ancestor happened to start.
        if found.terminal.is_some() && found.terminal != ancestor.terminal {
            return Judgement::NewSession;
        }
        let is_same_program = !found.has_execed || found.last_argument == ancestor.last_argument;
        if known.may_have_daemonized && is_same_program {
            return Judgement::NewSession;
        }
        let Some(key) = known.session() else { return Judgement::Helper };
        if known.has_workers || !found.relaunches(ancestor) {
            return Judgement::Helper;
        }
        let is_prompt = found.started.since(ancestor.started) <= WRAPPER_DELAY;
        let is_live = cx.table.get(key).is_some_and(|session| !session.has_ended());
        match known.role {
            Role::Owner(_) if !is_prompt => Judgement::Helper,
            // The wrapper was killed before its program was found, or it has started that program again.
            _ if !is_prompt || !is_live => Judgement::NewSession,
            Role::Owner(_) => Judgement::TakesOver(key),
            _ => Judgement::SecondWorker(key, ancestor.process),
        }
    }

    fn add_session(&mut self, owner: Process, cx: &mut Context) -> Option<SessionKey> {
        if cx.table.shown_count() >= cx.config.session_limit {
            self.has_skipped = true;
            self.set_over_limit(true, cx);
            return None;
        }
        let id = { owner.pid }.to_string().into();
        let info = SessionInfo { id, pid: Some(owner.pid), ..SessionInfo::default() };
        let policy = cx.table.share_policy(cx.config.rules.policy(&info, b""));
        let key = cx.table.add(Session::of_process(self.uid, info, owner, cx.scheduler.now()));
        cx.scheduler.emit(Action::Add(key, Added::Process));
        cx.scheduler.emit(Action::Adopt(key, Some(owner)));
        // Its check waits for its turn, so that a wrapper and its program are announced as one.
        let configure = SessionInput::Configure(policy);
        cx.scheduler.do_in_order(Step::Tell(key, configure, WhenToCheck::InTurn));
        Some(key)
    }

    /// Gives a session to another process. Its present owner gets `role_left`.
    fn pass_session(&mut self, key: SessionKey, to: Process, role_left: Role, cx: &mut Context) {
        if let Some(owner) = self.known.values_mut().find(|known| known.role == Role::Owner(key)) {
            owner.role = role_left;
        }
        cx.scheduler.do_in_order(Step::Tell(key, SessionInput::PassTo(to), WhenToCheck::InTurn));
    }

    /// A daemon's first process forks and exits at once. Its child, which seemed a helper, is judged again.
    pub fn note_clean_exit(&mut self, owner: Process, cx: Context) {
        let Some(known) = self.known.get_mut(&owner) else { return };
        let Some(found) = &known.found else { return };
        if cx.scheduler.now().since(found.started) > DAEMONIZE_DELAY {
            return;
        }
        known.may_have_daemonized = true;
        self.known.retain(|_, known| {
            let is_descendant =
                known.found.as_ref().is_some_and(|it| it.ancestors.contains(&owner));
            known.role != Role::Helper || !is_descendant
        });
        cx.scheduler.emit(Action::ListProcessesAgain);
    }

    /// Forgets the processes that have gone, and ends the sessions that the registry no longer covers. A
    /// session's owner need not go on matching, since many programs change their name as they run.
    pub fn take_listing(&mut self, listing: &ProcessListing, mut cx: Context) {
        let now = cx.scheduler.now();
        let must_match = core::mem::take(&mut self.must_match_again);
        self.known.retain(|process, known| {
            let is_listed = listing.matching.contains(process);
            let Some(key) = known.session() else { return is_listed };
            if cx.table.get(key).is_none_or(Session::has_ended) {
                return now < *known.session_ended_at.get_or_insert(now) + AFTER_END;
            }
            if known.role != Role::Owner(key) || is_listed {
                return true;
            }
            let why = if listing.changed_user.contains(process) {
                Withdrawal::StoppedMatching
            } else if must_match {
                Withdrawal::Unwatched
            } else {
                return true;
            };
            let withdraw = SessionInput::Withdraw(why);
            cx.scheduler.do_in_order(Step::Tell(key, withdraw, WhenToCheck::Never));
            false
        });
        let has_skipped = core::mem::take(&mut self.has_skipped);
        self.set_over_limit(has_skipped, &mut cx);
    }

    fn set_over_limit(&mut self, is_over_limit: bool, cx: &mut Context) {
        if self.is_over_limit != is_over_limit {
            self.is_over_limit = is_over_limit;
            cx.scheduler.emit(Action::SetOverLimit(Limited::Processes, is_over_limit));
        }
    }
}
