//! The steps that an actor can be told to take, and the code that carries them out inside it.
//!
//! An actor is the test binary itself, started with an environment variable that names a socket. It
//! connects there, reads one JSON [`Op`] on each line, and replies with a number or an error.
//! `actor.rs` has the test's end of that connection.

#![expect(unsafe_code, reason = "actors fork, crash and end single threads on purpose")]

use std::{
    fs,
    io::{self, BufRead, BufReader, IoSlice, Write},
    mem::MaybeUninit,
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::MetadataExt, net::UnixStream, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{
        self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SocketAddrUnix,
        SocketFlags, SocketType,
    },
    process::{DumpableBehavior, Gid, Pid, Uid},
    thread,
};
use serde::{Deserialize, Serialize};

use crate::locks::{self, LockKind};

/// This environment variable makes a process an actor, and names the socket that it connects to.
pub const CONTROL: &str = "PRESENCED_ACTOR";
/// This environment variable says how many more times a new actor must exec before it connects.
const EXECS: &str = "PRESENCED_ACTOR_EXECS";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SocketKind {
    Listening,
    NotListening,
    Datagram,
}

/// How a file's content gets to its path.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Publish {
    Rename,
    Link,
    InPlace,
}

/// One step for an actor. It replies with 0, unless a step says otherwise.
#[derive(Debug, Serialize, Deserialize)]
pub enum Op {
    /// Binds a socket. It first unlinks whatever is at the path, as servers do.
    Bind(PathBuf, SocketKind),
    /// Closes every descriptor of the sockets.
    Close,
    /// Duplicates the descriptor of the first socket.
    Dup,
    /// Puts the socket at another descriptor, and an unrelated socket at its old one.
    Shuffle,
    /// Accepts the waiting connections and keeps them. Replies with their number.
    Accept,
    /// Listens on a free TCP port of the loopback address, and replies with that port.
    ListenTcp,
    /// Connects to this port of the loopback address, or to this path, and keeps the connection.
    ConnectTcp(u16),
    Connect(PathBuf),
    /// Connects to this path and sends the socket over the connection, where it stays in flight.
    SendTo(PathBuf),
    Write(PathBuf, String, Publish),
    Unlink(PathBuf),
    /// Opens or creates a file to write, in place of the one it had open. Replies with its inode.
    Open(PathBuf),
    OpenToRead(PathBuf),
    /// Replies with 1 if it has locked the open file, and 0 if another has.
    TryLock(LockKind),
    /// Waits until it has locked the open file.
    AwaitLock(LockKind),
    /// Replaces the content of the open file.
    Fill(String),
    CloseFile,
    /// Forks. The child is an actor too, with a connection of its own.
    Fork,
    /// Forks a child that has this pid, which needs root.
    ForkAs(u32),
    /// Forks a child whose parent is this actor's parent, with `CLONE_PARENT`.
    ForkSibling,
    /// Forks one child after another, each of which exits at once. It stops if the test hangs up.
    ForkUntilKilled,
    /// Runs `program` as a child, which must be this binary under any name, so that it is an actor too.
    Spawn {
        program: PathBuf,
        arguments: Vec<String>,
        /// Its standard input is a pipe, and not this actor's.
        has_own_input: bool,
        /// Its standard output is a pipe, and not this actor's.
        has_own_output: bool,
    },
    /// Becomes the parent of the descendants whose own parent exits.
    AdoptOrphans,
    /// Forks `processes` servers that hold `each` sessions in `dir`. They are killed when this actor ends.
    Swarm {
        dir: PathBuf,
        processes: usize,
        each: usize,
    },
    /// Starts a child that shares the descriptor table, and only sleeps. Replies with its pid.
    CloneFiles,
    /// Calls `unshare` with these flags.
    Unshare(i32),
    /// Moves the boot time of a time namespace that has just been unshared.
    ShiftClock(u32),
    /// Changes to this uid, and to the group with the same number.
    User(u32),
    /// Changes only the effective uid, so that root can take it back, as a setuid program would.
    EffectiveUser(u32),
    /// Sets the process's name, which /proc shows as `comm`.
    Name(Vec<u8>),
    ChangeDirectory(PathBuf),
    /// Calls `setsid`.
    NewSession,
    /// Starts this many threads that only sleep.
    Threads(usize),
    /// Starts and joins this many threads.
    Churn(usize),
    /// Ends the main thread, and carries on in a second thread.
    EndMainThread,
    /// From now on, each thread starts the next and ends. The actor takes no further step.
    Relay,
    /// Allocates and touches this many MiB.
    Allocate(usize),
    /// Installs a handler that does nothing for this signal.
    Catch(i32),
    /// Installs a handler for this signal, which exits with 128 more than its number.
    ExitOn(i32),
    /// Sends the process with this pid this signal.
    Signal(u32, i32),
    /// Raises the limit on core files, and changes to this directory so that one would be written there.
    AllowCore(PathBuf),
    /// Replies with its pid in its own namespace.
    Pid,
    /// Replies with its start time as it sees it.
    StartTime,
    /// Calls `exec` to become a new actor, which closes the sockets.
    Exec,
    /// Calls `exec` this many times over, and never from the main thread.
    ExecFromThreads(u32),
    Exit(i32),
    /// Dies of a segmentation fault.
    Crash,
}

