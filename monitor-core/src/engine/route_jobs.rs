//! Starts the engine's queued jobs and due timers, and routes each step to the part that runs it.
//!
//! A job waits in the queue, and runs as a series of steps, which `step.rs` lists. Three words recur:
//!
//! - A hold is a removed file that keeps a hidden name for a second, so that it can be put back.
//! - A leftover is a dead session's companion file, such as a lock file, or its empty directory.
//! - A stray is a socket file that no record names.

use alloc::{vec, vec::Vec};

use super::{
    Engine, Phase,
    periodic::PeriodicCheck,
    queries::Waiter,
    queue::Job,
    step::{Step, WhenToCheck},
    timer::Timer,
};
use crate::{
    Action, Answer, FileKind, FilePath, Moment, Notice, Role, Withdrawal, session::SessionInput,
};

/// With this many files, the kernel's lists of sockets no longer fit in the CPU's cache. A first scan
/// then reads all the records first, and makes the connect probes list by list. The inode number of
/// a socket's file says which list it is in: see `probe_order.rs`.
const MANY_FILES: usize = 50_000;

impl Engine {
    /// Starts the check of a session on which the kernel has reported. Returns false if there is none.
    pub fn start_urgent_job(&mut self, now: Moment) -> bool {
        self.scheduler.set_now(now);
        let Some(key) = self.scheduler.queue_mut().pop_urgent() else { return false };
        self.start(Job::Check(key));
        true
    }

    /// Serves one timer that is due. Returns false if there is none.
    pub fn start_timer_job(&mut self, now: Moment) -> bool {
        self.scheduler.set_now(now);
        let Some(timer) = self.scheduler.pop_due_timer() else { return false };
        self.fire(timer);
        true
    }

    /// Starts the next job in the queue. Returns false if there is none.
    pub fn start_job(&mut self, now: Moment) -> bool {
        self.scheduler.set_now(now);
        if self.phase != Phase::Stopping {
            let (discovery, cx) = self.discovery();
            discovery.use_free_room(cx);
        }
        let Some(job) = self.scheduler.queue_mut().pop() else { return false };
        self.start(job);
        true
    }

    fn start(&mut self, job: Job) {
        match job {
            Job::InspectHold(id) => self.scheduler.do_first(Step::InspectHold(id)),
            Job::StartQueries => self.scheduler.start_queries(),
            Job::Answer(Waiter::Hold(id), answer) => {
                self.holds.take_answer(id, &answer, &mut self.scheduler);
            }
            Job::Answer(Waiter::Leftover(id), answer) => {
                self.leftovers.take_answer(id, &answer, &mut self.scheduler);
            }
            Job::Answer(Waiter::CompanionGlobs(id), Answer::CompanionGlobs(found)) => {
                self.companion_globs.take_answer(id, found, &mut self.scheduler);
            }
            Job::Answer(Waiter::Group(group), answer) => self.answer_group(group, answer),
            Job::File(path, role) if self.phase == Phase::Stopping => {
                self.protect_companions_of_unread(&path, role);
            }
            _ if self.phase == Phase::Stopping => {}

            Job::File(path, role) => {
                let files = self.scheduler.backlog() + self.table.len();
                let is_large_first_scan = self.phase == Phase::FirstScan && files >= MANY_FILES;
                let wants_endpoint_inode = is_large_first_scan && role == Role::Record;
                self.identify(path, role, wants_endpoint_inode);
            }
            Job::Check(key) => self.scheduler.check_again(key),
            Job::QuickCheck(keys) => {
                self.periodic.start_batch(keys, &self.table, &mut self.scheduler)
            }
            Job::Answer(waiter, answer) => self.take_answer(waiter, answer),
            Job::Request(id) => self.scheduler.do_first(Step::Request(id)),
        }
    }

    fn identify(&mut self, path: FilePath, role: Role, wants_endpoint_inode: bool) {
        if let Some(key) = self.table.at_path(&path) {
            self.scheduler.check_again(key);
            return;
        }
        let (discovery, cx) = self.discovery();
        discovery.identify(path, role, wants_endpoint_inode, cx);
    }

    fn take_answer(&mut self, waiter: Waiter, answer: Answer) {
        match (waiter, answer) {
            (Waiter::Session(key), Answer::RecordsDelivered(false)) => {
                self.discovery.postpone_stray(key, &mut self.scheduler);
            }
            (Waiter::Session(key), answer) => {
                let input = match answer {
                    Answer::Search(result) => SessionInput::SearchFinished(result),
                    Answer::LocksOnRecord(report) => SessionInput::Locks(report),
                    Answer::Usage(usage) => SessionInput::Usage(usage),
                    Answer::RecordsDelivered(_) => SessionInput::RecordsRead,
                    // A full disk must not keep dead files in place, so a failed write counts too.
                    Answer::Stored(_) => SessionInput::Stored,
                    Answer::LockedRecords(_) | Answer::CompanionGlobs(_) => return,
                };
                self.tell(key, input, WhenToCheck::InThisJob);
            }
            (Waiter::PeriodicCheck, Answer::LockedRecords(reports)) => {
                for (key, report) in reports {
                    let answer = Answer::LocksOnRecord(report);
                    self.scheduler.queue_job(Job::Answer(Waiter::Session(key), answer));
                }
            }
            (Waiter::Listing, Answer::RecordsDelivered(is_complete)) => {
                self.discovery.finish_listing(is_complete, &mut self.scheduler);
            }
            (Waiter::Request(id), answer) => {
                let (requests, cx) = self.requests();
                let reply = requests.take_answer(id, &answer, cx);
                self.reply(id, reply);
            }
            _ => {}
        }
    }

