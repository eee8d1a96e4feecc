//! The test's handle on the processes that it starts.
//!
//! A [`Process`] is any such process. It is signalled only through its pidfd, so a reused pid can never
//! make a test signal another process. An [`Actor`] is a copy of the test binary that carries out each
//! [`Op`] that it is sent over a socket. `ops.rs` has the code that runs inside an actor.

use std::{
    fmt::Display,
    fs,
    io::{BufRead, BufReader, Write},
    os::{
        fd::OwnedFd,
        unix::{
            fs::PermissionsExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::Arc,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};

use crate::{LockKind, Op, Publish, SocketKind, ops::CONTROL, patience, wait_until};

/// A process that we started. It is killed when this is dropped.
pub struct Process {
    pub pid: u32,
    pub pidfd: OwnedFd,
    /// Until it is waited for, a killed child stays a zombie.
    pub child: Option<Child>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let mut process = Self::adopt(child.id());
        process.child = Some(child);
        process
    }

    /// Takes charge of a process that one of our processes has started.
    pub fn adopt(pid: u32) -> Self {
        Self::try_adopt(pid).unwrap()
    }

    pub fn try_adopt(pid: u32) -> rustix::io::Result<Self> {
        let pidfd = pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty())?;
        Ok(Self { pid, pidfd, child: None })
    }

    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.pidfd, signal);
    }

    /// Returns once all of its threads are gone.
    pub fn await_end(&self) {
        let ended = rustix::io::retry_on_intr(|| {
            poll(
                &mut [PollFd::new(&self.pidfd, PollFlags::IN)],
                patience().try_into().ok().as_ref(),
            )
        });
        assert_eq!(ended, Ok(1), "process {} did not end", self.pid);
    }

    pub fn has_ended(&self) -> bool {
        let at_once = Timespec::default();
        poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&at_once)) == Ok(1)
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
        self.await_end();
    }

    /// Stops the process with SIGSTOP, and waits until all of its threads have stopped.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let threads = || fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap().flatten();
        let is_stopped = |thread: fs::DirEntry| {
            stat_field(thread.file_name().display(), 3).as_deref() == Some("T")
        };
        wait_until("the process to stop", || threads().all(is_stopped));
    }

    /// Lets a stopped process continue.
    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// Waits for the child to end. Returns `None` if a signal ended it.
    pub fn exit_code(&mut self) -> Option<i32> {
        self.await_end();
        self.child.as_mut().expect("only a child has an exit code").wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        if let Some(child) = &mut self.child {
            let _ = child.wait();
        }
    }
}

/// Returns a field of /proc/`who`/stat. Fields are counted from 1, and the first two cannot be read.
pub fn stat_field(who: impl Display, field: usize) -> Option<String> {
    let stat = fs::read(format!("/proc/{who}/stat")).ok()?;
    Some(String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(field - 3)?.to_owned())
}

/// The socket to which each new actor connects, to receive its steps.
pub struct ControlSocket {
    listener: UnixListener,
    path: PathBuf,
}

impl ControlSocket {
    pub fn new(dir: &Path) -> Arc<Self> {
        let path = dir.join("actors");
        let listener = UnixListener::bind(&path).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o777)).unwrap();
        rustix::net::sockopt::set_socket_timeout(
            &listener,
            rustix::net::sockopt::Timeout::Recv,
            Some(patience()),
        )
        .unwrap();
        Arc::new(Self { listener, path })
    }

    /// Starts an actor with these extra environment variables.
    pub fn spawn(self: &Arc<Self>, environment: &[(&str, &str)]) -> Actor {
        let mut command = Command::new("/proc/self/exe");
        command.env(CONTROL, &self.path).envs(environment.iter().copied()).stdin(Stdio::null());
        let process = Process::spawn(&mut command);
        Actor { process, connection: BufReader::new(self.accept()), control: self.clone() }
    }

    fn accept(&self) -> UnixStream {
        let (connection, _) = self.listener.accept().expect("no actor connected");
        connection.set_read_timeout(Some(patience())).unwrap();
        connection
    }
}

/// A process that does what a test tells it to, one step at a time.
pub struct Actor {
    process: Process,
    connection: BufReader<UnixStream>,
    control: Arc<ControlSocket>,
}

impl std::ops::Deref for Actor {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Actor {
    /// Sends a step and does not wait for the reply, since the step may be the actor's last.
    pub fn tell(&mut self, op: &Op) {
        self.connection
            .get_mut()
            .write_all((serde_json::to_string(op).unwrap() + "\n").as_bytes())
            .unwrap();
    }

