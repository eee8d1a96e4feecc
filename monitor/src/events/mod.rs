//! The event store. It numbers events, keeps the table of sessions in step with them, writes both
//! to the state directory, and passes the events on to subscribers.
//!
//! ```text
//! worker ──► LockedEventStore ──► Queue ──► Writer ──► sessions.jsonl, events.jsonl ──► Subscribers
//!            (memory only)                  (its own thread)
//! ```
//!
//! Workers and the API touch only memory, so a disk that hangs stops neither. The table is
//! therefore a little ahead of the disk. A caller that must not act on something that a crash could
//! take back waits with [`EventStore::when_written`] or [`EventStore::written`].
//!
//! | Thread | Job | Waits for the disk |
//! |---|---|---|
//! | `event-writer` | appends to the files, and makes again what was deleted | yes |
//! | `disk-job` | compacts and syncs. It exists only while it has a job | yes |
//! | `upkeep` | forgets ended sessions, and tells waiting callers that the disk hangs | no |
//!
//! # The order of the locks
//!
//! There are three locks, and no thread holds two of them at once.
//!
//! 1. [`EventStore::lock`] guards the numbering, the table, the metrics and the queue. Any thread
//!    may take it. It must be the last lock that a caller takes, and no callback of `when_written`
//!    runs under it.
//! 2. The lock in `Subscribers` guards what a new subscriber starts from. Workers never take it.
//! 3. The lock in `Reservation` is the only one that is held while waiting for the disk. Only
//!    `event-writer` and `disk-job` take it.
//!
//! `EventStore::writer` is in a mutex only so that `start` and `close` can take it out.

mod boots;
mod directory;
mod disk_job;
pub mod exit;
mod files;
#[cfg(test)]
mod fuzz;
mod last_holders;
mod locked;
pub mod log;
mod metrics;
mod queue;
mod reader;
mod reservation;
mod row;
mod session_file;
mod stored_row;
mod subscribers;
mod table;
#[cfg(test)]
mod tests;
mod upkeep;
mod words;
mod writer;