    /// Gives each waiter of a shared query a job of its own, so that no job takes long.
    fn answer_group(&mut self, group: Vec<Waiter>, answer: Answer) {
        let may_lack_records =
            self.may_never_read_some_records() || self.discovery.awaits_listing();
        let answer = match answer {
            Answer::RecordsDelivered(true) if may_lack_records => Answer::RecordsDelivered(false),
            answer => answer,
        };
        for waiter in group {
            self.scheduler.queue_job(Job::Answer(waiter, answer.clone()));
        }
    }

    fn fire(&mut self, timer: Timer) {
        match timer {
            // Peers no longer see a held file, so it waits in the queue, behind dead files that they do see.
            Timer::Hold(id) => self.scheduler.queue_job(Job::InspectHold(id)),
            Timer::Leftover(id) => self.scheduler.do_first(Step::InspectLeftover(id)),
            _ if self.phase == Phase::Stopping => {}

            Timer::Session(key) => {
                let is_dying = self.table.entry(key).is_some_and(|entry| entry.has_hint);
                let when = if is_dying { WhenToCheck::InThisJob } else { WhenToCheck::InTurn };
                self.tell(key, SessionInput::Recheck, when);
            }
            Timer::File(path, role) => self.queue_file(path, role),
            Timer::ExitWait(key) => self.scheduler.do_first(Step::CheckExit(key)),
            Timer::WaiterDeadline(place) => {
                self.requests.claims.reach_deadline(place, &mut self.scheduler);
            }
            Timer::WaiterCheck(place) => {
                self.requests.claims.check_waiter(place, &mut self.scheduler)
            }
            Timer::PeriodicCheck => self.check_periodically(),
            Timer::SkippedFiles => {
                let (discovery, cx) = self.discovery();
                discovery.retry_skipped(cx);
            }
        }
    }

    fn check_periodically(&mut self) {
        PeriodicCheck::schedule(&self.config, &mut self.scheduler);
        if self.phase == Phase::FirstScan {
            return;
        }
        let retries = self.periodic.tick(&self.config, &self.table, &mut self.scheduler);
        if let Some(retries) = retries {
            for (path, role) in self.discovery.next_to_retry(retries) {
                self.queue_file(path, role);
            }
        }
    }

    pub(super) fn run_step(&mut self, step: Step) {
        let scheduler = &mut self.scheduler;
        match step {
            Step::Check(key) => {
                if self.table.get(key).is_some() {
                    scheduler.emit(Action::Observe(key));
                }
            }
            Step::Tell(key, input, when) => self.tell(key, input, when),
            Step::Act(key, action) => self.act(key, action),
            Step::Reindex(key) => self.reindex(key),
            Step::ReportFinished(key) => self.finish(key),
            Step::RemoveFromTable(key) => self.drop_session(key),

            Step::Identify(path, role) => self.identify(path, role, false),
            Step::Restore(mut sessions) => {
                if let Some(stored) = sessions.next() {
                    scheduler.do_first(Step::Restore(sessions));
                    self.restore_session(stored);
                } else {
                    scheduler
                        .do_first(Step::Configure(self.table.keys_in_probe_order().into_iter()));
                }
            }
            Step::Configure(mut keys) => {
                if let Some(key) = keys.next() {
                    scheduler.do_first(Step::Configure(keys));
                    self.apply_new_config(key);
                }
            }
            Step::Withdraw(mut keys) => {
                if let Some(key) = keys.next() {
                    scheduler.do_first(Step::Withdraw(keys));
                    self.withdraw(key, Withdrawal::Unwatched);
                }
            }
            Step::FindHiddenFiles(paths, kind) => {
                if !paths.is_empty() {
                    scheduler.emit(Action::FindHiddenFiles(paths, kind));
                }
            }
            Step::HiddenFileListed(path) => self.notice_hidden_file(path, Notice::Listed),
            Step::FoundHiddenRecord { path, version, origin, endpoint } => {
                let has_session =
                    path.is_some_and(|path| self.resume_record(&path, version, origin));
                // After an interrupted `sweep`, only the record can say where its socket was.
                if !has_session && let Some(endpoint) = endpoint {
                    let find = Step::FindHiddenFiles(vec![endpoint], FileKind::Socket);
                    self.scheduler.do_first(find);
                }
            }

            Step::InspectHold(id) => self.holds.inspect(id, scheduler),
            Step::PutBack(id, why) => self.holds.put_back(id, why, scheduler),
            Step::EndHold(id) => self.holds.end(id, scheduler),
            Step::AddLeftover(leftover) => self.leftovers.add(*leftover, scheduler),
            Step::InspectLeftover(id) => self.leftovers.inspect(id, &*self.config.rules, scheduler),
            Step::Release(key) => scheduler.release(key),
            Step::CheckUsersOf(companion) => self.check_users_of(&companion),
            Step::CheckExit(key) => self.exit_waits.check(key, scheduler),
            Step::Request(id) => {
                let (requests, cx) = self.requests();
                let reply = requests.advance(id, cx);
                self.reply(id, reply);
            }
            Step::RemoveWaiter(place) => scheduler.emit(Action::RemoveWaiter(place)),
            Step::Reply(id, reply) => scheduler.emit(Action::Reply(id, reply)),
        }
    }
}
