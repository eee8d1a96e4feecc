//! The `Scheduler` decides what the engine does next. It is the one part that all the others share.
//!
//! A part never calls another. It emits an action for the driver, or it schedules work in one of four
//! ways: as the very next step, at the end of the present job, as a job in the queue, or by a timer.

use alloc::{
    collections::{BTreeMap, VecDeque},
    vec::Vec,
};
use core::time::Duration;

use super::{
    queries::{Queries, SharedQuery, Waiter},
    queue::{Job, JobQueue},
    step::{Caller, Step},
    timer::Timer,
};
use crate::{Action, Deadlines, Moment, Query, QueryId, SessionKey};

/// One job checks sessions at most this many times. A record that never stops changing has no end of
/// successors, and must not keep the other sessions waiting.
const CHECKS_IN_A_JOB: usize = 8;

#[derive(Default)]
pub(super) struct Scheduler {
    now: Moment,
    actions: VecDeque<Action>,
    /// Who gets the outcome of the last `Inspect`, `Remove` or `PutBack`.
    caller: Option<Caller>,
    /// These steps follow directly from the last input.
    steps: VecDeque<Step>,
    /// These steps run once the others are done, and still belong to the present job.
    later_steps: VecDeque<Step>,
    checks_in_job: usize,
    queue: JobQueue,
    deadlines: Deadlines<Timer>,
    queries: Queries,
    /// How many holds (hidden files), leftovers (companions and empty directories) and waits for an exit
    /// will still log events about each session.
    references: BTreeMap<SessionKey, usize>,
}

impl Scheduler {
    pub fn now(&self) -> Moment {
        self.now
    }

    pub fn set_now(&mut self, now: Moment) {
        self.now = now;
    }

    pub fn emit(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    /// Emits an action whose outcome must come back to `caller`.
    pub fn call(&mut self, caller: Caller, action: Action) {
        self.caller = Some(caller);
        self.emit(action);
    }

    pub fn take_caller(&mut self) -> Option<Caller> {
        self.caller.take()
    }

    pub fn pop_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Runs this step before all those that are scheduled already.
    pub fn do_first(&mut self, step: Step) {
        self.steps.push_front(step);
    }

    /// Runs these steps, in their order, before all those that are scheduled already.
    pub fn do_all_first(&mut self, steps: Vec<Step>) {
        for step in steps.into_iter().rev() {
            self.do_first(step);
        }
    }

    /// Runs this step after the others that follow from the last input.
    pub fn do_in_order(&mut self, step: Step) {
        self.steps.push_back(step);
    }

    /// Runs this step at the end of the present job, though before any request goes on.
    pub fn do_later(&mut self, step: Step) {
        let is_request = |step: &Step| matches!(step, Step::Request(_));
        let position = match self.later_steps.iter().position(is_request) {
            Some(request) if !is_request(&step) => request,
            _ => self.later_steps.len(),
        };
        self.later_steps.insert(position, step);
    }

    /// Checks a session again within the present job.
    pub fn check_again(&mut self, key: SessionKey) {
        if !self.will_check(key) {
            self.do_later(Step::Check(key));
        }
    }

    /// Checks a new session before the others in the present job. So it is checked before its dead
    /// predecessor decides whether to remove the socket that both name.
    pub fn check_first(&mut self, key: SessionKey) {
        self.later_steps.push_front(Step::Check(key));
    }

    fn will_check(&self, key: SessionKey) -> bool {
        self.later_steps.iter().any(|step| matches!(step, Step::Check(other) if *other == key))
    }

    /// Returns the next step of the present job, or `None` when the job is over.
    pub fn pop_step(&mut self) -> Option<Step> {
        loop {
            let Some(step) = self.steps.pop_front().or_else(|| self.later_steps.pop_front()) else {
                self.checks_in_job = 0;
                return None;
            };
            let Step::Check(key) = step else { return Some(step) };
            self.checks_in_job += 1;
            if self.checks_in_job <= CHECKS_IN_A_JOB {
                return Some(step);
            }
            self.queue.push(Job::Check(key));
        }
    }

    pub fn queue(&self) -> &JobQueue {
        &self.queue
    }

    pub fn queue_mut(&mut self) -> &mut JobQueue {
        &mut self.queue
    }

    pub fn queue_job(&mut self, job: Job) {
        self.queue.push(job);
    }

    pub fn deadlines(&self) -> &Deadlines<Timer> {
        &self.deadlines
    }

    pub fn set_timer(&mut self, timer: Timer, due: Moment) {
        self.deadlines.set(timer, due);
    }

    pub fn set_timer_after(&mut self, timer: Timer, delay: Duration) {
        self.deadlines.set(timer, self.now + delay);
    }

    pub fn clear_timer(&mut self, timer: Timer) {
        self.deadlines.clear(timer);
    }

    pub fn pop_due_timer(&mut self) -> Option<Timer> {
        self.deadlines.pop_due(self.now)
    }

    /// Returns the number of queued files and of timers, which a flood of files makes grow.
    pub fn backlog(&self) -> usize {
        self.queue.file_count() + self.deadlines.len()
    }

    pub fn queries(&self) -> &Queries {
        &self.queries
    }

    /// The query starts after the jobs that are queued now, so that their queries go with it.
    pub fn ask(&mut self, waiter: Waiter, query: Query) {
        let id = self.queries.add(waiter);
        self.emit(Action::Query(id, query));
        self.queue_start();
    }

    pub fn ask_shared(&mut self, waiter: Waiter, query: SharedQuery) {
        self.queries.join(query, waiter);
        self.queue_start();
    }

    fn queue_start(&mut self) {
        if self.queries.needs_start() {
            self.queue.push(Job::StartQueries);
        }
    }

    pub fn start_queries(&mut self) {
        for (query, id) in self.queries.start() {
            let query = match query {
                SharedQuery::RecordsDelivered => Query::RecordsDelivered,
                SharedQuery::Stored => Query::Stored,
            };
            self.emit(Action::Query(id, query));
        }
        self.emit(Action::StartQueries);
    }

    pub fn finish_query(&mut self, id: QueryId) -> Option<Waiter> {
        self.queries.finish(id)
    }

    /// Keeps the driver from forgetting this session until `release` is called once more.
    pub fn retain(&mut self, key: SessionKey) {
        *self.references.entry(key).or_default() += 1;
    }

    /// Undoes one `retain`. The session itself calls this once too, as it finishes.
    pub fn release(&mut self, key: SessionKey) {
        match self.references.remove(&key) {
            None => self.emit(Action::Forget(key)),
            Some(1) => {}
            Some(count) => {
                self.references.insert(key, count - 1);
            }
        }
    }
}
