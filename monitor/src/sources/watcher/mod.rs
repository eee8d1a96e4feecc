//! A worker's one way to use the sources. The worker says which process and which socket matter to
//! each session, and the [`Watcher`] picks the best source that is active: an eBPF probe if it can, and
//! otherwise a pidfd for the process and inotify for the socket. The worker also sleeps here, in
//! [`Watcher::poll`], until there are reports in its mailbox.

#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use presenced_core::{Holder, Process};
use presenced_ebpf::HeldSocket;
use rustix::{
    event::{
        PollFd, PollFlags,
        epoll::{self, EventData, EventFlags},
        poll,
    },
    io::{Errno, Result},
    time::ClockId,
};

use super::{
    Key, News, Report, Source, Sources,
    ebpf::WatchId,
    inotify_closes::InotifyCloses,
    mailbox::Mailbox,
    pidfds::Pidfds,
    relay::{self, DirectReader},
};
use crate::sys::clock;

// These are the epoll tokens of the fixed descriptors. Any other token is a pidfd's.
const WAKER: u64 = 0;
const REPORT_RING: u64 = 1;
const LOG_RING: u64 = 2;
const CLOSE_INOTIFY: u64 = 3;

/// The watches that one key has. The worker keeps this, and hands it back to change or remove them.
#[derive(Default)]
pub struct Watches {
    exit: Option<ExitWatch>,
    close: Option<CloseWatch>,
}

#[derive(Clone, Copy, PartialEq)]
enum ExitWatch {
    Ebpf(Process),
    Pidfd(Process),
}

#[derive(Clone, Copy)]
enum CloseWatch {
    Ebpf { socket: u32 },
    Inotify { socket: u32, watch: i32 },
}

impl Watches {
    /// Whether a source will report the owner's exit. If none will, the worker has to poll.
    pub fn sees_exit(&self) -> bool {
        self.exit.is_some()
    }

    /// Whether a source will report the socket's last close.
    pub fn sees_close(&self) -> bool {
        self.close.is_some()
    }

    /// Whether the socket was also found open after its watch was set, so that no close came before that.
    pub fn cannot_miss_close(&self) -> bool {
        matches!(self.close, Some(CloseWatch::Inotify { .. }))
    }

    /// Returns the sources that watch the owner and the socket.
    pub fn sources(&self) -> Vec<Source> {
        let mut sources = Vec::new();
        match self.exit {
            Some(ExitWatch::Ebpf(_)) => sources.push(Source::EbpfExit),
            Some(ExitWatch::Pidfd(_)) => sources.push(Source::Pidfd),
            None => {}
        }
        match self.close {
            Some(CloseWatch::Ebpf { .. }) => sources.push(Source::EbpfClose),
            Some(CloseWatch::Inotify { .. }) => sources.push(Source::Inotify),
            None => {}
        }
        sources
    }

    fn process(&self) -> Option<Process> {
        let (ExitWatch::Ebpf(process) | ExitWatch::Pidfd(process)) = self.exit?;
        Some(process)
    }

    fn socket(&self) -> Option<u32> {
        let (CloseWatch::Ebpf { socket } | CloseWatch::Inotify { socket, .. }) = self.close?;
        Some(socket)
    }
}

/// Dropping a watcher removes all of its watches.
pub struct Watcher {
    sources: Arc<Sources>,
    mailbox: Arc<Mailbox>,
    /// The eBPF probes know this watcher by this number.
    number: u32,
    epoll: OwnedFd,
    pidfds: Pidfds,
    /// The process for which each key has called [`Self::watch_exit_completion`].
    completions: BTreeMap<Key, Process>,
    inotify_closes: Option<InotifyCloses>,
    _direct_reader: Option<DirectReader>,
}