use std::{
    io,
    path::Path,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::Result;
use arcstr::ArcStr;
pub use boots::note_boot;
pub use locked::LockedEventStore;
use parking_lot::{Mutex, MutexGuard};
pub use reader::Reader;
pub use reservation::stored_log_id;
pub use row::{ClaimTerms, FailedProcess, KnownOwner, Memory, Row, UncommonFacts, WaiterRow};
use tokio::sync::watch;
pub use words::Reason;

use self::{
    directory::StateDirectory,
    queue::{Destination, Ticket},
    subscribers::Subscribers,
    table::Table,
    writer::Writer,
};
use crate::config::Limits;

/// How long an API reply waits for the disk. After that, it is sent anyway.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

pub struct EventStore {
    shared: Arc<Shared>,
    writer: Mutex<WriterHandle>,
    /// The last `seq` of the earlier runs.
    pub opened_after: u64,
    /// The id that tells this log from an earlier one with the same numbers. A store with no state
    /// directory has none.
    pub log_id: Option<ArcStr>,
}

/// What the store's callers share with its own threads.
struct Shared {
    memory: Mutex<LockedEventStore>,
    subscribers: Subscribers,
    /// The writer has dealt with everything in the queue up to this ticket.
    written: watch::Sender<Ticket>,
}

#[derive(Default)]
enum WriterHandle {
    /// The store is closed, or has no state directory.
    #[default]
    None,
    NotStarted(Box<Writer>),
    Running(JoinHandle<()>),
}

impl Shared {
    fn new(memory: LockedEventStore) -> Arc<Self> {
        Arc::new(Self {
            memory: Mutex::new(memory),
            subscribers: Subscribers::default(),
            written: watch::Sender::new(0),
        })
    }
}

impl EventStore {
    /// Reads the state directory. New events stay in the queue until [`Self::start`] is called.
    pub fn open(dir: &Path, limits: Limits) -> Result<Self> {
        // The path must stay valid whichever working directory a thread has.
        let dir = std::path::absolute(dir)?;
        let mut table = Table::default();
        let (directory, last_run) = StateDirectory::open(&dir, limits.log_bytes, &mut table)?;
        let memory = LockedEventStore::new(last_run.seq, table, limits, Destination::Disk);
        let shared = Shared::new(memory);
        let mut writer = Writer::new(shared.clone(), directory, last_run.has_gap);
        writer.catch_up(Instant::now());
        let writer = Mutex::new(WriterHandle::NotStarted(Box::new(writer)));
        let log_id = last_run.log_id.map(ArcStr::from);
        Ok(Self { shared, writer, opened_after: last_run.seq, log_id })
    }

    /// Makes a store with no state directory and no threads, for the commands that make one pass.
    pub fn in_memory(limits: Limits) -> Self {
        let memory = LockedEventStore::new(0, Table::default(), limits, Destination::Memory);
        Self {
            shared: Shared::new(memory),
            writer: Mutex::default(),
            opened_after: 0,
            log_id: None,
        }
    }

    /// Starts the store's threads. This is apart from `open` because a thread keeps the
    /// capabilities that it was started with, so the monitor drops its own first.
    pub fn start(&self) -> io::Result<()> {
        let WriterHandle::NotStarted(writer) = std::mem::take(&mut *self.writer.lock()) else {
            panic!("only a store that was just opened can be started");
        };
        let thread = thread::Builder::new().name("event-writer".into()).spawn(|| writer.run())?;
        *self.writer.lock() = WriterHandle::Running(thread);
        let shared = self.shared.clone();
        thread::Builder::new().name("upkeep".into()).spawn(move || upkeep::run(&shared))?;
        Ok(())
    }

    /// Nothing that is done under this lock waits for the disk.
    pub fn lock(&self) -> MutexGuard<'_, LockedEventStore> {
        self.shared.memory.lock()
    }

    /// Calls `done(true)` once all that was recorded before this call would survive a crash of the
    /// monitor: it is written, its `seq` is reserved, and the state directory is still in place.
    ///
    /// Calls `done(false)` if it could not be stored, or if the disk has not answered within two
    /// seconds. `done` runs at once or on one of the store's threads, so it must not block. The
    /// caller must not hold [`Self::lock`].
    pub fn when_written(&self, done: impl FnOnce(bool) + Send + 'static) {
        let mut memory = self.lock();
        let is_written = match memory.queue.destination() {
            Destination::Disk if !memory.queue.is_disk_hung() => {
                memory.queue.add_waiter(Box::new(done));
                memory.wake_upkeep.notify_one();
                return;
            }
            Destination::Disk | Destination::Closed => false,
            Destination::Memory => true,
        };
        drop(memory);
        done(is_written);
    }

    /// Returns once all that was recorded before this call is written or counted as lost. If the
    /// disk hangs, it returns after a second at most. The API calls this before each reply.
    pub async fn written(&self) {
        let ticket = self.lock().queue.hurry();
        self.wait_for_writer(ticket).await;
    }

    /// Like [`Self::written`], but also has the writer check that no other program has cut the log.
    pub async fn log_checked(&self) {
        let ticket = self.lock().queue.request_log_check();
        self.wait_for_writer(ticket).await;
    }

    async fn wait_for_writer(&self, ticket: Ticket) {
        if *self.shared.written.borrow() >= ticket {
            return;
        }
        // Once the writer has been stuck for the whole timeout, no reply waits for it any more.
        let timeout = REPLY_TIMEOUT.saturating_sub(self.lock().queue.writer_busy_for());
        let mut written = self.shared.written.subscribe();
        let _ = tokio::time::timeout(timeout, written.wait_for(|done| *done >= ticket)).await;
    }

    /// Logs `stopped`, syncs the files and ends every stream. This does wait for the disk.
    pub fn close(&self) {
        let writer = std::mem::take(&mut *self.writer.lock());
        match writer {
            WriterHandle::None => {}
            WriterHandle::NotStarted(writer) => writer.close(),
            WriterHandle::Running(thread) => {
                self.lock().queue.request_close();
                thread.join().expect("the event writer has panicked");
            }
        }
        self.lock().end_all_waits();
    }
}
