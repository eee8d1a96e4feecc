//! The processes of a run: etcd's members, the hosts and their contenders, on a private network. It
//! also starts and ends the faults.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use presenced_testkit::{
    Sandbox,
    actor::{Process, stat_field},
    etcd::Member,
    fleet::Host,
    ledger::{Leader, Ledger},
    network::Network,
    wait_until,
};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::faults::{Fault, Kind, Victim};

pub const NAMES: [&str; 3] = ["a", "b", "c"];

pub struct Stage {
    pub faults: Vec<Fault>,
    pub ledger: Ledger,
    contenders: Vec<Process>,
    hosts: Vec<Host>,
    members: Vec<Member>,
    network: Network,
    _sandbox: Sandbox,
}

/// Returns the members that a host is told of. The last host has only one, so it cannot move away from
/// a member that has stalled, and has to notice that it must not trust it.
fn members_of(host: usize) -> &'static [usize] {
    if host == 2 { &[2] } else { &[0, 1, 2] }
}

impl Stage {
    pub fn new(monitor: &Path, fleet: &Path, ttl: Duration) -> Result<Self> {
        let sandbox = Sandbox::new(monitor);
        for program in ["etcd", "strace", "bash", "flock"] {
            let found = sandbox.program(program).arg("--version").output();
            found.with_context(|| format!("it needs `{program}`"))?;
        }
        let mut network = Network::enter().context("it needs root, for a private network")?;
        let mut members = Vec::new();
        for _ in 0..3 {
            members.push(Member::on_network(
                &sandbox,
                &mut network,
                (members.len(), 3),
                "http",
                &["--pre-vote"],
            ));
        }
        wait_until("etcd", || members.iter().all(Member::is_healthy));
        let mut hosts = Vec::new();
        for (index, name) in NAMES.into_iter().enumerate() {
            let urls: Vec<_> =
                members_of(index).iter().map(|member| members[*member].url()).collect();
            let arguments = ["--etcd", &urls.join(","), "--ttl", &format!("{}s", ttl.as_secs())];
            let entry = network.add_node(&sandbox, name);
            let entry = entry.each_ref().map(String::as_str);
            hosts.push(Host::new(Sandbox::new(monitor), fleet, &entry, name, &arguments).joined());
        }
        let ledger = Ledger::new(&sandbox);
        let contenders = hosts.iter().map(|host| ledger.contender(&mut host.cli(&[]))).collect();
        ledger.leader(0);
        Ok(Self {
            faults: Vec::new(),
            ledger,
            contenders,
            hosts,
            members,
            network,
            _sandbox: sandbox,
        })
    }

    /// Starts a new contender in place of each that has exited, as a service manager would.
    pub fn restart_contenders(&mut self) {
        for (contender, host) in self.contenders.iter_mut().zip(&self.hosts) {
            if contender.has_ended() {
                *contender = self.ledger.contender(&mut host.cli(&[]));
            }
        }
    }

    pub fn has_fault(&self, victim: Victim) -> bool {
        self.faults.iter().any(|fault| fault.victim == victim)
    }

    /// Returns whether some host has no fault, and is told of a member that has none.
    pub fn has_healthy_host(&self) -> bool {
        (0..3).any(|host| {
            !self.has_fault(Victim::Host(host))
                && members_of(host).iter().any(|member| !self.has_fault(Victim::Member(*member)))
        })
    }

    pub fn is_whole(&self) -> bool {
        self.hosts.iter().all(|host| host.call("GET", "/v1/progress", "").1["ready"] == true)
    }

    /// Returns etcd's leader and its term, if it has no fault and all the members with none follow it.
    pub fn etcd_leader(&self) -> Option<(usize, u64)> {
        let mut leader = None;
        let mut views = Vec::new();
        for index in (0..3).filter(|index| !self.has_fault(Victim::Member(*index))) {
            let view = self.members[index].leadership()?;
            if view.is_leader {
                leader = Some((index, view.term));
            }
            views.push((view.leader, view.term));
        }
        let has_quorum = views.len() >= 2 && views.iter().all(|view| *view == views[0]);
        if has_quorum { leader } else { None }
    }

