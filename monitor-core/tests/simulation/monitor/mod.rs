//! The model's monitor. It runs one engine for each user, and has the queues between them and the
//! world. Like the real driver, it decides nothing.
//!
//! While the world is not quiet, the queues are served in any order, so all news can be late.

mod driver;
mod inspect;
mod observer;
mod queries;
mod reaper;
mod requests;
mod store;
mod waiters;
mod watcher;

use presenced_core::{EndpointIndex, Engine, Hint, Input, Moment, Request, RequestId};

use self::{driver::Driver, queries::PendingQuery, requests::Requests, watcher::Watcher};
pub use self::{
    requests::Caller,
    store::{Row, Store, WaiterRow},
};
use crate::{
    judge::{self, FoundFree},
    trace::trace,
    world::{FileId, Program, ROOT, Report, Step, USER, World},
};

/// The monitor was killed in the middle of its work.
pub struct Crash;

/// A name in a directory: the directory, and a hash of the name.
type EntryName = (FileId, u64);

/// Which of the kernel's sources are in use.
#[derive(Clone, Copy, Debug)]
pub struct Sources {
    /// The eBPF probe, which reports an exit as it begins.
    pub exit_probe: bool,
    /// This reports an exit once it is complete.
    pub pidfd: bool,
    pub close_probe: bool,
}

impl Sources {
    pub const ALL: Self = Self { exit_probe: true, pidfd: true, close_probe: true };
}

/// An input that is on its way to a user's engine.
struct Message {
    uid: u32,
    input: Input,
    /// The files that an answer says are free.
    found_free: Vec<FoundFree>,
}

/// What the users' drivers share.
struct Shared {
    sources: Sources,
    endpoints: EndpointIndex<EntryName>,
    store: Store,
    requests: Requests,
    watcher: Watcher,
    messages: Vec<Message>,
    queries: Vec<PendingQuery>,
    /// The events in words. Only a traced world keeps them.
    log: Vec<String>,
    /// The engines' actions in words. Only a traced world keeps them.
    actions: Vec<String>,
}

impl Shared {
    fn post(&mut self, uid: u32, input: Input) {
        self.messages.push(Message { uid, input, found_free: Vec::new() });
    }
}

pub struct Monitor {
    drivers: Vec<Driver>,
    shared: Shared,
}

impl Monitor {
    pub fn new(sources: Sources) -> Self {
        let shared = Shared {
            sources,
            endpoints: EndpointIndex::default(),
            store: Store::default(),
            requests: Requests::default(),
            watcher: Watcher::default(),
            messages: Vec::new(),
            queries: Vec::new(),
            log: Vec::new(),
            actions: Vec::new(),
        };
        Self { drivers: Vec::new(), shared }
    }

    /// Forgets all that is not in the state directory, and starts from that.
    pub fn start(&mut self, sources: Sources, world: &mut World) -> Result<(), Crash> {
        trace!(world, "THE MONITOR STARTS: {sources:?}, {:?}", world.kernel.pid_view());
        let earlier = std::mem::replace(self, Self::new(sources)).shared;
        self.shared.log = earlier.log;
        self.shared.store = earlier.store;
        self.shared.store.lose_unwritten();
        self.shared.requests = earlier.requests;
        self.shared.requests.hang_up(world);
        world.kernel.reports.clear();
        world.kernel.files.changes.clear();
        world.kernel.files.pinned.clear();
        judge::note_start(world, &self.shared.store);

        for uid in [ROOT, USER] {
            self.drivers.push(Driver::new(uid, world));
            self.feed(uid, Input::Restore(self.shared.store.unfinished(uid)), world)?;
            let waiters = self.drivers[index_of(uid)].waiters.restore(&self.shared);
            self.feed(uid, Input::RestoreWaiters(waiters), world)?;
        }
        self.shared.watcher.list_everything();
        Ok(())
    }

    /// Applies the world's present registry.
    pub fn reload(&mut self, world: &mut World) -> Result<(), Crash> {
        let config = world.registry.config();
        self.shared.watcher.list_everything();
        self.feed_all(|| Input::Configure(config.clone()), world)
    }