/// Call this first in `main`. If the process was started as an actor, it serves and never returns.
pub fn act_if_asked() {
    if let Some(control) = std::env::var_os(CONTROL) {
        let control = PathBuf::from(control);
        // SAFETY: sets a disposition, with no handler. An actor's children then leave no zombies.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
        if let Some(times @ 1..) = std::env::var(EXECS).ok().and_then(|times| times.parse().ok()) {
            panic!("exec: {}", exec_from_thread(times));
        }
        let connection = connect(&control);
        State { connection, control, sockets: Vec::new(), kept: Vec::new(), file: None }.serve();
    }
}

fn exec_from_thread(times: u32) -> io::Error {
    let exec = move || Command::new("/proc/self/exe").env(EXECS, (times - 1).to_string()).exec();
    std::thread::spawn(exec).join().unwrap()
}

/// Starts a thread that does the same. Nothing watches for the test to hang up, so it has a deadline.
fn relay(until: Instant) {
    if Instant::now() < until {
        std::thread::spawn(move || relay(until));
    }
}

/// Gives the calling thread only the rights of `uid`.
pub fn become_user(uid: u32) -> io::Result<()> {
    if rustix::process::geteuid().as_raw() != uid {
        let user = Uid::from_raw(uid);
        let group = Gid::from_raw(uid);
        thread::set_thread_groups(&[])?;
        thread::set_thread_res_gid(group, group, group)?;
        thread::set_thread_res_uid(user, user, user)?;
    }
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

fn connect(control: &Path) -> BufReader<UnixStream> {
    BufReader::new(UnixStream::connect(control).unwrap_or_else(|_| std::process::exit(0)))
}

struct State {
    control: PathBuf,
    connection: BufReader<UnixStream>,
    sockets: Vec<OwnedFd>,
    /// Other descriptors that must stay open, such as accepted connections.
    kept: Vec<OwnedFd>,
    file: Option<fs::File>,
}

impl State {
    /// Carries out steps, and exits when the test hangs up, so that no actor outlives its test.
    fn serve(mut self) -> ! {
        loop {
            let mut line = String::new();
            let _ = self.connection.read_line(&mut line);
            let Ok(op) = serde_json::from_str(&line) else { std::process::exit(0) };
            if let Op::EndMainThread = op {
                self.reply(Ok(0));
                std::thread::spawn(|| self.serve());
                // SAFETY: ends this thread alone. The other owns all that it uses.
                unsafe { libc::syscall(libc::SYS_exit, 0) };
                unreachable!();
            }
            if let Op::Relay = op {
                self.reply(Ok(0));
                relay(Instant::now() + crate::patience());
                // SAFETY: ends this thread alone, and no other uses what it owns.
                unsafe { libc::syscall(libc::SYS_exit, 0) };
            }
            let result = self.perform(op);
            self.reply(result);
        }
    }

    fn reply(&mut self, result: io::Result<u64>) {
        let reply =
            serde_json::to_string(&result.map_err(|error| error.to_string())).unwrap() + "\n";
        let _ = self.connection.get_mut().write_all(reply.as_bytes());
    }

    fn has_test_hung_up(&self) -> bool {
        let mut polled = [PollFd::new(self.connection.get_ref(), PollFlags::IN)];
        poll(&mut polled, Some(&Timespec::default())) != Ok(0)
    }

    fn open(&mut self, path: &Path, write: bool) -> io::Result<u64> {
        self.file = None;
        let file = fs::File::options().read(true).write(write).create(write).open(path)?;
        Ok(self.file.insert(file).metadata()?.ino())
    }

    fn file(&self) -> io::Result<&fs::File> {
        self.file.as_ref().ok_or_else(|| io::Error::other("no file is open"))
    }

    fn perform(&mut self, op: Op) -> io::Result<u64> {
        match op {
            Op::Bind(path, kind) => self.sockets.push(bind(&path, kind)?),
            Op::Close => self.sockets.clear(),
            Op::Dup => self.sockets.push(self.sockets[0].try_clone()?),
            Op::Shuffle => {
                self.kept.push(self.sockets[0].try_clone()?);
                rustix::io::dup2(
                    net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?,
                    &mut self.sockets[0],
                )?;
            }
            Op::Accept => {
                let before = self.kept.len();
                while let Ok(connection) = net::accept(&self.sockets[0]) {
                    self.kept.push(connection);
                }
                return Ok((self.kept.len() - before) as u64);
            }
            Op::ListenTcp => {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
                listener.set_nonblocking(true)?;
                let port = listener.local_addr()?.port();
                self.sockets.push(listener.into());
                return Ok(port.into());
            }
            Op::ConnectTcp(port) => {
                self.kept.push(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?.into());
            }
            Op::Connect(path) => self.kept.push(UnixStream::connect(path)?.into()),
            Op::SendTo(path) => {
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
                let fds = [self.sockets[0].as_fd()];
                let mut rights = SendAncillaryBuffer::new(&mut space);
                rights.push(SendAncillaryMessage::ScmRights(&fds));
                net::sendmsg(
                    UnixStream::connect(path)?,
                    &[IoSlice::new(b"x")],
                    &mut rights,
                    net::SendFlags::empty(),
                )?;
            }
            Op::Write(path, content, how) => write(&path, &content, how)?,
            Op::Unlink(path) => fs::remove_file(path)?,
            Op::Open(path) => return self.open(&path, true),
            Op::OpenToRead(path) => return self.open(&path, false),
            Op::TryLock(kind) => return kind.take(self.file()?, false).map(u64::from),
            Op::AwaitLock(kind) => return kind.take(self.file()?, true).map(u64::from),
            Op::Fill(content) => locks::fill(self.file()?, &content)?,
            Op::CloseFile => self.file = None,
            Op::Fork => {
                // SAFETY: an actor forks only while it has one thread, or idle ones.
                if check(unsafe { libc::fork() }.into())? == 0 {
                    self.connection = connect(&self.control);
                }
            }
            Op::ForkAs(pid) => {
                // This is a `struct clone_args`, with only `exit_signal`, `set_tid` and its length.
                let arguments =
                    [0, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, &raw const pid as u64, 1];
                // SAFETY: like fork, as no flag is set. The arguments outlive the call.
                if check(unsafe {
                    libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments))
                })? == 0
                {
                    self.connection = connect(&self.control);
                }
            }
            Op::ForkSibling => {
                let flags = libc::CLONE_PARENT | libc::SIGCHLD;
                // SAFETY: like fork, as no memory is shared.
                if check(unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) })? == 0 {
                    self.connection = connect(&self.control);
                }
            }
            Op::ForkUntilKilled => {
                while !self.has_test_hung_up() {
                    // SAFETY: the child only exits. With SIGCHLD ignored, `wait` returns when it has.
                    unsafe {
                        if libc::fork() == 0 {
                            libc::_exit(0);
                        }
                        libc::wait(std::ptr::null_mut());
                    }
                }
            }
            Op::Spawn { program, arguments, has_own_input, has_own_output } => {
                let stream = |is_own| if is_own { Stdio::piped() } else { Stdio::inherit() };
                let mut command = Command::new(program);
                command.env_clear().env(CONTROL, &self.control).args(arguments);
                command.stdin(stream(has_own_input)).stdout(stream(has_own_output));
                // An actor ignores SIGCHLD, so its children need no waiting for.
                std::mem::forget(command.spawn()?);
            }
            Op::AdoptOrphans => {
                rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?
            }
            Op::Swarm { dir, processes, each } => swarm(&dir, processes, each)?,
            Op::CloneFiles => {
                // SAFETY: like fork, as no memory is shared. The child only sleeps, for a bounded time.
                let pid = check(unsafe {
                    libc::syscall(libc::SYS_clone, libc::CLONE_FILES | libc::SIGCHLD, 0, 0, 0, 0)
                })?;
                if pid == 0 {
                    std::thread::sleep(2 * crate::patience());
                    std::process::exit(0);
                }
                return Ok(pid);
            }
            // SAFETY: takes an integer. Tests do not unshare the descriptor table.
            Op::Unshare(flags) => return check(unsafe { libc::unshare(flags) }.into()),
            Op::ShiftClock(seconds) => {
                fs::write("/proc/self/timens_offsets", format!("boottime {seconds} 0"))?
            }
            Op::User(uid) => become_user(uid)?,
            Op::EffectiveUser(uid) => {
                thread::set_thread_res_uid(Uid::ROOT, Uid::from_raw(uid), Uid::ROOT)?;
            }
            Op::Name(name) => thread::set_name(&std::ffi::CString::new(name)?)?,
            Op::ChangeDirectory(dir) => std::env::set_current_dir(dir)?,
            Op::NewSession => {
                rustix::process::setsid()?;
            }
            Op::Threads(count) => {
                for _ in 0..count {
                    std::thread::spawn(|| std::thread::sleep(std::time::Duration::MAX));
                }
            }
            Op::Churn(count) => {
                for _ in 0..count {
                    std::thread::spawn(|| ()).join().unwrap();
                }
            }
            Op::Allocate(mib) => std::mem::forget(std::hint::black_box(vec![1_u8; mib << 20])),
            Op::Catch(signal) => {
                extern "C" fn nothing(_: i32) {}
                // SAFETY: the handler does nothing.
                unsafe { libc::signal(signal, nothing as *const () as usize) };
            }
            Op::ExitOn(signal) => {
                extern "C" fn exit(signal: i32) {
                    // SAFETY: `_exit` may be called in a handler.
                    unsafe { libc::_exit(128 + signal) }
                }
                // SAFETY: the handler only exits.
                unsafe { libc::signal(signal, exit as *const () as usize) };
            }
            Op::Signal(pid, signal) => {
                let signal = rustix::process::Signal::from_named_raw(signal).unwrap();
                rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal)?;
            }
            Op::AllowCore(dir) => {
                let limit = rustix::process::getrlimit(rustix::process::Resource::Core);
                rustix::process::setrlimit(
                    rustix::process::Resource::Core,
                    rustix::process::Rlimit { current: limit.maximum, ..limit },
                )?;
                std::env::set_current_dir(dir)?;
            }
            Op::Pid => return Ok(std::process::id().into()),
            Op::StartTime => {
                return Ok(crate::actor::stat_field("self", 22).unwrap().parse().unwrap());
            }
            Op::Exec => return Err(Command::new("/proc/self/exe").exec()),
            Op::ExecFromThreads(times) => return Err(exec_from_thread(times)),
            Op::Exit(code) => std::process::exit(code),
            // SAFETY: it is not safe, which is the point: the write faults, with no handler to run.
            Op::Crash => unsafe {
                libc::signal(libc::SIGSEGV, libc::SIG_DFL);
                std::ptr::without_provenance_mut::<u8>(8).write_volatile(0);
            },
            Op::EndMainThread | Op::Relay => unreachable!(),
        }
        Ok(0)
    }
}

