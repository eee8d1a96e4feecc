//! A worker's three background threads, which read /proc so that no death has to wait for that.
//!
//! - `search` finds the process that a record names, or that holds a socket.
//! - `locks` reads /proc/locks.
//! - `usage` finds out whether any process is using a file, and which files a glob of companions matches.
//!
//! They are separate because each kind of query would otherwise wait milliseconds behind the
//! others. The answers go to the worker's inbox, for the engine (the part that decides) that asked.

use std::sync::Arc;

use presenced_core::{Answer, Locks, QueryId, SessionKey, Usage};

use super::batch_thread::{BatchThread, GROUP};
use crate::{
    evidence::process,
    pool::{Answered, Finding, FoundHolder, Inbox},
    registry::record::FileId,
    search::{
        SearchJob, Searcher,
        companions::{self, GlobJob},
        locks::LockTable,
        usage::{self, UsageQuery},
    },
    sys::doubt,
};

/// Which engine has asked, and its number for the query.
#[derive(Clone, Copy)]
pub struct Asker {
    pub uid: u32,
    pub query: QueryId,
}

impl Asker {
    pub fn answered(self, answer: Answer) -> Answered {
        Answered { uid: self.uid, query: self.query, finding: Finding::Other(answer) }
    }
}

pub enum LockQuery {
    /// What does /proc/locks say of this file?
    One(FileId),
    /// Which of the sessions in `keys` have a locked record? `all_records` says which file that is, for
    /// these sessions and for others.
    Many { keys: Vec<SessionKey>, all_records: Vec<(SessionKey, FileId)> },
}

/// Is any of these files in use?
pub struct FilesInUse {
    pub files: Vec<UsageQuery>,
    pub assume_local: bool,
}

/// A question for the `usage` thread about the files that a dead session has left.
enum LeftoverQuery {
    InUse(FilesInUse),
    Globs(GlobJob),
}

pub struct Background {
    searches: BatchThread<(Asker, SessionKey, SearchJob)>,
    search_count: usize,
    locks: BatchThread<(Asker, LockQuery)>,
    usage: BatchThread<(Asker, LeftoverQuery)>,
}

impl Background {
    pub fn start(inbox: &Arc<Inbox>) -> std::io::Result<Self> {
        let mut searcher = Searcher::default();
        let own_inbox = inbox.clone();
        let searches = BatchThread::start("search", inbox, move |batch, deliver| {
            answer_searches(&mut searcher, batch, &own_inbox, deliver);
        })?;
        let locks = BatchThread::start("locks", inbox, answer_lock_queries)?;
        let own_inbox = inbox.clone();
        let usage = BatchThread::start("usage", inbox, move |batch, deliver| {
            answer_leftover_queries(batch, &own_inbox, deliver);
        })?;
        Ok(Self { searches, search_count: 0, locks, usage })
    }

    /// Returns how many searches this worker has asked for so far.
    pub fn search_count(&self) -> usize {
        self.search_count
    }

    /// In a first scan, the thread begins to search while the worker is still reading records.
    pub fn add_search(
        &mut self,
        asker: Asker,
        key: SessionKey,
        job: SearchJob,
        is_first_scan: bool,
    ) {
        self.search_count += 1;
        self.searches.add((asker, key, job));
        if is_first_scan && self.searches.gathered_count() >= GROUP {
            // The lock queries go first. If their answers came last, each session would need an extra check.
            self.locks.send_gathered();
            self.searches.send_gathered();
        }
    }

    pub fn add_lock_query(&mut self, asker: Asker, query: LockQuery) {
        self.locks.add((asker, query));
    }

    pub fn add_usage_query(&mut self, asker: Asker, query: FilesInUse) {
        self.usage.add((asker, LeftoverQuery::InUse(query)));
    }

    pub fn add_glob_query(&mut self, asker: Asker, job: GlobJob) {
        self.usage.add((asker, LeftoverQuery::Globs(job)));
    }

