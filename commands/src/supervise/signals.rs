//! How a supervisor receives signals, sends them to its child, and dies of one.

use std::{
    fs::File,
    io::{self, Read},
    mem::{MaybeUninit, offset_of},
    os::{
        fd::{AsRawFd, FromRawFd, RawFd},
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Command, ExitStatus},
    ptr,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{
        DumpableBehavior, Pid, Signal, getpgid, getpid, set_dumpable_behavior,
        set_parent_process_death_signal,
    },
};
use tokio::io::{Interest, unix::AsyncFd};

/// The terminal sends these to the whole process group that is in the foreground.
const FROM_THE_TERMINAL: [i32; 6] =
    [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGWINCH];

/// Every signal that is sent to this process, read from a signalfd. After a fork, each process reads
/// its own signals from it.
pub struct Signals {
    file: File,
    /// The signal mask from before, which the command gets.
    original_mask: libc::sigset_t,
}

pub struct Received {
    pub number: i32,
    /// The process that sent it, if one did.
    pub sender: Option<Pid>,
    /// Its `si_code`, which says how it was sent.
    code: i32,
}

impl Received {
    pub fn is_from_terminal(&self) -> bool {
        self.code == libc::SI_KERNEL && FROM_THE_TERMINAL.contains(&self.number)
    }

    pub fn was_queued_by(&self, sender: Pid) -> bool {
        self.code == libc::SI_QUEUE && self.sender == Some(sender)
    }

    /// Returns whether it only tells this process of a child, or of its own write to a closed pipe.
    pub fn is_about_this_process(&self) -> bool {
        self.number == libc::SIGCHLD || self.sender == Some(getpid())
    }
}

impl Signals {
    pub fn block_all() -> io::Result<Self> {
        let mut all = MaybeUninit::uninit();
        let mut original_mask = MaybeUninit::zeroed();
        // SAFETY: each set is written before it is read, and the new descriptor has no other owner.
        unsafe {
            // If SIGCHLD were ignored, the kernel would discard the children's exit statuses.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::sigfillset(all.as_mut_ptr());
            check(libc::sigprocmask(libc::SIG_BLOCK, all.as_ptr(), original_mask.as_mut_ptr()))?;
            let fd = check(libc::signalfd(-1, all.as_ptr(), libc::SFD_CLOEXEC))?;
            Ok(Self { file: File::from_raw_fd(fd), original_mask: original_mask.assume_init() })
        }
    }

    /// Waits for the next signal.
    pub fn next(&self) -> io::Result<Received> {
        type Info = libc::signalfd_siginfo;
        let mut info = [0; size_of::<Info>()];
        (&self.file).read_exact(&mut info)?;
        let field = |offset: usize| i32::from_ne_bytes(std::array::from_fn(|n| info[offset + n]));
        Ok(Received {
            number: field(offset_of!(Info, ssi_signo)),
            sender: Pid::from_raw(field(offset_of!(Info, ssi_pid)).max(0)),
            code: field(offset_of!(Info, ssi_code)),
        })
    }

    pub fn into_async(self) -> io::Result<AsyncSignals> {
        // SAFETY: `self` owns the descriptor, and never replaces it.
        Ok(AsyncSignals(unsafe { AsyncFd::register_with_interest(self, Interest::READABLE) }?))
    }

    /// Makes the command start with the signal mask that it would have had without a supervisor. It
    /// also dies with its parent, which matters if both supervisors are killed at once.
    pub fn prepare(&self, command: &mut Command) {
        let mask = self.original_mask;
        let set_up = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // SAFETY: the set is valid.
            check(unsafe { libc::sigprocmask(libc::SIG_SETMASK, &mask, ptr::null_mut()) }).map(drop)
        };
        // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(set_up) };
    }
}

impl AsRawFd for Signals {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}

pub struct AsyncSignals(AsyncFd<Signals>);

impl AsyncSignals {
    /// Waits for the next signal. The descriptor is shared with the outer supervisor, which needs its
    /// reads to block, so this asks whether a signal is there before it reads one.
    pub async fn next(&self) -> io::Result<Received> {
        let read_if_ready = |signals: &Signals| {
            let mut descriptors = [PollFd::new(&signals.file, PollFlags::IN)];
            if poll(&mut descriptors, Some(&Timespec::default()))? == 0 {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            signals.next()
        };
        self.0.async_io(Interest::READABLE, read_if_ready).await
    }
}

/// Sends any signal, even a real-time one, to a child that has not been waited for.
pub fn signal_child(child: Pid, number: i32) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::kill(child.as_raw_pid(), number) };
}

/// Does the same with `sigqueue`, which the child can tell from `kill`.
pub fn queue_for_child(child: Pid, number: i32) {
    let no_value = libc::sigval { sival_ptr: ptr::null_mut() };
    // SAFETY: the kernel only copies the pointer.
    unsafe { libc::sigqueue(child.as_raw_pid(), number, no_value) };
}

pub fn leads_its_own_group(child: Pid) -> bool {
    getpgid(Some(child)) == Ok(child)
}

/// Signals the process group that is led by a child that has not been waited for.
pub fn signal_group_of(child: Pid, number: i32) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::killpg(child.as_raw_pid(), number) };
}

/// Ends this process with the same exit code, or by the same signal.
pub fn exit_like(status: ExitStatus) -> ! {
    if let Some(number) = status.signal() {
        // The command has dumped its own core, and a second one would overwrite it.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        let mut set = MaybeUninit::uninit();
        // SAFETY: the set is written before it is read.
        unsafe {
            libc::signal(number, libc::SIG_DFL);
            libc::sigemptyset(set.as_mut_ptr());
            libc::sigaddset(set.as_mut_ptr(), number);
            libc::sigprocmask(libc::SIG_UNBLOCK, set.as_ptr(), ptr::null_mut());
            libc::raise(number);
        }
        // The first process of a pid namespace cannot signal itself, so it exits as a shell would.
        std::process::exit(128 + number);
    }
    std::process::exit(status.code().unwrap_or(1))
}

/// Turns the -1 of a failed libc call into its error.
pub fn check(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
