//! Finds a registry's files, and keeps up as they come and go.
//!
//! A [`DirTree`] watches, with inotify, every directory that the registry's globs lead through. It
//! reports each matching file as a [`Change`] for the user who owns it, and reads no file. A directory
//! that inotify cannot cover is polled, and a scan of all the globs catches whatever else was missed.
//!
//! The tree has no thread of its own. Its caller, such as the directory watcher, calls
//! [`DirTree::read_events`] and [`DirTree::step`], and then takes the changes. Each step is small, and
//! the directories' owners take turns.

mod directories;
mod inotify;
mod listing;
mod queue;

use std::{
    collections::BTreeMap,
    mem,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

pub use presenced_core::Notice;
use rustix::io::Errno;

use self::{
    directories::{Directories, Status},
    listing::depth_of,
    queue::{Batch, ReadQueue, ReadTask, Trigger},
};
use super::plan::Plan;
use crate::{
    config::Role,
    sys::{dir::DirEntryId, notify::InotifyQueue},
};

/// Something that one user's worker must be told.
pub enum Change {
    /// A file that the registry covers may have appeared, changed or gone.
    File { path: Arc<Path>, role: Role, notice: Notice },
    /// The same happened to a file that has a hidden name because it is being removed.
    Hidden { path: Arc<Path>, notice: Notice },
    /// Everything under this path may be gone.
    Subtree(Arc<Path>),
    /// The worker must follow this directory itself, with [`DirTree::add_subtree`].
    RemoteSubtree(RemoteSubtree),
    /// The worker must stop following the remote subtree at this path.
    SubtreeRemoved(Arc<Path>),
}

impl Change {
    /// Whether it matters even to a user who has no sessions yet, and so may have no worker.
    pub fn is_arrival(&self) -> bool {
        match self {
            Self::File { notice, .. } => *notice != Notice::Removed,
            Self::Hidden { notice, .. } => *notice == Notice::Listed,
            Self::RemoteSubtree(_) => true,
            Self::Subtree(_) | Self::SubtreeRemoved(_) => false,
        }
    }
}

/// A directory on a filesystem that can hang, such as NFS or FUSE. Its user's worker follows it in a
/// tree of its own, so that a hang stops no other user.
pub struct RemoteSubtree {
    plan: Arc<Plan>,
    path: Arc<Path>,
    /// An index into the plan's globs.
    glob: usize,
    uid: u32,
    relist: Relist,
}

/// Whose files a scan reports again, in directories that are watched already.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Relist {
    /// Only the files in directories that are new or polled are reported.
    #[default]
    None,
    /// Only this uid's.
    Of(u32),
    All,
}

impl Relist {
    /// Merges two requests into one that covers both.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::None, only) | (only, Self::None) => only,
            _ if self == other => self,
            _ => Self::All,
        }
    }
}

/// A directory that could not be listed or watched.
pub struct Obstacle<'a> {
    pub path: &'a Path,
    pub uid: u32,
    pub error: Errno,
}

/// Says when repeated work is due. The interval is a multiple of the time that the last round took,
/// so the work takes only a small share of a core, however many directories there are.
struct Schedule {
    min_interval: Duration,
    cost_factor: u32,
    round_began: Instant,
    round_cost: Duration,
}

impl Schedule {
    const MAX_INTERVAL: Duration = Duration::from_secs(600);

    fn new(min_interval: Duration, cost_factor: u32) -> Self {
        Self { min_interval, cost_factor, round_began: Instant::now(), round_cost: Duration::ZERO }
    }

    fn begin_round(&mut self) {
        self.round_began = Instant::now();
        self.round_cost = Duration::ZERO;
    }

    fn due_at(&self) -> Instant {
        let interval = self.round_cost * self.cost_factor;
        self.round_began + interval.clamp(self.min_interval, Self::MAX_INTERVAL)
    }

    fn is_due(&self) -> bool {
        Instant::now() >= self.due_at()
    }
}

