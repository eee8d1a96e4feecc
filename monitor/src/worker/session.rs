//! What a worker knows of one session.

use std::{
    path::Path,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use presenced_ebpf::Exited;
use rustix::time::ClockId;

use crate::{
    events::{About, Kind, KnownOwner, Memory, Meta, Row, Time, View},
    evidence::{
        HOST,
        holder::Holder,
        process::{self, Process},
        socket::SocketId,
    },
    reaper::Keep,
    registry::{
        record::{Claim, Stamp},
        tree::Lease,
    },
    sources::{Hint, Key, Source, watcher::Watches},
    sys::{clock, dir::Place},
    text::{ShownPath, StoredPath, digest},
    verdict::{Evidence, Life, Reason, State},
};

static BOOT: LazyLock<u64> = LazyLock::new(|| digest(&[HOST.boot_id.as_bytes()]));

pub struct Session {
    pub key: Key,
    pub kind: Kind,
    pub uid: u32,
    /// Its record, or its socket if it has no record.
    pub path: Arc<Path>,
    /// False once that file is removed or is another session's.
    pub holds_path: bool,
    pub claim: Claim,
    pub meta: Option<Meta>,
    /// The version of the record that `claim` was read from.
    pub parsed: Option<Stamp>,
    /// The version that `owner` and `life.seen_bound` hold for.
    pub vouched: Stamp,

    pub owner: Option<KnownOwner>,
    pub comm: Option<Arc<str>>,
    pub socket: Option<SocketId>,
    pub holder: Option<Holder>,
    pub place: Option<(Place, Lease)>,
    pub findings: Findings,
    pub watches: Watches,

    pub life: Life,
    pub evidence: Option<Evidence>,
    /// As last told to the journal.
    pub row: Option<Arc<Row>>,
    pub began: Duration,
    pub stuck: bool,

    pub queued: bool,
    pub inquiring: bool,
    /// Only a session that is dying or in doubt has one.
    pub trouble: Option<Box<Trouble>>,
}

/// The answers of surveys, which hold for one version of the record and one socket file.
#[derive(Default)]
pub struct Findings {
    /// Set when no owner was found: `Ok` is proof that there is none.
    pub ownerless: Option<Result<(), Reason>>,
    /// How often the socket's holder was looked for in vain.
    pub searches: u8,
    /// The socket's holder is neither the owner that the record names nor a descendant of it.
    pub held_by_stranger: bool,
    pub shadowed: Option<Result<bool, Reason>>,
    pub abandoned: Option<Result<bool, Reason>>,
}

#[derive(Default)]
pub struct Trouble {
    /// The first source to wake us since the last settled verdict, and when.
    pub wake: Option<(Source, Duration)>,
    pub exit: Option<Arc<Exited>>,
    pub wait_status: Option<u32>,
    /// A source reported the socket's last close.
    pub closed: bool,
    /// The socket file was replaced while the owner ran.
    pub rebound: bool,
    /// A survey found that the files are now another process's.
    pub superseded: bool,
    /// An earlier run of the monitor retracted the record.
    pub retracted: bool,
    /// A stray has waited for the records that were written before it died.
    pub settled: bool,

    pub waiting_since: Option<Instant>,
    pub next_look: Option<Instant>,
    pub indeterminate_since: Option<Instant>,
    pub dead_since: Option<Instant>,

    /// The record under its hidden name, until its companions have followed it.
    pub hold: Option<Arc<Path>>,
    pub socket_done: bool,
    pub kept_record: Option<Keep>,
    pub kept_socket: Option<Keep>,
}

impl Session {
    pub fn new(key: Key, kind: Kind, uid: u32, path: Arc<Path>, claim: Claim) -> Self {
        Self {
            key,
            kind,
            uid,
            path,
            holds_path: kind != Kind::Claim,
            claim,
            meta: None,
            parsed: None,
            vouched: 0,
            owner: None,
            comm: None,
            socket: None,
            holder: None,
            place: None,
            findings: Findings::default(),
            watches: Watches::default(),
            life: Life::default(),
            evidence: None,
            row: None,
            began: clock(ClockId::Boottime),
            stuck: false,
            queued: false,
            inquiring: false,
            trouble: None,
        }
    }

    pub fn restored(key: Key, row: Arc<Row>) -> Self {
        let Row { session: view, memory } = &*row;
        let claim = Claim {
            id: view.id.clone(),
            pid: memory.named_pid,
            start_time: memory.named_start,
            endpoint: memory.endpoint.clone().map(|path| path.0),
            starting: false,
        };
        // From another pid namespace, the owner may still run under a number that we must find anew.
        let lost_track =
            |o: &KnownOwner| o.boot == *BOOT && !o.is_in_sight() && memory.kind != Kind::Claim;
        Self {
            meta: view.meta.clone(),
            vouched: memory.stamp,
            owner: memory.owner.clone().filter(|owner| !lost_track(owner)),
            comm: view.comm.clone(),
            socket: memory.socket,
            life: Life::restored(memory.seen_bound, view.state == State::Dead),
            began: Duration::from_millis(memory.began),
            stuck: memory.stuck,
            row: Some(row.clone()),
            ..Self::new(key, memory.kind, view.uid, memory.path.0.clone(), claim)
        }
    }

    /// A stray or a detached record is reclaimed without ever being a session in the log.
    pub fn is_quiet(&self) -> bool {
        matches!(self.kind, Kind::Stray | Kind::Detached)
    }

    pub fn has_record(&self) -> bool {
        self.holds_path && matches!(self.kind, Kind::Record | Kind::Detached)
    }

    pub fn is_its_socket(&self) -> bool {
        self.holds_path && matches!(self.kind, Kind::Socket | Kind::Stray)
    }

    /// Whether it stands between its endpoint and anyone else's removal of it.
    pub fn names_endpoint(&self) -> bool {
        match self.kind {
            Kind::Record => self.holds_path,
            Kind::Claim => !self.life.has_ended(),
            _ => false,
        }
    }

    pub fn state(&self) -> Option<State> {
        self.row.as_ref().map(|row| row.session.state)
    }

    /// The owner, if its pid still means anything.
    pub fn process(&self) -> Option<Process> {
        self.owner.as_ref().filter(|owner| owner.is_in_sight()).map(|owner| owner.process)
    }

    pub fn trouble(&mut self) -> &mut Trouble {
        self.trouble.get_or_insert_default()
    }

    pub fn has(&self, flag: impl FnOnce(&Trouble) -> bool) -> bool {
        self.trouble.as_deref().is_some_and(flag)
    }

    pub fn take_hint(&mut self, hint: Hint) {
        let is_owners =
            |exit: &Arc<Exited>| self.process().is_some_and(|owner| owner.pid == exit.pid);
        let exit = hint.exit.filter(is_owners);
        let closed = matches!(hint.source, Source::EbpfClose | Source::Inotify);
        if closed {
            self.findings.abandoned = None;
        }
        let trouble = self.trouble();
        trouble.wake.get_or_insert((hint.source, hint.at));
        trouble.exit = exit.or(trouble.exit.take());
        trouble.closed |= closed;
        trouble.waiting_since = None;
    }

    pub fn set_owner(&mut self, process: Option<Process>) {
        if process == self.process() && self.owner.is_some() == process.is_some() {
            return;
        }
        self.owner = process.map(|process| {
            let foreign = !process::is_visible_to(process.pid, self.uid);
            let cgroup = if foreign { None } else { process.cgroup() };
            KnownOwner { process, boot: *BOOT, pid_namespace: HOST.pid_namespace, foreign, cgroup }
        });
        self.comm = None;
        if let Some(trouble) = &mut self.trouble {
            (trouble.exit, trouble.wait_status) = (None, None);
        }
    }

    pub fn see_comm(&mut self, comm: &str) {
        if self.owner.as_ref().is_some_and(|owner| !owner.foreign)
            && self.comm.as_deref() != Some(comm)
        {
            self.comm = Some(comm.into());
        }
    }

    pub fn about(&self, registry: &Arc<str>) -> About {
        match &self.row {
            Some(row) => row.session.about(),
            None => About { registry: registry.clone(), uid: self.uid, ..About::default() },
        }
    }

    pub fn to_row(&self, registry: &Arc<str>, state: State, reason: Option<&'static str>) -> Row {
        let earlier = self.row.as_ref().map(|row| &row.session);
        let session = View {
            registry: registry.clone(),
            id: self.claim.id.clone(),
            generation: earlier.map_or(0, |view| view.generation),
            predecessor: earlier.and_then(|view| view.predecessor),
            state,
            reason: reason.map(Into::into),
            uid: self.uid,
            pid: self.owner.as_ref().map(|owner| owner.process.pid).or(self.claim.pid),
            comm: self.comm.clone(),
            endpoint: self.claim.endpoint.clone().map(ShownPath),
            record: (self.kind == Kind::Record).then(|| ShownPath(self.path.clone())),
            since: earlier
                .filter(|view| view.state == state)
                .map_or_else(Time::now, |view| view.since),
            meta: self.meta.clone(),
        };
        let memory = Memory {
            kind: self.kind,
            path: StoredPath(self.path.clone()),
            endpoint: self.claim.endpoint.clone().map(StoredPath),
            named_pid: self.claim.pid,
            named_start: self.claim.start_time,
            owner: self.owner.clone(),
            socket: self.socket,
            seen_bound: self.life.seen_bound,
            stamp: self.vouched,
            began: self.began.as_millis() as u64,
            stuck: self.stuck,
            finished: None,
        };
        Row { session, memory }
    }
}

impl KnownOwner {
    fn is_in_sight(&self) -> bool {
        (self.boot, self.pid_namespace) == (*BOOT, HOST.pid_namespace)
    }
}
