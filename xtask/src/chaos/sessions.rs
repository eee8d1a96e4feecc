//! The part of `cargo xtask chaos` that starts sessions, has them act at random, and ends them.
//!
//! Before each step it checks that the session's files are intact, since the session is still alive.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use presenced_testkit::{Actor, Op, Publish};
use rustix::{io::Errno, net, process::Signal};
use serde_json::json;

use super::{Chaos, MAX_SESSIONS, eventually, judge::Life};

/// The default of `close_grace`. A program that stalls for longer may find its closed socket removed.
const CLOSE_GRACE: Duration = Duration::from_secs(1);

pub struct Session {
    number: usize,
    /// The stem of its files' names. A later session may take it over.
    name: String,
    owner: Actor,
    has_pid: bool,
    has_socket: bool,
    record: String,
}

/// A full backlog counts as listening, since these servers never accept.
fn is_listening(path: &Path) -> bool {
    let flags = net::SocketFlags::NONBLOCK | net::SocketFlags::CLOEXEC;
    let client = net::socket_with(net::AddressFamily::UNIX, net::SocketType::STREAM, flags, None);
    matches!(
        client.and_then(|client| net::connect(client, &net::SocketAddrUnix::new(path)?)),
        Ok(()) | Err(Errno::AGAIN)
    )
}

impl Chaos {
    /// Does one random thing to one of the living sessions.
    pub(super) fn step_a_session(&mut self) {
        let mut session = self.live.swap_remove(self.rng.usize(..self.live.len()));
        self.check_files(&session);
        match self.rng.u32(..12) {
            // A child closes its copy of the socket, which ends nothing.
            0 => {
                session.owner.fork().run(Op::Close);
            }
            // The owner hands the socket to a child, and exits.
            1 if !session.has_pid => {
                let child = session.owner.fork();
                std::mem::replace(&mut session.owner, child).tell(&Op::Exit(0));
            }
            2 => self.publish(&mut session),
            // Some of the owner's threads exit.
            3 => {
                session.owner.run(Op::Churn(3));
            }
            10 if self.rng.u32(..4) == 0 => {
                if self.reap("reg", session.number) {
                    self.truth.reaped_alive.push(format!("{}: {}", session.name, session.record));
                }
            }
            choice => {
                self.end(session, choice);
                return;
            }
        }
        self.live.push(session);
    }

    pub(super) fn start(&mut self) {
        let number = self.truth.lives.len();
        let name = match self.rng.u32(..10) {
            // The new session takes over a living one's files.
            0 if !self.live.is_empty() => {
                let displaced = self.live.swap_remove(self.rng.usize(..self.live.len()));
                self.check_files(&displaced);
                self.truth.lives[displaced.number].end();
                self.linger(displaced.owner);
                displaced.name
            }
            1..4 => self.just_ended.pop_back().unwrap_or_else(|| number.to_string()),
            _ => number.to_string(),
        };
        if let Some(earlier) = self.names.insert(name.clone(), number) {
            self.truth.lives[earlier].may_be_unseen = true;
        }
        // The name picks the user, because in a sticky directory nobody can replace another's file.
        let user = name.parse().expect("a name is a number");
        let pid = self.free_pids.pop_front();
        let mut owner = self.fork_for(user, pid);
        let (has_pid, has_socket) =
            [(true, true), (true, false), (false, true), (false, true)][self.rng.usize(..4)];
        let named_pid = if has_pid { Some(owner.pid) } else { None };
        let start = if has_pid { Some(owner.run(Op::StartTime)) } else { None };
        let endpoint = if has_socket { Some(self.sandbox.socket(&name)) } else { None };
        let record = json!({
            "id": number.to_string(),
            "pid": named_pid,
            "start": start,
            "endpoint": endpoint,
        });
        let mut session =
            Session { number, name, owner, has_pid, has_socket, record: record.to_string() };
        let record_first = has_pid && self.rng.bool();
        self.truth.lives.push(Life::begin());
        if record_first {
            self.publish(&mut session);
        }
        if has_socket {
            session.owner.listen(&self.sandbox.socket(&session.name));
        }
        if !record_first {
            self.publish(&mut session);
        }
        self.live.push(session);
    }

    fn publish(&mut self, session: &mut Session) {
        let how = if self.rng.bool() { Publish::Rename } else { Publish::InPlace };
        session.owner.run(Op::Write(
            self.sandbox.record(&session.name),
            session.record.clone(),
            how,
        ));
    }

    /// Ends the session in the way that the random number `choice` picks. Most numbers mean SIGKILL.
    fn end(&mut self, mut session: Session, choice: u32) {
        let life = &mut self.truth.lives[session.number];
        life.end();
        match choice {
            4 if session.has_socket => {
                session.owner.run(Op::Close);
                self.linger(session.owner);
            }
            5 => session.owner.tell(&Op::Exit(1)),
            // Nobody can tell two processes apart that had one pid within one clock tick.
            6 if life.length() > Duration::from_millis(20) => {
                session.owner.kill();
                self.free_pids.push_back(session.owner.pid);
            }
            7 | 11 => self.clean_up_and_exit(&mut session),
            _ => session.owner.signal(Signal::KILL),
        }
        self.just_ended.push_back(session.name);
        self.just_ended.drain(..self.just_ended.len().saturating_sub(MAX_SESSIONS));
    }

    pub(super) fn kill(&mut self, session: Session) {
        self.end(session, u32::MAX);
    }

    /// The owner closes its socket and then unlinks it, and removes its record before or after.
    fn clean_up_and_exit(&mut self, session: &mut Session) {
        let number = session.number;
        let owner = &mut session.owner;
        let is_known = self.rng.bool() && self.is_known("reg", number, owner.pid);
        if !is_known {
            self.truth.lives[number].may_be_unseen = true;
        }
        self.truth.clean_exits += 1;
        let record = self.sandbox.record(&session.name);
        let record_first = self.rng.bool();
        // The monitor removes the record as soon as the socket closes, so this unlink may fail.
        let remove_record = |owner: &mut Actor| drop(owner.attempt(&Op::Unlink(record.clone())));
        if record_first {
            remove_record(owner);
        }
        if session.has_socket {
            let closed = Instant::now();
            owner.run(Op::Close);
            if is_known && self.rng.bool() {
                // A look-up makes the monitor check the session, so it surely notices the close.
                self.is_known("reg", number, owner.pid);
            }
            let unlinked = owner.attempt(&Op::Unlink(self.sandbox.socket(&session.name)));
            if let Err(error) = unlinked
                && is_known
                && closed.elapsed() < CLOSE_GRACE
            {
                self.truth.overtaken.push(format!("{}: {error}", session.record));
            }
        }
        if !record_first {
            remove_record(owner);
        }
        owner.tell(&Op::Exit(0));
    }

    /// Keeps a process running for a while after its session has ended.
    fn linger(&mut self, process: Actor) {
        self.lingering.push_back(process);
        self.lingering.drain(..self.lingering.len().saturating_sub(MAX_SESSIONS));
    }

    /// Notes a fault unless a living session's files are intact, or soon are again.
    pub(super) fn check_files(&mut self, session: &Session) {
        let is_intact = || {
            let is_served = || is_listening(&self.sandbox.socket(&session.name));
            fs::read_to_string(self.sandbox.record(&session.name))
                .is_ok_and(|text| text == session.record)
                && (!session.has_socket || is_served())
        };
        if !is_intact() {
            if eventually(is_intact) {
                self.truth.put_back += 1;
            } else {
                self.truth.lost.push(format!("{}: {}", session.name, session.record));
            }
        }
    }
}