    pub fn begin_stop(&mut self, withdraw: bool, world: &mut World) -> Result<(), Crash> {
        world.notes.is_stopping = true;
        self.feed_all(|| Input::Stop { withdraw }, world)
    }

    pub fn has_stopped(&self) -> bool {
        self.drivers.iter().all(|driver| driver.engine.has_stopped())
    }

    pub fn write_store(&mut self) {
        self.shared.store.write_all();
    }

    /// Sends a request to a user's engine.
    pub fn ask(
        &mut self,
        uid: u32,
        request: Request,
        caller: Caller,
        world: &mut World,
    ) -> RequestId {
        let id = self.shared.requests.add(uid, caller);
        judge::note_request(world, id, &request);
        self.shared.post(uid, Input::Request(id, request));
        id
    }

    /// The caller of the oldest open request goes away.
    pub fn cancel_a_request(&mut self, world: &mut World) -> Result<(), Crash> {
        let Some((uid, id)) = self.shared.requests.cancel_oldest(world) else { return Ok(()) };
        self.shared
            .messages
            .retain(|message| !matches!(message.input, Input::Request(other, _) if other == id));
        self.feed(uid, Input::Cancel(id), world)
    }

    /// Does one piece of work. Returns false if there is nothing to do before the next deadline.
    pub fn step(&mut self, world: &mut World) -> Result<bool, Crash> {
        self.route_reports(world);
        let kinds = [
            Self::run_job,
            Self::deliver_message,
            Self::follow_files,
            Self::answer_query,
            Self::take_claim_call,
            Self::write_a_row,
        ];
        // The engines get the first turn most often, or else their queues would only grow.
        let first =
            if world.is_quiet() || world.rng.bool() { 0 } else { world.rng.usize(..kinds.len()) };
        for index in 0..kinds.len() {
            if kinds[(first + index) % kinds.len()](self, world)? {
                return Ok(true);
            }
        }
        judge::note_idle(world);
        Ok(false)
    }

