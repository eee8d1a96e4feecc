//! `trees.json` in the state directory, which has the trees as of the last update.
//!
//! The kernel forgets every fork when the monitor ends. With this file, the next run still knows the
//! processes that /proc no longer connects with their session. A thread of its own writes it, so a disk
//! that hangs only delays a listing. It is not synced, because no tree survives a reboot.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufWriter, ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use arcstr::ArcStr;
use parking_lot::{Condvar, Mutex};
use presenced_api::{Envelope, Event, Header, View, text::parse_own_json};
use presenced_core::{Generation, StoredForest};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{events::log::Log, evidence::HOST};

const FORMAT: u32 = 1;
/// How long a reply or an event waits for the disk. After that, it is sent anyway.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredTrees {
    pub forest: StoredForest,
    /// An ended session leaves the event store after ten minutes, and its orphans may run for longer.
    pub sessions: BTreeMap<Generation, View>,
    /// For each session whose `orphans` event was about to be logged, the `seq` that it would follow.
    pub reports: BTreeMap<Generation, u64>,
}

/// The stored pids, start times and generations have a meaning only where all of this is the same.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Heading {
    v: u32,
    boot_id: String,
    pid_namespace: u64,
    boottime_offset_ns: i64,
    log_id: Option<ArcStr>,
}

#[derive(Clone)]
pub struct TreeStore(Arc<Shared>);

struct Shared {
    path: Option<PathBuf>,
    heading: Heading,
    /// No other lock is taken while this one is held.
    latest: Mutex<Latest>,
    has_changed: Condvar,
    /// The version that was last written, or that failed to be.
    written: watch::Sender<u64>,
}

#[derive(Default)]
struct Latest {
    trees: Arc<StoredTrees>,
    version: u64,
}

impl TreeStore {
    pub fn new(state_dir: Option<&Path>, log_id: Option<ArcStr>) -> Self {
        let heading = Heading {
            v: FORMAT,
            boot_id: HOST.boot_id.clone(),
            pid_namespace: HOST.pid_namespace,
            boottime_offset_ns: HOST.boottime_offset_ns,
            log_id,
        };
        Self(Arc::new(Shared {
            path: state_dir.map(|dir| dir.join("trees.json")),
            heading,
            latest: Mutex::default(),
            has_changed: Condvar::new(),
            written: watch::Sender::new(0),
        }))
    }

    /// Returns what the last run has stored. This waits for the disk, so it is called only at start-up.
    pub fn load(&self) -> StoredTrees {
        let Some(path) = &self.0.path else { return StoredTrees::default() };
        read(path, &self.0.heading).unwrap_or_else(|error| {
            let copy = path.with_extension("damaged");
            match fs::rename(path, &copy) {
                Ok(()) => log::warn!("{error:#}; the file is moved to {}", copy.display()),
                Err(refusal) => log::warn!("{error:#}, and cannot be moved: {refusal}"),
            }
            StoredTrees::default()
        })
    }

    /// Starts the thread that writes. `stored` is what the file has now.
    pub fn start(&self, stored: &StoredTrees) -> io::Result<()> {
        let Some(path) = self.0.path.clone() else { return Ok(()) };
        self.0.latest.lock().trees = Arc::new(stored.clone());
        let shared = self.0.clone();
        std::thread::Builder::new().name("tree-writer".into()).spawn(move || shared.run(&path))?;
        Ok(())
    }

    /// Returns which of these reports are in the event log. A crash may have come between logging one and
    /// storing that here.
    pub fn logged_reports(&self, reports: &BTreeMap<Generation, u64>) -> Result<Vec<Generation>> {
        let mut logged = Vec::new();
        let dir = self.0.path.as_deref().and_then(Path::parent);
        let (Some(dir), Some(since)) = (dir, reports.values().min()) else { return Ok(logged) };
        for lines in Log::open(dir)?.history(*since) {
            for line in lines?.split_inclusive(|byte| *byte == b'\n') {
                if Header::parse(line).is_some_and(|header| header.r#type == "orphans")
                    && let Envelope { event: Event::Orphans { .. }, about, .. } =
                        Envelope::parse(line)?
                {
                    logged.extend(about.and_then(|about| about.generation));
                }
            }
        }
        Ok(logged)
    }

    pub fn save(&self, trees: StoredTrees) {
        let earlier = self.0.latest.lock().trees.clone();
        if *earlier != trees {
            let mut latest = self.0.latest.lock();
            *latest = Latest { trees: Arc::new(trees), version: latest.version + 1 };
            self.0.has_changed.notify_one();
        }
    }

    /// Returns once all that has been saved is written, or after a second.
    pub async fn written(&self) {
        let version = self.0.latest.lock().version;
        let mut written = self.0.written.subscribe();
        let _ = tokio::time::timeout(WRITE_TIMEOUT, written.wait_for(|it| *it >= version)).await;
    }
}

impl Shared {
    fn run(&self, path: &Path) {
        let mut has_failed = false;
        loop {
            let mut latest = self.latest.lock();
            while latest.version == *self.written.borrow() {
                self.has_changed.wait(&mut latest);
            }
            let trees = latest.trees.clone();
            let version = latest.version;
            drop(latest);
            let result = write(path, &self.heading, &trees);
            if let Err(error) = &result
                && !has_failed
            {
                log::error!(
                    "cannot write {}, so a restart would lose trees: {error}",
                    path.display()
                );
            }
            has_failed = result.is_err();
            self.written.send_replace(version);
        }
    }
}

/// The file has two lines of JSON: the heading, and the trees.
fn read(path: &Path, own: &Heading) -> Result<StoredTrees> {
    let text = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(StoredTrees::default()),
        text => text.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let damaged = || format!("{} is damaged", path.display());
    let mut lines = text.splitn(2, |byte| *byte == b'\n');
    let heading = parse_own_json(lines.next().unwrap_or_default()).with_context(damaged)?;
    ensure!(heading["v"] == FORMAT, "{} has another format version than {FORMAT}", path.display());
    if Heading::deserialize(heading).with_context(damaged)? != *own {
        // The file has no meaning any more. If it cannot be removed, the next write replaces it.
        let _ = fs::remove_file(path);
        return Ok(StoredTrees::default());
    }
    serde_json::from_slice(lines.next().unwrap_or_default()).with_context(damaged)
}

/// The file exists only while there are trees.
fn write(path: &Path, heading: &Heading, trees: &StoredTrees) -> io::Result<()> {
    if trees.sessions.is_empty() {
        return match fs::remove_file(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        };
    }
    let draft = path.with_extension("new");
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    let mut out = BufWriter::new(file);
    serde_json::to_writer(&mut out, heading)?;
    writeln!(out)?;
    serde_json::to_writer(&mut out, trees)?;
    writeln!(out)?;
    out.flush()?;
    fs::rename(draft, path)
}