    /// Passes the queries that have gathered to their threads.
    pub fn start_queries(&mut self) {
        self.searches.send_gathered();
        self.locks.send_gathered();
        self.usage.send_gathered();
    }

    /// Whether the threads that search /proc have been idle for long enough to take on routine
    /// work.
    pub fn have_searches_rested(&self) -> bool {
        self.searches.has_rested() && self.usage.has_rested()
    }
}

fn answer_searches(
    searcher: &mut Searcher,
    batch: Vec<(Asker, SessionKey, SearchJob)>,
    inbox: &Inbox,
    deliver: &mut dyn FnMut(Answered),
) {
    let (askers, jobs): (Vec<_>, Vec<_>) =
        batch.into_iter().map(|(asker, key, job)| ((asker, key), job)).unzip();
    searcher.run(&jobs, &|| inbox.search_progress.begin_step(), &mut |index, result| {
        let (asker, key) = askers[index];
        let holder = result.holder.as_ref().and_then(|search| search.found?.process());
        let holder = holder.map(|holder| {
            let cgroup = process::cgroup(holder.pid);
            let cwd = process::cwd_if_visible(holder.pid, jobs[index].uid);
            FoundHolder { process: holder, cgroup, cwd }
        });
        let finding = Finding::Search { key, result, holder };
        deliver(Answered { uid: asker.uid, query: asker.query, finding });
    });
    inbox.search_progress.begin_sleep();
}

fn answer_lock_queries(batch: Vec<(Asker, LockQuery)>, deliver: &mut dyn FnMut(Answered)) {
    let table = LockTable::read();
    for (asker, query) in batch {
        let answer = match query {
            LockQuery::One(file) => Answer::LocksOnRecord(table.report(file)),
            LockQuery::Many { mut keys, all_records } => {
                keys.sort_unstable();
                let mut locked = Vec::new();
                for (key, file) in all_records {
                    let report = table.report(file);
                    if report.locks == Locks::Held && keys.binary_search(&key).is_ok() {
                        locked.push((key, report));
                    }
                }
                Answer::LockedRecords(locked)
            }
        };
        deliver(asker.answered(answer));
    }
}

fn answer_leftover_queries(
    batch: Vec<(Asker, LeftoverQuery)>,
    inbox: &Inbox,
    deliver: &mut dyn FnMut(Answered),
) {
    let mut usage_queries = Vec::new();
    let mut glob_askers = Vec::new();
    let mut glob_jobs = Vec::new();
    for (asker, query) in batch {
        match query {
            LeftoverQuery::InUse(files) => usage_queries.push((asker, files)),
            LeftoverQuery::Globs(job) => {
                glob_askers.push(asker);
                glob_jobs.push(job);
            }
        }
    }
    let matches = companions::search(&glob_jobs, &|| inbox.usage_progress.begin_step());
    for (asker, found) in glob_askers.into_iter().zip(matches) {
        deliver(asker.answered(Answer::CompanionGlobs(found.map_err(doubt))));
    }
    if !usage_queries.is_empty() {
        answer_usage_queries(usage_queries, inbox, deliver);
    }
    inbox.usage_progress.begin_sleep();
}

fn answer_usage_queries(
    batch: Vec<(Asker, FilesInUse)>,
    inbox: &Inbox,
    deliver: &mut dyn FnMut(Answered),
) {
    let files: Vec<_> = batch.iter().flat_map(|(_, query)| query.files.iter().copied()).collect();
    // The queries differ in this only across a reload, and then the stricter setting is the safe one.
    let assume_local = batch.iter().all(|(_, query)| query.assume_local);
    let mut answers =
        usage::search(&files, assume_local, &|| inbox.usage_progress.begin_step()).into_iter();
    for (asker, query) in batch {
        let usage = Usage::of_all(answers.by_ref().take(query.files.len()));
        deliver(asker.answered(Answer::Usage(usage)));
    }
}
