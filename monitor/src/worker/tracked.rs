//! A session's machine, with what the worker keeps beside it in order to observe and to report.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::{Arc, LazyLock},
    time::Duration,
};

use presenced_core::{Process, Session};
use presenced_ebpf::Exited;
use rustix::time::ClockId;

use super::places::{Places, Tether};
use crate::{
    events::{KnownOwner, Meta, Row, exit},
    evidence::{HOST, process},
    registry::record::FileId,
    sources::{Key, News, Report, Source, ebpf, watcher::Watches},
    sys::{clock, dir::Place},
    text::digest,
};

pub static BOOT: LazyLock<u64> = LazyLock::new(|| digest(&[HOST.boot_id.as_bytes()]));

pub struct Tracked {
    pub session: Session,
    pub key: Key,
    pub uid: u32,
    /// Its record, or its socket if it has no record.
    pub path: Arc<Path>,
    /// The record's, as last seen.
    pub file: Option<FileId>,
    pub tenancy: Option<Tenancy>,
    /// No listing has shown its file since it was restored, or since the plan changed.
    pub is_unlisted: bool,
    pub watches: Watches,

    pub owner: Option<KnownOwner>,
    pub comm: Option<Arc<str>>,
    pub meta: Option<Meta>,
    /// Since boot.
    pub began: Duration,
    /// As last told to the journal.
    pub row: Option<Arc<Row>>,
    pub dying: Option<Box<Dying>>,
}

/// Where its endpoint is.
pub struct Tenancy {
    pub place: Place,
    pub tether: Arc<Tether>,
    /// As the registry's `Places` has it.
    pub guards: bool,
}

/// What only a session in mid-death has.
#[derive(Default)]
pub struct Dying {
    /// The first source to report since the last announcement, and when.
    pub woken: Option<(Source, Duration)>,
    pub exit: Option<Arc<Exited>>,
    pub wait_status: Option<u32>,
    /// From that report to the retraction.
    pub delay: Option<Duration>,
    /// Its record's hidden path.
    pub hold: Option<Arc<Path>>,
}

impl Tracked {
    pub fn new(session: Session, uid: u32, path: Arc<Path>) -> Self {
        Self {
            session,
            key: 0,
            uid,
            path,
            file: None,
            tenancy: None,
            is_unlisted: false,
            watches: Watches::default(),
            owner: None,
            comm: None,
            meta: None,
            began: clock(ClockId::Boottime),
            row: None,
            dying: None,
        }
    }

    pub fn id(&self) -> &Arc<str> {
        &self.session.statement().id
    }

    pub fn endpoint(&self) -> Option<&Path> {
        self.session.statement().endpoint.as_deref().map(as_path)
    }

    /// Its owner's, or until one is found, the record's.
    pub fn pid(&self) -> Option<u32> {
        self.owner.as_ref().map(|owner| owner.process.pid).or(self.session.statement().pid)
    }

    pub fn publish_guard(&mut self, places: &Places) {
        let guards = self.session.guards_endpoint();
        if let Some(tenancy) = self.tenancy.as_mut().filter(|tenancy| tenancy.guards != guards) {
            tenancy.guards = guards;
            places.enter(tenancy.place, (self.uid, self.key), guards);
        }
    }

    pub fn move_out(&mut self, places: &Places) {
        if let Some(tenancy) = self.tenancy.take() {
            places.leave(tenancy.place, (self.uid, self.key));
        }
    }

    pub fn dying(&mut self) -> &mut Dying {
        self.dying.get_or_insert_default()
    }

    pub fn woken_by(&self) -> Option<(Source, Duration)> {
        self.dying.as_ref()?.woken
    }

    /// Keeps what the `dead` event will want of a source's report.
    pub fn note(&mut self, report: &Report) {
        self.dying().woken.get_or_insert((report.source, report.at));
        if let News::Exit(exit) = &report.news
            && self.session.owner() == Some(ebpf::process_of(exit))
        {
            self.see_comm(&exit::comm(&exit.comm));
            self.dying().exit = Some(exit.clone());
        }
    }

    pub fn set_owner(&mut self, owner: Option<Process>) {
        self.owner = owner.map(|process| {
            let foreign = !process::is_visible_to(process.pid, self.uid);
            let cgroup = if foreign { None } else { process::cgroup(process.pid) };
            KnownOwner { process, boot: *BOOT, pid_namespace: HOST.pid_namespace, foreign, cgroup }
        });
        self.comm = None;
        if let Some(dying) = &mut self.dying {
            (dying.exit, dying.wait_status) = (None, None);
        }
    }

    pub fn see_comm(&mut self, comm: &str) {
        if self.owner.as_ref().is_some_and(|owner| !owner.foreign)
            && self.comm.as_deref() != Some(comm)
        {
            self.comm = Some(comm.into());
        }
    }
}

pub fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