impl Watcher {
    pub fn new(sources: Arc<Sources>, mailbox: Arc<Mailbox>) -> std::io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let add = |fd: &dyn AsFd, token| {
            epoll::add(&epoll, fd, EventData::new_u64(token), EventFlags::IN)
        };
        add(&mailbox.waker, WAKER)?;
        let direct_reader = relay::register_reader(&sources)?;
        if direct_reader.is_some() {
            if let Some(probes) = &sources.probes {
                add(&probes.report_ring, REPORT_RING)?;
                add(&probes.log_ring, LOG_RING)?;
            }
            if let Some(inotify) = &sources.close_inotify {
                add(inotify, CLOSE_INOTIFY)?;
            }
        }
        let inotify_queue =
            sources.close_inotify.as_ref().map(|shared| shared.new_queue(&mailbox.waker));
        let number = match &sources.probes {
            Some(probes) => probes.subscribe(mailbox.clone()),
            None => 0,
        };
        Ok(Self {
            sources,
            mailbox,
            number,
            epoll,
            pidfds: Pidfds::default(),
            completions: BTreeMap::new(),
            inotify_closes: inotify_queue.map(InotifyCloses::new),
            _direct_reader: direct_reader,
        })
    }

    /// Watches for the exit of `owner`, and for the last close of the socket that `holder` has.
    ///
    /// The caller must check the session afterwards, because a death just before the watch may bring
    /// no report.
    pub fn watch(&mut self, key: Key, owner: Option<Process>, holder: Option<Holder>) -> Watches {
        let mut watches = Watches::default();
        self.replace(key, &mut watches, owner, holder);
        watches
    }

    /// Changes `watches` to watch this owner and this holder's socket, and undoes any
    /// [`Self::watch_exit_completion`].
    ///
    /// A watch on the same process or the same socket is kept as it is. Making it anew would lose an
    /// exit in between, and with it the exit status and the sender of the signal.
    pub fn replace(
        &mut self,
        key: Key,
        watches: &mut Watches,
        owner: Option<Process>,
        holder: Option<Holder>,
    ) {
        self.unwatch_exit_completion(key, watches);
        if watches.process() != owner {
            self.unwatch_exit(key, watches);
        }
        if let Some(owner) = owner {
            watches.exit = self.watch_exit(key, watches.exit, owner, holder);
        }
        if watches.socket() != holder.map(|holder| holder.socket) {
            self.unwatch_close(key, watches);
            if let Some(holder) = holder {
                watches.close = self.watch_close(key, holder);
            }
        }
    }

    pub fn unwatch(&mut self, key: Key, mut watches: Watches) {
        self.replace(key, &mut watches, None, None);
    }

    /// Asks for a [`News::PidfdReadable`] once `owner` has finished exiting, when all its descriptors
    /// are closed. The eBPF exit probe reports before that. If the exit is complete already, the report
    /// is posted at once, and each further call posts it again.
    ///
    /// This needs the `pidfd` source and a free descriptor, and a pidfd is opened by a pid that may
    /// have been reused. So the caller must also poll `owner`.
    pub fn watch_exit_completion(&mut self, key: Key, watches: &Watches, owner: Process) {
        if !self.sources.is_active(Source::Pidfd) {
            return;
        }
        if self.completions.get(&key) != Some(&owner) {
            self.unwatch_exit_completion(key, watches);
        }
        let is_complete = match self.pidfds.add(key, owner, &self.epoll) {
            // If the pidfd was open before, epoll may have reported it already, and will not again.
            Ok(()) => self.pidfds.is_readable(owner),
            Err(Errno::SRCH) => true,
            Err(_) => return,
        };
        self.completions.insert(key, owner);
        if is_complete {
            self.post_pidfd_report(key);
        }
    }

    /// Returns the wait status of an owner that has been reaped, if it is watched through a pidfd and
    /// the kernel keeps the status there.
    pub fn exit_status(&self, owner: Process) -> Option<u32> {
        self.pidfds.exit_status(owner)
    }

    /// Sleeps until a source has news, the mailbox's waker is woken, or `timeout` has passed. The news
    /// is left in the mailbox. The eBPF probes' reports come first there, because they say the most.
    pub fn poll(&mut self, mut timeout: Duration) -> Result<()> {
        // epoll rounds up to milliseconds, so a short wait is made with poll(2), which is exact.
        if !timeout.is_zero() && timeout < Duration::from_millis(4) {
            let exact_timeout = timeout.try_into().ok();
            let _ = poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], exact_timeout.as_ref());
            timeout = Duration::ZERO;
        }
        let mut buffer = [MaybeUninit::uninit(); 64];
        let events = match epoll::wait(&self.epoll, &mut buffer, timeout.try_into().ok().as_ref()) {
            Ok((events, _unused)) => events,
            Err(Errno::INTR) => return Ok(()),
            Err(error) => return Err(error),
        };
        if !events.is_empty() {
            self.drain_probes();
        }
        for event in events {
            self.handle_ready(event.data.u64());
        }
        if let Some(closes) = &self.inotify_closes {
            closes.post_reports(&self.mailbox);
        }
        Ok(())
    }

    /// Moves whatever the eBPF probes have reported into the mailboxes, without waiting.
    pub fn drain_probes(&self) {
        if let Some(probes) = &self.sources.probes {
            probes.drain(&self.mailbox.waker);
        }
    }

    /// Reads the descriptor for which epoll has returned this token.
    fn handle_ready(&self, token: u64) {
        match token {
            WAKER => self.mailbox.waker.reset(),
            // `poll` has drained this one already.
            REPORT_RING => {}
            LOG_RING => {
                if let Some(probes) = &self.sources.probes {
                    probes.flush_log();
                }
            }
            CLOSE_INOTIFY => {
                if let Some(inotify) = &self.sources.close_inotify {
                    inotify.pump(1, &self.mailbox.waker);
                }
            }
            pidfd_token => {
                for key in self.pidfds.keys_for_token(pidfd_token) {
                    self.post_pidfd_report(key);
                }
            }
        }
    }

    fn post_pidfd_report(&self, key: Key) {
        let at = clock(ClockId::Monotonic);
        let report = Report { key, source: Source::Pidfd, at, news: News::PidfdReadable };
        self.mailbox.post(report, &self.mailbox.waker);
    }

    /// Returns the watch that `key` has on `owner` from now on. `current` is the one that it had.
    fn watch_exit(
        &mut self,
        key: Key,
        current: Option<ExitWatch>,
        owner: Process,
        holder: Option<Holder>,
    ) -> Option<ExitWatch> {
        if current == Some(ExitWatch::Pidfd(owner)) {
            return current;
        }
        if let Some(probes) = self.sources.probes_for(Source::EbpfExit) {
            let socket = socket_held_by(owner, holder).unwrap_or_default();
            if probes.watch_exit(self.id(key), owner, socket, &self.mailbox.waker) {
                return Some(ExitWatch::Ebpf(owner));
            }
        }
        if self.sources.is_active(Source::Pidfd) && self.pidfds.add(key, owner, &self.epoll).is_ok()
        {
            return Some(ExitWatch::Pidfd(owner));
        }
        None
    }

    fn unwatch_exit(&mut self, key: Key, watches: &mut Watches) {
        match watches.exit.take() {
            Some(ExitWatch::Ebpf(process)) => {
                if let Some(probes) = &self.sources.probes {
                    probes.unwatch_exit(self.id(key), process);
                }
            }
            Some(ExitWatch::Pidfd(process)) => self.pidfds.remove(key, process),
            None => {}
        }
    }

    fn unwatch_exit_completion(&mut self, key: Key, watches: &Watches) {
        let Some(process) = self.completions.remove(&key) else { return };
        // The key's ordinary watch may use the same pidfd, and still needs it then.
        if watches.exit != Some(ExitWatch::Pidfd(process)) {
            self.pidfds.remove(key, process);
        }
    }

    fn watch_close(&mut self, key: Key, holder: Holder) -> Option<CloseWatch> {
        let socket = holder.socket;
        if let Some(probes) = self.sources.probes_for(Source::EbpfClose)
            && probes.watch_close(self.id(key), socket)
        {
            return Some(CloseWatch::Ebpf { socket });
        }
        let watch = self.inotify_closes.as_mut()?.add(key, holder)?;
        Some(CloseWatch::Inotify { socket, watch })
    }

    fn unwatch_close(&mut self, key: Key, watches: &mut Watches) {
        match watches.close.take() {
            Some(CloseWatch::Ebpf { socket }) => {
                if let Some(probes) = &self.sources.probes {
                    probes.unwatch_close(self.id(key), socket);
                }
            }
            Some(CloseWatch::Inotify { watch, .. }) => {
                if let Some(closes) = &mut self.inotify_closes {
                    closes.remove(key, watch);
                }
            }
            None => {}
        }
    }

    fn id(&self, key: Key) -> WatchId {
        WatchId { watcher: self.number, key }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some(probes) = &self.sources.probes {
            probes.unsubscribe(self.number);
        }
    }
}

/// Returns the socket for the exit probe to examine. There is one only if the owner itself holds it,
/// and it is known for certain to be the socket that is bound to the session's file.
fn socket_held_by(owner: Process, holder: Option<Holder>) -> Option<HeldSocket> {
    let holder = holder?;
    let descriptor = holder.descriptor?;
    if holder.exact && descriptor.process == owner {
        Some(HeldSocket { fd: descriptor.fd, inode: holder.socket })
    } else {
        None
    }
}