/// Turns a system call's return value into a result.
fn check(result: libc::c_long) -> io::Result<u64> {
    u64::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn swarm(dir: &Path, processes: usize, each: usize) -> io::Result<()> {
    for process in 0..processes {
        // The child closes its end of this pipe once its sessions exist.
        let (mut ready, signal) = io::pipe()?;
        // SAFETY: an actor that is given this step has one thread.
        if check(unsafe { libc::fork() }.into())? == 0 {
            rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
            for name in (0..each).map(|session| format!("{process}-{session}")) {
                let endpoint = dir.join(format!("{name}.sock"));
                std::mem::forget(bind(&endpoint, SocketKind::Listening)?);
                fs::write(
                    dir.join(format!("{name}.json")),
                    serde_json::json!({ "endpoint": endpoint }).to_string(),
                )?;
            }
            drop((ready, signal));
            std::thread::sleep(std::time::Duration::MAX);
            std::process::exit(0);
        }
        drop(signal);
        io::copy(&mut ready, &mut io::sink())?;
    }
    Ok(())
}

/// Gives this thread a real-time priority, or with 0 takes it away.
pub fn set_realtime(priority: i32) -> io::Result<()> {
    let policy = if priority == 0 { libc::SCHED_OTHER } else { libc::SCHED_FIFO };
    // SAFETY: the kernel's `sched_param` is one int, which outlives the call.
    check(unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const priority) })
        .map(drop)
}