pub struct DirTree {
    plan: Arc<Plan>,
    /// If set, the tree enters no filesystem that can hang, and reports a [`RemoteSubtree`] instead.
    must_not_hang: bool,
    directories: Directories,
    queue: ReadQueue,
    /// The number of the scan that is under way, or else of the last one.
    scan_number: u64,
    /// A scan that was asked for and has not begun. It counts as one piece of work in the queue.
    next_scan: Option<Batch>,
    is_scanning: bool,
    /// A scan has ended since [`Self::take_scanned`] was last called.
    has_scanned: bool,
    scan_schedule: Schedule,
    poll_schedule: Schedule,
    /// The users who have more directories than the limit lets the tree follow. Each has the number
    /// of the last scan during which that was so.
    pub users_over_limit: BTreeMap<u32, u64>,
    /// `/etc/passwd` or the list of runtime directories has changed. The caller clears this.
    pub has_new_accounts: bool,
    /// The changes that the caller has yet to take, each with the user whom it concerns.
    changes: Vec<(u32, Change)>,
}

impl DirTree {
    /// Makes a tree that follows nothing until its first scan. `limit` is how many directories are
    /// watched for each user.
    pub fn new(plan: Arc<Plan>, limit: usize, inotify: InotifyQueue, must_not_hang: bool) -> Self {
        Self {
            plan,
            must_not_hang,
            directories: Directories::new(inotify, limit),
            queue: ReadQueue::default(),
            scan_number: 0,
            next_scan: None,
            is_scanning: false,
            has_scanned: false,
            scan_schedule: Schedule::new(Duration::from_secs(30), 2000),
            poll_schedule: Schedule::new(Duration::from_secs(1), 200),
            users_over_limit: BTreeMap::new(),
            has_new_accounts: false,
            changes: Vec::new(),
        }
    }

    /// Switches to a new plan, and forgets every directory and all queued work. Nothing is followed
    /// again until [`Self::scan`] or [`Self::add_subtree`] is called.
    pub fn replan(&mut self, plan: Arc<Plan>, limit: usize) {
        self.plan = plan;
        self.directories.limit = limit;
        self.next_scan = None;
        self.is_scanning = false;
        self.queue.clear();
        self.directories.forget_under(&Path::new("/").into(), &mut Vec::new());
    }

    /// Asks for a scan, which walks every glob from `/`. It begins once the current scan has ended.
    /// With `is_awaited`, [`Self::is_done_up_to`] waits for it.
    pub fn scan(&mut self, relist: Relist, is_awaited: bool) {
        let mut batch = self.queue.new_batch(Trigger::Scan, is_awaited, relist);
        // One scan serves all the requests that are made before it begins.
        if let Some(earlier) = self.next_scan.take() {
            self.queue.finish_work(earlier);
            batch.sequence = earlier.sequence.or(batch.sequence);
            batch.relist = earlier.relist.and(relist);
        }
        self.queue.add_work(batch);
        self.next_scan = Some(batch);
    }

    /// Whether it is time for a routine scan.
    pub fn is_due_a_scan(&self) -> bool {
        !self.is_scanning && self.next_scan.is_none() && self.scan_schedule.is_due()
    }

    /// Returns when the next routine scan is due, or the next poll if any directory is polled.
    pub fn next_routine_work(&self) -> Instant {
        let scan = self.scan_schedule.due_at();
        if self.directories.polled().next().is_some() {
            scan.min(self.poll_schedule.due_at())
        } else {
            scan
        }
    }

    /// If it is time, queues the directories whose changes inotify does not report.
    pub fn poll(&mut self) {
        if self.queue.unfinished(Trigger::Poll) > 0 || !self.poll_schedule.is_due() {
            return;
        }
        self.poll_schedule.begin_round();
        let batch = self.queue.new_batch(Trigger::Poll, false, Relist::None);
        for (path, directory) in self.directories.polled() {
            for &glob in &directory.globs {
                self.queue.push(ReadTask::new(path.clone(), glob, directory.uid, batch));
            }
        }
    }

    /// Starts to follow a directory that another tree has handed over.
    pub fn add_subtree(&mut self, subtree: RemoteSubtree) {
        // The index of its glob means nothing in another plan.
        if Arc::ptr_eq(&subtree.plan, &self.plan) {
            let batch = self.queue.new_batch(Trigger::Scan, true, subtree.relist);
            self.queue.push(ReadTask::new(subtree.path, subtree.glob, subtree.uid, batch));
        }
    }

    /// Stops following `path` and all that is below it, and tells each user who had something there.
    pub fn remove_subtree(&mut self, path: &Arc<Path>) {
        self.directories.forget_under(path, &mut self.changes);
    }

