//! The verdict against a model kernel, over random histories with unreliable hints.

use std::collections::BTreeSet;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::{Endpoint, Evidence, Life, Owner, Verdict};

/// Few of each, so that pids are reused and names are fought over.
const PIDS: usize = 4;
const NAMES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    PidOnly,
    SocketOnly,
    Both,
    /// Writes its record, with its pid, and binds later.
    RecordFirst,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    /// Replaces whatever has the name.
    Start {
        pid: usize,
        name: usize,
        style: Style,
    },
    Bind(usize),
    Fork {
        parent: usize,
        child: usize,
    },
    Close(usize),
    /// The last thread begins to exit, and the exit probe fires.
    Exit(usize),
    /// The kernel releases its sockets, and its pid is free again.
    Teardown(usize),
    /// /proc shows it as exiting, though it is not.
    Feint(usize),
    DeleteSocketFile(usize),
    /// Hints are picked in any order, and may be kept to come again.
    Deliver {
        pick: usize,
        repeat: bool,
    },
    Lose(usize),
    Look {
        pick: usize,
        fails: bool,
    },
    RestartMonitor,
}

fn step() -> impl Strategy<Value = Step> {
    let (pid, pick) = (|| 0..PIDS, || 0..64_usize);
    let style = prop::sample::select(vec![
        Style::PidOnly,
        Style::SocketOnly,
        Style::Both,
        Style::RecordFirst,
    ]);
    prop_oneof![
        4 => (pid(), 0..NAMES, style).prop_map(|(pid, name, style)| Step::Start { pid, name, style }),
        2 => pid().prop_map(Step::Bind),
        3 => (pid(), pid()).prop_map(|(parent, child)| Step::Fork { parent, child }),
        2 => pid().prop_map(Step::Close),
        3 => pid().prop_map(Step::Exit),
        3 => pid().prop_map(Step::Teardown),
        1 => pid().prop_map(Step::Feint),
        1 => (0..NAMES).prop_map(Step::DeleteSocketFile),
        5 => (pick(), any::<bool>()).prop_map(|(pick, repeat)| Step::Deliver { pick, repeat }),
        1 => pick().prop_map(Step::Lose),
        6 => (pick(), prop::bool::weighted(0.1)).prop_map(|(pick, fails)| Step::Look { pick, fails }),
        1 => Just(Step::RestartMonitor),
    ]
}

struct Process {
    /// Its start time, in effect.
    serial: usize,
    exiting: bool,
    feints: bool,
    sockets: BTreeSet<usize>,
    will_bind: Option<usize>,
}

struct Session {
    name: usize,
    style: Style,
    /// The socket that it bound, which is also the identity of that socket's file.
    socket: Option<usize>,
    writer: usize,

    life: Life,
    owner: Option<usize>,
    known_file: Option<usize>,
    /// What the exit probe reported: the process, and the sockets that go with it.
    report: Option<(usize, BTreeSet<usize>)>,
    endings: u32,
}

#[derive(Default)]
struct World {
    processes: [Option<Process>; PIDS],
    socket_files: [Option<usize>; NAMES],
    records: [Option<usize>; NAMES],
    sessions: Vec<Session>,
    hints: Vec<(usize, BTreeSet<usize>)>,
    serials: usize,
}

impl World {
    fn all(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().flatten()
    }

    fn running(&mut self, pid: usize) -> Option<&mut Process> {
        self.processes[pid].as_mut().filter(|process| !process.exiting)
    }

    fn holders(&self, socket: usize) -> impl Iterator<Item = &Process> {
        self.all().filter(move |process| process.sockets.contains(&socket))
    }

    fn spawn(&mut self, pid: usize, sockets: BTreeSet<usize>, will_bind: Option<usize>) {
        self.serials += 1;
        self.processes[pid] = Some(Process {
            serial: self.serials,
            exiting: false,
            feints: false,
            sockets,
            will_bind,
        });
    }

    fn play(&mut self, step: Step) {
        match step {
            Step::Start { pid, name, style } if self.processes[pid].is_none() => {
                let index = self.sessions.len();
                self.spawn(pid, BTreeSet::new(), (style != Style::PidOnly).then_some(index));
                let (writer, life) = (self.serials, Life::default());
                let owner = (style != Style::SocketOnly).then_some(writer);
                self.sessions.push(Session {
                    name,
                    style,
                    socket: None,
                    writer,
                    life,
                    owner,
                    known_file: None,
                    report: None,
                    endings: 0,
                });
                self.records[name] = Some(index);
                if style != Style::RecordFirst {
                    self.play(Step::Bind(pid));
                }
            }
            Step::Bind(pid) => {
                let Some(process) = self.running(pid) else { return };
                let Some(index) = process.will_bind.take() else { return };
                process.sockets.insert(index);
                self.sessions[index].socket = Some(index);
                self.socket_files[self.sessions[index].name] = Some(index);
            }
            Step::Fork { parent, child } if self.processes[child].is_none() => {
                if let Some(sockets) = self.running(parent).map(|parent| parent.sockets.clone()) {
                    self.spawn(child, sockets, None);
                }
            }
            Step::Close(pid) => {
                self.running(pid).into_iter().for_each(|process| process.sockets.clear())
            }
            Step::Feint(pid) => {
                self.running(pid).into_iter().for_each(|process| process.feints ^= true)
            }
            Step::Exit(pid) => {
                let Some(process) = self.running(pid) else { return };
                process.exiting = true;
                let (serial, mut doomed) = (process.serial, process.sockets.clone());
                doomed.retain(|socket| self.holders(*socket).count() == 1);
                self.hints.push((serial, doomed));
            }
            Step::Teardown(pid) => drop(self.processes[pid].take_if(|process| process.exiting)),
            Step::DeleteSocketFile(name) => self.socket_files[name] = None,
            Step::Deliver { pick, repeat } if !self.hints.is_empty() => {
                let pick = pick % self.hints.len();
                let hint = if repeat { self.hints[pick].clone() } else { self.hints.remove(pick) };
                for index in 0..self.sessions.len() {
                    if self.sessions[index].owner == Some(hint.0) {
                        self.sessions[index].report = Some(hint.clone());
                        self.look(index, false);
                    }
                }
            }
            Step::Lose(pick) if !self.hints.is_empty() => {
                drop(self.hints.remove(pick % self.hints.len()))
            }
            Step::Look { pick, fails } if !self.sessions.is_empty() => {
                self.look(pick % self.sessions.len(), fails)
            }
            Step::RestartMonitor => self.sessions.iter_mut().for_each(|session| {
                (session.life, session.report) =
                    (Life::restored(session.life.seen_bound, session.life.has_ended()), None);
            }),
            _ => {}
        }
    }