fn bind(path: &Path, kind: SocketKind) -> io::Result<OwnedFd> {
    let socket_type =
        if kind == SocketKind::Datagram { SocketType::DGRAM } else { SocketType::STREAM };
    let socket = net::socket_with(
        AddressFamily::UNIX,
        socket_type,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    // A path that is too long for a socket's address is bound by its name, from its directory.
    let address = SocketAddrUnix::new(path).or_else(|_| {
        rustix::process::chdir(path.parent().unwrap())?;
        SocketAddrUnix::new(path.file_name().unwrap())
    })?;
    // The monitor can put back a socket that it had moved aside, between the unlink and the bind.
    loop {
        let _ = fs::remove_file(path);
        match net::bind(&socket, &address) {
            Err(rustix::io::Errno::ADDRINUSE) => {}
            bound => break bound?,
        }
    }
    if kind == SocketKind::Listening {
        net::listen(&socket, 1)?;
    }
    Ok(socket)
}

fn write(path: &Path, content: &str, how: Publish) -> io::Result<()> {
    let draft = path.with_file_name(format!(".{:x}.tmp", std::process::id()));
    match how {
        Publish::InPlace => fs::write(path, content),
        Publish::Rename => fs::write(&draft, content).and_then(|()| fs::rename(&draft, path)),
        Publish::Link => fs::write(&draft, content)
            .and_then(|()| fs::hard_link(&draft, path))
            .and(fs::remove_file(&draft)),
    }
}