    /// Whether [`Self::step`] has anything to do.
    pub fn is_busy(&self) -> bool {
        !self.queue.is_empty() || self.is_scanning || self.next_scan.is_some()
    }

    /// Whether it follows no directory.
    pub fn is_empty(&self) -> bool {
        self.directories.is_empty()
    }

    /// Returns a number that stands for the work that is queued now, and all that follows from it.
    /// Polling and routine scans are left out. Pass the number to [`Self::is_done_up_to`].
    pub fn checkpoint(&mut self) -> u64 {
        self.queue.next_sequence()
    }

    /// Whether all the work that this checkpoint stands for is done.
    pub fn is_done_up_to(&self, checkpoint: u64) -> bool {
        self.queue.is_done_up_to(checkpoint)
    }

    /// Does a small part of the work that is queued.
    pub fn step(&mut self) {
        if let Some(task) = self.queue.pop() {
            let started = Instant::now();
            let batch = task.batch;
            self.run_task(task);
            self.queue.finish_work(batch);
            match batch.trigger {
                Trigger::Scan => self.scan_schedule.round_cost += started.elapsed(),
                Trigger::Poll => self.poll_schedule.round_cost += started.elapsed(),
                Trigger::Event => {}
            }
        }
        let scans_not_begun = usize::from(self.next_scan.is_some());
        let has_scan_tasks = self.queue.unfinished(Trigger::Scan) != scans_not_begun;
        if has_scan_tasks {
            return;
        }
        if self.is_scanning {
            self.end_scan();
        }
        if let Some(batch) = self.next_scan.take() {
            self.begin_scan(batch);
        }
    }

    fn begin_scan(&mut self, batch: Batch) {
        self.is_scanning = true;
        self.scan_number += 1;
        self.scan_schedule.begin_round();
        for glob in 0..self.plan.globs.len() {
            self.queue.push(ReadTask::new(Path::new("/").into(), glob, 0, batch));
        }
        // Its tasks now keep the batch unfinished, in place of the request.
        self.queue.finish_work(batch);
    }

    fn end_scan(&mut self) {
        self.is_scanning = false;
        self.has_scanned = true;
        self.directories.forget_missed_by(self.scan_number, &mut self.changes);
        self.users_over_limit.retain(|_, scan| *scan == self.scan_number);
        // Scans go on while the host is at rest, so this gives back what a busy time took.
        self.directories.shrink();
        self.queue.shrink();
    }

    /// Returns whether a scan has ended since this was last called.
    pub fn take_scanned(&mut self) -> bool {
        mem::take(&mut self.has_scanned)
    }

    pub fn take_changes(&mut self) -> Vec<(u32, Change)> {
        mem::take(&mut self.changes)
    }

    /// Returns the directories that could not be listed, or for which there was no watch left.
    pub fn obstacles(&self) -> impl Iterator<Item = Obstacle<'_>> {
        self.directories.polled().filter_map(|(path, directory)| {
            let error = match &directory.status {
                Status::Blocked(error) => *error,
                Status::Readable(readable) if readable.watch == Err(Errno::NOSPC) => Errno::NOSPC,
                Status::Readable(_) | Status::RemoteSubtree => return None,
            };
            Some(Obstacle { path, uid: directory.uid, error })
        })
    }

    /// Returns a number that grows whenever [`Self::obstacles`] may have changed.
    pub fn obstacles_version(&self) -> u64 {
        self.directories.polled_version
    }

    /// Returns the index of one of the registry's globs for each directory that exists and could
    /// hold that glob's files. An index can come more than once.
    pub fn globs_with_directory(&self) -> impl Iterator<Item = usize> {
        self.directories.readable().flat_map(|(path, directory)| {
            let globs = directory.globs.iter().map(|index| &self.plan.globs[*index]);
            globs
                .filter(|glob| glob.role().is_some() && glob.ends_at(depth_of(path)))
                .map(|glob| glob.pattern_index)
        })
    }

    /// Returns the path by which the socket globs know this file. A record may name the same file by
    /// another path, such as one through a symbolic link.
    pub fn socket_path(&self, path: &Path, entry: DirEntryId) -> Option<Arc<Path>> {
        let name = path.file_name()?;
        let mut paths = self.directories.paths_of(entry.dir()).map(|dir| dir.join(name));
        paths.find(|path| self.plan.role_of(path) == Some(Role::Socket)).map(Arc::from)
    }
}
