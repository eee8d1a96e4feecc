//! The sources are the ways in which the kernel tells the monitor that a process has exited or that a
//! socket has closed: eBPF probes, pidfds and inotify.
//!
//! This file starts them, once for the whole monitor. Each worker then uses them through a
//! [`watcher::Watcher`] of its own, and finds their [`Report`]s in its [`mailbox::Mailbox`]. If a report
//! is lost, the periodic check still finds the death, but later and with less known of its cause.

pub mod ebpf;
mod inotify_closes;
pub mod mailbox;
mod pidfds;
mod relay;
mod report;
#[cfg(test)]
pub mod testing;
pub mod watcher;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
pub use report::{Key, News, Report};
use serde::Serialize;
use strum::IntoEnumIterator;

use self::{
    ebpf::{Loader, Probes},
    relay::QueueReaders,
};
use crate::{evidence::process, sys::notify::SharedInotify};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    clap::ValueEnum,
    strum::EnumIter,
    strum::IntoStaticStr,
    strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Source {
    EbpfExit,
    EbpfClose,
    Pidfd,
    Inotify,
    // This is the periodic check with the connect probe. It needs nothing, so it is always active.
    // (A doc comment here would show in `--help`.)
    Probe,
}

/// What `presenced status` shows of one source.
#[derive(Clone, Serialize)]
pub struct Availability {
    pub active: bool,
    /// This says why the source is not active, or what an active one cannot do on this kernel.
    pub detail: String,
}

/// The sources that run in this monitor. The default has none.
#[derive(Default)]
pub struct Sources {
    /// This is present if `ebpf-exit` or `ebpf-close` is active.
    pub probes: Option<Probes>,
    /// This is present if `inotify` is active.
    close_inotify: Option<Arc<SharedInotify>>,
    /// This lock guards the choice of the threads that read the kernel's queues. No other lock is
    /// taken while it is held.
    queue_readers: Mutex<QueueReaders>,
    pub status: BTreeMap<Source, Availability>,
}

impl Sources {
    /// With `None`, starts every source that works on this host. With a list, starts exactly those
    /// and `probe`, and fails if one of them does not work.
    pub fn start(chosen: Option<&[Source]>, ring_bytes: u32) -> Result<Self> {
        let mut sources = Self::default();
        // The two eBPF sources share a loader, which is made when the first of them needs it.
        let mut loader = None;
        for source in Source::iter() {
            let is_wanted =
                source == Source::Probe || chosen.is_none_or(|list| list.contains(&source));
            let started = if is_wanted {
                sources.start_one(source, &mut loader, ring_bytes)
            } else {
                Err(anyhow!("not in --sources"))
            };
            let availability = match started {
                Ok(detail) => Availability { active: true, detail },
                Err(error) => Availability { active: false, detail: format!("{error:#}") },
            };
            if !availability.active && is_wanted && chosen.is_some() {
                bail!("cannot start {source}: {}", availability.detail);
            }
            sources.status.insert(source, availability);
        }
        let uses_ebpf = sources.is_active(Source::EbpfExit) || sources.is_active(Source::EbpfClose);
        match loader {
            Some(Ok(loader)) if uses_ebpf => sources.probes = Some(loader.finish()?),
            unused => drop(unused),
        }
        // The loader has just freed the megabytes in which it parsed the kernel's types.
        crate::sys::raw::release_memory();
        Ok(sources)
    }

    /// Returns the source's [`Availability::detail`].
    fn start_one(
        &mut self,
        source: Source,
        loader: &mut Option<Result<Loader>>,
        ring_bytes: u32,
    ) -> Result<String> {
        match source {
            Source::EbpfExit => return shared_loader(loader, ring_bytes)?.attach_exit(),
            Source::EbpfClose => shared_loader(loader, ring_bytes)?.attach_close()?,
            Source::Pidfd => {
                process::open_pidfd(std::process::id()).context("pidfd_open")?;
            }
            Source::Inotify => {
                self.close_inotify = Some(SharedInotify::new().context("inotify_init")?);
            }
            Source::Probe => {}
        }
        Ok(String::new())
    }

    pub fn is_active(&self, source: Source) -> bool {
        self.status.get(&source).is_some_and(|availability| availability.active)
    }

    pub fn active(&self) -> Vec<Source> {
        Source::iter().filter(|source| self.is_active(*source)).collect()
    }

    /// Returns the eBPF probes, if `source` is among those that were attached.
    pub fn probes_for(&self, source: Source) -> Option<&Probes> {
        if self.is_active(source) { self.probes.as_ref() } else { None }
    }
}

/// Makes the loader on the first call. If that failed, every call returns the same error.
fn shared_loader(loader: &mut Option<Result<Loader>>, ring_bytes: u32) -> Result<&mut Loader> {
    match loader.get_or_insert_with(|| Loader::new(ring_bytes)) {
        Ok(loader) => Ok(loader),
        Err(error) => Err(anyhow!("{error:#}")),
    }
}