    /// Returns the host of the latest leader, and its processes, if it is still running.
    pub fn leader(&self) -> Option<(usize, Leader)> {
        let leader = *self.ledger.leaders().last()?;
        let outer = parent_of(leader.supervisor)?;
        Some((self.contenders.iter().position(|contender| contender.pid == outer)?, leader))
    }

    pub fn inject(&mut self, fault: Fault) {
        match (fault.kind, fault.victim) {
            (Kind::DiskStalled, Victim::Member(index)) => self.members[index].stall_disk(),
            (Kind::MemberCutOff, Victim::Member(index)) => self.network.cut(&format!("m{index}")),
            (Kind::MemberKilled, Victim::Member(index)) => self.members[index].process = None,
            (Kind::HostCutOff, Victim::Host(index)) => self.network.cut(NAMES[index]),
            (Kind::FleetKilled, Victim::Host(index)) => self.hosts[index].daemon = None,
            (Kind::MonitorKilled, Victim::Host(index)) => self.hosts[index].monitor = None,
            (kind, Victim::Leader) => self.kill_in_leader(kind),
            _ => self.process_to_freeze(fault).freeze(),
        }
        self.faults.push(fault);
    }

    /// Ends the fault at this position in `faults`, and returns it.
    pub fn end(&mut self, position: usize) -> Fault {
        let fault = self.faults.remove(position);
        match (fault.kind, fault.victim) {
            (Kind::DiskStalled, Victim::Member(index)) => self.members[index].resume_disk(),
            (Kind::MemberCutOff, Victim::Member(index)) => self.network.heal(&format!("m{index}")),
            (Kind::MemberKilled, Victim::Member(index)) => self.members[index].restart(),
            (Kind::HostCutOff, Victim::Host(index)) => self.network.heal(NAMES[index]),
            (Kind::FleetKilled, Victim::Host(index)) => self.hosts[index].launch(),
            (Kind::MonitorKilled, Victim::Host(index)) => self.hosts[index].restart_monitor(),
            (_, Victim::Leader) => {}
            _ => self.process_to_freeze(fault).thaw(),
        }
        fault
    }

    fn process_to_freeze(&self, fault: Fault) -> &Process {
        let process = match (fault.kind, fault.victim) {
            (Kind::MemberFrozen, Victim::Member(index)) => self.members[index].process.as_ref(),
            (Kind::FleetFrozen, Victim::Host(index)) => self.hosts[index].daemon.as_ref(),
            (Kind::MonitorFrozen, Victim::Host(index)) => {
                self.hosts[index].monitor.as_ref().map(|monitor| &monitor.process)
            }
            _ => None,
        };
        process.expect("a victim has only one fault, so its process runs")
    }

    fn kill_in_leader(&self, kind: Kind) {
        let Some((host, leader)) = self.leader() else { return };
        match kind {
            Kind::CommandKilled => kill_child(leader.script, leader.supervisor),
            Kind::InnerSupervisorKilled => kill_child(leader.supervisor, self.contenders[host].pid),
            _ => self.contenders[host].kill(),
        }
    }

    pub fn print_logs(&self) {
        for host in &self.hosts {
            let log = host.fleet_log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("== {}\n{}", host.name, lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}

fn parent_of(pid: u32) -> Option<u32> {
    stat_field(pid, 4)?.parse().ok()
}

/// Kills a process, but only if it is still the child of `parent`, since its pid may have been reused.
fn kill_child(pid: u32, parent: u32) {
    let Some(pidfd) =
        Pid::from_raw(pid as i32).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok())
    else {
        return;
    };
    if parent_of(pid) == Some(parent) {
        let _ = pidfd_send_signal(pidfd, Signal::KILL);
    }
}