    fn run_job(&mut self, world: &mut World) -> Result<bool, Crash> {
        let first = if world.is_quiet() { 0 } else { world.rng.usize(..2) };
        for index in [first, 1 - first] {
            let engine = &mut self.drivers[index].engine;
            let now = world.now;
            let has_started = engine.start_urgent_job(now)
                || engine.start_timer_job(now)
                || engine.start_job(now);
            self.perform_actions(index, world)?;
            if has_started {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn deliver_message(&mut self, world: &mut World) -> Result<bool, Crash> {
        let Some(message) = take_any(&mut self.shared.messages, world) else { return Ok(false) };
        judge::note_found_free(world, message.found_free);
        self.feed(message.uid, message.input, world)?;
        Ok(true)
    }

    fn follow_files(&mut self, world: &mut World) -> Result<bool, Crash> {
        if world.kernel.files.changes.is_empty() && !self.shared.watcher.has_listing_due() {
            return Ok(false);
        }
        for (uid, input) in self.shared.watcher.take_news(&self.shared.endpoints, world) {
            self.feed(uid, input, world)?;
        }
        Ok(true)
    }

    fn answer_query(&mut self, world: &mut World) -> Result<bool, Crash> {
        let Some(query) = take_any(&mut self.shared.queries, world) else { return Ok(false) };
        if query.needs_all_news() {
            self.follow_files(world)?;
        }
        query.answer(&mut self.shared, world);
        Ok(true)
    }

    fn take_claim_call(&mut self, world: &mut World) -> Result<bool, Crash> {
        let Some((program, step)) = world.claim_calls.pop() else { return Ok(false) };
        let Program { uid, exclusion, claim_granted_in, .. } = world.programs[program];
        // A monitor in another namespace would take a renewal for a new claimant, and give it a second slot.
        let is_unknown_holder = claim_granted_in.is_some_and(|it| it != world.kernel.namespace);
        if step == Step::Claim && exclusion.slots.is_some() && is_unknown_holder {
            world.programs[program].is_waiting_for_reply = false;
            return Ok(true);
        }
        let own_claim = self.drivers[index_of(uid)].claim_of(program);
        let request = requests::request_for(program, &step, own_claim, world);
        self.ask(uid, request, Caller::Program(program, step), world);
        Ok(true)
    }

    fn write_a_row(&mut self, _: &mut World) -> Result<bool, Crash> {
        Ok(self.shared.store.write_one())
    }

    /// Turns the kernel's reports into hints for the sessions that are watching now.
    fn route_reports(&mut self, world: &mut World) {
        let Sources { exit_probe, pidfd, close_probe } = self.shared.sources;
        while let Some(report) = world.kernel.reports.pop() {
            let (process, socket, hint) = match report {
                Report::Exit(task, doomed) if exit_probe => {
                    let Some(process) = world.kernel.process_of(task) else { continue };
                    (Some(process), None, Hint::Exit { process, doomed })
                }
                Report::Gone(task) if pidfd => {
                    (world.kernel.process_of(task), None, Hint::MaybeExit)
                }
                Report::Close(file) if close_probe => {
                    (None, Some(file as u32), Hint::Close(file as u32))
                }
                _ => continue,
            };
            for driver in &self.drivers {
                for key in driver.sessions_watching(process, socket) {
                    let copies = if world.conditions.loses_news { world.rng.usize(..3) } else { 1 };
                    for _ in 0..copies {
                        self.shared.post(driver.uid, Input::Hint(key, hint.clone()));
                    }
                }
                for place in process.into_iter().flat_map(|it| driver.waiters.watching(it)) {
                    if !(world.conditions.loses_news && world.one_in(3)) {
                        self.shared.post(driver.uid, Input::WaiterHint(place, hint.clone()));
                    }
                }
            }
        }
    }

    pub fn feed(&mut self, uid: u32, input: Input, world: &mut World) -> Result<(), Crash> {
        trace!(world, "{uid} <- {input:?}");
        self.drivers[index_of(uid)].engine.handle(input, world.now);
        self.perform_actions(index_of(uid), world)
    }

    fn feed_all(&mut self, input: impl Fn() -> Input, world: &mut World) -> Result<(), Crash> {
        self.feed(ROOT, input(), world)?;
        self.feed(USER, input(), world)
    }

    fn perform_actions(&mut self, index: usize, world: &mut World) -> Result<(), Crash> {
        while let Some(action) = self.drivers[index].engine.next_action() {
            // A watch that this action sets must not hear of what happened before it.
            self.route_reports(world);
            if world.monitor_crashes() {
                return Err(Crash);
            }
            self.drivers[index].carry_out(action, &mut self.shared, world)?;
        }
        self.drivers[index].close_files(world);
        Ok(())
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        self.drivers.iter().filter_map(|driver| driver.engine.next_deadline()).min()
    }

    pub fn engine(&self, uid: u32) -> &Engine {
        &self.drivers[index_of(uid)].engine
    }

    /// Whether an engine has dropped a session and not yet said `Forget`, or has not removed a waiter.
    pub fn has_unforgotten_sessions(&self) -> bool {
        self.drivers.iter().any(Driver::has_unforgotten_sessions)
    }

    pub fn store(&self) -> &Store {
        &self.shared.store
    }

    pub fn requests(&self) -> &Requests {
        &self.shared.requests
    }

    pub fn take_actions(&mut self) -> Vec<String> {
        std::mem::take(&mut self.shared.actions)
    }

    pub fn take_log(&mut self) -> Vec<String> {
        std::mem::take(&mut self.shared.log)
    }
}

fn index_of(uid: u32) -> usize {
    usize::from(uid != ROOT)
}

/// Takes the oldest item in a quiet world, and any item otherwise.
fn take_any<T>(queue: &mut Vec<T>, world: &mut World) -> Option<T> {
    if queue.is_empty() {
        return None;
    }
    let index = if world.is_quiet() { 0 } else { world.rng.usize(..queue.len()) };
    Some(queue.remove(index))
}