    /// Gathers evidence as a worker does, and carries out the verdict.
    fn look(&mut self, index: usize, fails: bool) {
        let Session { name, style, .. } = self.sessions[index];
        if self.records[name] != Some(index) {
            // Its record is gone or replaced, which ends it unless it has ended.
            let session = &mut self.sessions[index];
            session.endings += u32::from(session.life.end());
            return;
        }
        let file = self.socket_files[name].filter(|_| style != Style::PidOnly);
        let holder = file.and_then(|file| self.holders(file).next()).map(|holder| holder.serial);
        let endpoint = match (file, holder) {
            _ if fails => Endpoint::Unknown(rustix::io::Errno::MFILE.into()),
            _ if style == Style::PidOnly => Endpoint::None,
            (None, _) => Endpoint::Missing,
            (Some(_), None) => Endpoint::Unbound,
            (Some(_), Some(_)) => Endpoint::Bound,
        };
        let named = style != Style::SocketOnly;
        if !named
            && endpoint == Endpoint::Bound
            && matches!(self.owner(index, file), Owner::None | Owner::Gone)
        {
            self.sessions[index].owner = holder;
        }
        let evidence = Evidence { endpoint, owner: self.owner(index, file), named, distrust: None };
        let is_alive = self.is_alive(index);
        let session = &mut self.sessions[index];
        if matches!(endpoint, Endpoint::Bound | Endpoint::Unbound) {
            session.life.seen_bound &= std::mem::replace(&mut session.known_file, file) == file;
        }
        if endpoint == Endpoint::Bound {
            session.life.saw_bound(!named || file == session.socket);
        }
        if let Some(Verdict::Dead(_)) = session.life.judge(&evidence) {
            assert!(!is_alive, "a live session was judged dead on {evidence:?}");
            session.endings += 1;
            self.records[name] = None;
        }
    }

    fn owner(&self, index: usize, file: Option<usize>) -> Owner {
        let session = &self.sessions[index];
        let Some(serial) = session.owner else { return Owner::None };
        match (self.all().find(|process| process.serial == serial), &session.report) {
            (None, _) => Owner::Gone,
            (_, Some((reported, doomed))) if *reported == serial => {
                Owner::Exiting { socket_doomed: file.is_some_and(|file| doomed.contains(&file)) }
            }
            (Some(process), _) if process.exiting || process.feints => Owner::Leaving,
            _ => Owner::Runs,
        }
    }

    /// The truth, told without any of the monitor's knowledge. The one exception is the contract's
    /// own: a session is dead once its socket was seen to close, or its file and owner are gone.
    fn is_alive(&self, index: usize) -> bool {
        let session = &self.sessions[index];
        let runs = |serial| self.all().any(|process| process.serial == serial && !process.exiting);
        let is_served = |socket| self.holders(socket).any(|holder| !holder.exiting);
        match (session.style, self.socket_files[session.name]) {
            (Style::PidOnly, _) => runs(session.writer),
            (_, Some(file)) if is_served(file) => true,
            (Style::SocketOnly, None) => {
                session.owner.map_or(session.socket.is_some_and(is_served), runs)
            }
            (_, None) => runs(session.writer),
            (Style::SocketOnly, Some(_)) => false,
            (_, Some(_)) => runs(session.writer) && session.socket.is_none(),
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_living_stay_the_dead_go_and_each_ends_once(history in prop::collection::vec(step(), 1..80)) {
        let mut world = World::default();
        for step in history {
            world.play(step);
            prop_assert!(world.sessions.iter().all(|session| session.endings <= 1));
        }
        // Everything dies, every hint is lost, and one sweep follows.
        world.processes = Default::default();
        for index in 0..world.sessions.len() {
            world.look(index, false);
            let session = &world.sessions[index];
            // With no file and no owner ever known there is no proof, short of `reap_missing`.
            let is_unprovable = session.owner.is_none() && world.socket_files[session.name].is_none();
            let is_reclaimed = session.endings == 1 && world.records[session.name] != Some(index);
            prop_assert!(is_reclaimed || (is_unprovable && session.endings == 0));
        }
    }
}
