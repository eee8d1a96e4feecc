//! The jobs that wait for their turn. A job is a short piece of work, such as checking one session.

use alloc::{
    collections::{BTreeSet, VecDeque},
    vec::Vec,
};

use super::{holds::HoldId, queries::Waiter};
use crate::{Answer, CompactMap, FilePath, RequestId, Role, SessionKey, path};

pub(super) enum Job {
    /// Find out what this file is, and make it a session if it is one.
    File(FilePath, Role),
    Check(SessionKey),
    QuickCheck(Vec<SessionKey>),
    /// Look again at a file that was renamed to a hidden name, and unlink it or put it back.
    InspectHold(HoldId),
    /// Deliver a background thread's answer.
    Answer(Waiter, Answer),
    /// Hand the queries that have been collected to the background threads.
    StartQueries,
    /// Take this request one stage further.
    Request(RequestId),
}

#[derive(Default)]
pub(super) struct JobQueue {
    /// The sessions on which the kernel has reported. They are probably dying, so they go first.
    urgent: VecDeque<SessionKey>,
    jobs: VecDeque<Job>,
    /// Only a very large first scan uses this. Its first checks wait until the records at the head of
    /// the queue have been read. The number says in which of the kernel's hash lists the session's
    /// socket is. Probing one list's sockets together keeps that list in the CPU's cache.
    sorted_checks: BTreeSet<(u8, SessionKey)>,
    /// These two sets keep a session or a file from being queued twice.
    queued_sessions: BTreeSet<SessionKey>,
    /// Each path comes after its hash, so that a search compares numbers and reads few paths.
    queued_files: CompactMap<(u64, FilePath), ()>,
}

impl JobQueue {
    pub fn push(&mut self, job: Job) {
        let is_new = match &job {
            Job::Check(key) => self.queued_sessions.insert(*key),
            Job::File(path, _) => {
                self.queued_files.insert((path::hash(path), path.clone()), ()).is_none()
            }
            _ => true,
        };
        if is_new {
            self.jobs.push_back(job);
        }
    }

    pub fn push_urgent(&mut self, key: SessionKey) {
        self.urgent.push_back(key);
    }

    /// Queues a session's first check so that it runs beside the others in the same `kernel_list`.
    pub fn push_sorted_check(&mut self, key: SessionKey, kernel_list: u8) {
        self.sorted_checks.insert((kernel_list, key));
    }

    pub fn pop_urgent(&mut self) -> Option<SessionKey> {
        self.urgent.pop_front()
    }

    pub fn pop(&mut self) -> Option<Job> {
        let is_record_next = matches!(self.jobs.front(), Some(Job::File(_, Role::Record)));
        if !is_record_next && let Some((_, key)) = self.sorted_checks.pop_first() {
            return Some(Job::Check(key));
        }
        let job = self.jobs.pop_front()?;
        match &job {
            Job::Check(key) => {
                self.queued_sessions.remove(key);
            }
            Job::File(path, _) => {
                self.queued_files.remove(&(path::hash(path), path.clone()));
            }
            _ => {}
        }
        Some(job)
    }

    pub fn is_empty(&self) -> bool {
        self.urgent.is_empty() && self.jobs.is_empty() && self.sorted_checks.is_empty()
    }

    /// Whether nothing is queued but requests, which may be waiting for the queue to empty.
    pub fn has_only_requests(&self) -> bool {
        self.urgent.is_empty()
            && self.sorted_checks.is_empty()
            && self.jobs.iter().all(|job| matches!(job, Job::Request(_)))
    }

    /// Urgent and sorted checks do not count. A request checks its sessions itself, so it need not wait
    /// for those.
    pub fn has_check(&self, key: SessionKey) -> bool {
        self.queued_sessions.contains(&key)
    }

    pub fn file_count(&self) -> usize {
        self.queued_files.len()
    }

    /// Frees the memory that a burst of work has left allocated.
    pub fn shrink(&mut self) {
        self.urgent.shrink_to_fit();
        self.jobs.shrink_to_fit();
    }
}