    /// Waits for the result of the step that was sent last.
    pub fn reply(&mut self) -> Result<u64, String> {
        let mut text = String::new();
        self.connection.read_line(&mut text).map_err(|error| error.to_string())?;
        serde_json::from_str(&text).map_err(|_| "the actor is gone".to_owned())?
    }

    /// Has the actor carry out a step that may fail.
    pub fn attempt(&mut self, op: &Op) -> Result<u64, String> {
        self.tell(op);
        self.reply()
    }

    /// Has the actor carry out a step, and panics if it fails.
    #[track_caller]
    pub fn run(&mut self, op: Op) -> u64 {
        self.attempt(&op).unwrap_or_else(|error| panic!("{op:?}: {error}"))
    }

    #[track_caller]
    pub fn listen(&mut self, path: &Path) {
        self.run(Op::Bind(path.to_owned(), SocketKind::Listening));
    }

    /// Has the actor write a file and rename it into place.
    #[track_caller]
    pub fn publish(&mut self, path: &Path, content: impl ToString) {
        self.run(Op::Write(path.to_owned(), content.to_string(), Publish::Rename));
    }

    /// Returns whether the actor got the lock. Either way, it keeps the file open.
    #[track_caller]
    pub fn open_and_lock(&mut self, path: &Path, kind: LockKind) -> bool {
        self.run(Op::Open(path.to_owned()));
        self.run(Op::TryLock(kind)) == 1
    }

    pub fn fork(&mut self) -> Self {
        self.run(Op::Fork);
        self.accept_child()
    }

    /// Forks a child with this pid. Returns `None` if the pid is taken, or we may not choose one.
    pub fn fork_as(&mut self, pid: u32) -> Option<Self> {
        self.attempt(&Op::ForkAs(pid)).ok().map(|_| self.accept_child())
    }

    pub fn fork_sibling(&mut self) -> Self {
        self.run(Op::ForkSibling);
        self.accept_child()
    }

    /// Starts a grandchild in a session of its own, whose parent then exits, as a daemon does.
    pub fn daemonize(&mut self) -> Self {
        let mut middle = self.fork();
        middle.run(Op::NewSession);
        let daemon = middle.fork();
        middle.exit(0);
        daemon
    }

    /// Runs `program` with an empty environment. It must come from [`Sandbox::actor_named`].
    ///
    /// [`Sandbox::actor_named`]: crate::Sandbox::actor_named
    pub fn spawn(&mut self, program: &Path, arguments: &[&str], has_own_input: bool) -> Self {
        self.spawn_with(program, arguments, has_own_input, false)
    }

    /// Does the same as `spawn`, but the program's standard output is a pipe, as if its parent read it.
    pub fn spawn_with_own_output(&mut self, program: &Path, arguments: &[&str]) -> Self {
        self.spawn_with(program, arguments, false, true)
    }

    fn spawn_with(
        &mut self,
        program: &Path,
        arguments: &[&str],
        has_own_input: bool,
        has_own_output: bool,
    ) -> Self {
        let arguments = arguments.iter().map(|argument| (*argument).to_owned()).collect();
        self.run(Op::Spawn {
            program: program.to_owned(),
            arguments,
            has_own_input,
            has_own_output,
        });
        self.accept_actor()
    }

    /// A forked child begins by replying to the step that made it.
    fn accept_child(&self) -> Self {
        let mut child = self.accept_actor();
        child.reply().unwrap();
        child
    }

    fn accept_actor(&self) -> Self {
        let connection = self.control.accept();
        let pid = rustix::net::sockopt::socket_peercred(&connection).unwrap().pid.as_raw_pid();
        Self {
            process: Process::adopt(pid as u32),
            connection: BufReader::new(connection),
            control: self.control.clone(),
        }
    }

    pub fn exec(&mut self) {
        self.tell(&Op::Exec);
        self.connection = BufReader::new(self.control.accept());
    }

    pub fn exec_from_threads(&mut self, times: u32) {
        self.tell(&Op::ExecFromThreads(times));
        self.connection = BufReader::new(self.control.accept());
    }

    pub fn exit(&mut self, code: i32) {
        self.tell(&Op::Exit(code));
        self.await_end();
    }

    /// Forks a child in new namespaces, given as `CLONE_NEW*` flags. This actor remains its parent.
    pub fn contain(&mut self, namespaces: i32) -> Self {
        self.run(Op::Unshare(namespaces));
        self.fork()
    }
}
