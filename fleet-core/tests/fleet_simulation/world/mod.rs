//! The simulated world. It keeps the true time, and starts and ends the faults.

mod delivery;
mod processes;

use std::{collections::BTreeMap, time::Duration};

use presenced_fleet_core::{Answer, Config, Engine, Input, Request, RequestId};

use self::delivery::Event;
use crate::{
    cluster::{Cluster, Condition},
    contender::State,
    faults::Fault,
    host::Host,
    judge::Judge,
    monitor::FLEET_UID,
    store::Store,
};

/// How often etcd's timers run, and the processes act.
const TICK: Duration = Duration::from_millis(100);
pub const NAMES: [&str; 3] = ["a", "b", "c"];

/// Draws the rate of a clock. Any two differ by less than the tenth that the manual allows.
pub fn clock_rate(rng: &mut fastrand::Rng) -> f64 {
    0.953 + rng.f64() * 0.094
}

pub struct Setup {
    pub seed: u64,
    pub ttl: Duration,
    pub first_revision: i64,
    /// Whether watches repeat, rewind and lose events.
    pub has_faulty_watches: bool,
    /// Whether each host knows only the member with its own index, and so cannot move away from it.
    pub has_one_member_each: bool,
    /// In how many of 100 ticks an agent starts or dies on a host.
    pub agent_churn: u8,
    /// In how many of 100 ticks a host's contender dies.
    pub contender_churn: u8,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            seed: 0,
            ttl: Duration::from_secs(10),
            first_revision: 1,
            has_faulty_watches: false,
            has_one_member_each: false,
            agent_churn: 1,
            contender_churn: 0,
        }
    }
}

pub struct World {
    pub setup: Setup,
    pub now: Duration,
    pub cluster: Cluster,
    pub hosts: [Host; 3],
    pub judge: Judge,
    pub faults: Vec<Fault>,
    /// Whether the contenders ask for the claim, and agents start and die.
    pub is_busy: bool,
    /// The answers to a scenario's own requests.
    answers: BTreeMap<RequestId, Answer>,
    /// The events to come, by their time and then by the order in which they were scheduled.
    queue: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    is_traced: bool,
    rng: fastrand::Rng,
}

impl World {
    pub fn new(setup: Setup) -> Self {
        let mut rng = fastrand::Rng::with_seed(setup.seed);
        let hosts = std::array::from_fn(|index| {
            let mut members: Vec<_> = (0..3).map(|member| member.to_string()).collect();
            members.rotate_left(index);
            members.truncate(if setup.has_one_member_each { 1 } else { 3 });
            let config = Config {
                host: NAMES[index].into(),
                installation: format!("installation {index}"),
                registration: format!("boot {index}"),
                uid: FLEET_UID,
                ttl: setup.ttl,
                forget_after: setup.ttl * *rng.choice(&[1, 1000]).unwrap(),
                prefix: "/p".to_owned(),
                members,
                highest_revision: 0,
                seed: rng.u64(..),
            };
            Host::new(index, config, clock_rate(&mut rng))
        });
        let store = Store::at(setup.first_revision);
        let mut world = Self {
            now: Duration::ZERO,
            cluster: Cluster::new(store, setup.has_faulty_watches, rng.fork()),
            hosts,
            judge: Judge::default(),
            faults: Vec::new(),
            is_busy: true,
            answers: BTreeMap::new(),
            queue: BTreeMap::new(),
            scheduled: 0,
            is_traced: std::env::var_os("SIMULATION_SEED").is_some(),
            setup,
            rng,
        };
        for host in 0..3 {
            world.start_fleet(host);
        }
        world.schedule(TICK, Event::Tick);
        world
    }

    pub fn trace(&self, text: std::fmt::Arguments) {
        if self.is_traced {
            println!("{:9.3} {text}", self.now.as_secs_f64());
        }
    }

    /// Returns the host whose contender is acting as the leader.
    pub fn leader(&self) -> Option<usize> {
        self.hosts.iter().position(|host| host.contender.leadership(self.now).is_some())
    }

    pub fn run_for(&mut self, period: Duration) {
        let end = self.now + period;
        while let Some(entry) = self.queue.first_entry().filter(|entry| entry.key().0 <= end) {
            self.now = entry.key().0;
            let event = entry.remove();
            self.happen(event);
        }
        self.now = end;
    }

    /// Lets every fault end, and checks that the fleet is then whole again.
    pub fn settle(&mut self) {
        while !self.faults.is_empty() {
            self.run_for(TICK);
        }
        self.run_for(self.setup.ttl * 3);
        self.is_busy = false;
        self.run_for(self.setup.ttl * 2);
        Judge::check_views(self);
    }

    /// Sends a request as a client, and runs until it is answered.
    pub fn ask(&mut self, host: usize, request: Request) -> Answer {
        let id = RequestId(self.hosts[host].next_id().into());
        self.answers.clear();
        self.give(host, Input::Request(id, request));
        loop {
            if let Some(answer) = self.answers.remove(&id) {
                return answer;
            }
            self.run_for(Duration::from_millis(1));
        }
    }

    pub fn restore_etcd(&mut self, backup: Store) {
        let responses = self.cluster.restore(backup, self.now);
        self.send_responses(responses);
    }

    pub fn inject(&mut self, fault: Fault, period: Duration) {
        self.trace(format_args!("{fault:?} for {period:.3?}"));
        self.faults.push(fault);
        self.schedule(period, Event::End(fault));
        match fault {
            Fault::Election => self.cluster.elect(self.now),
            Fault::Compaction => self.cluster.store.compacted = self.cluster.store.revision,
            Fault::ContenderKilled(host) => self.replace_contender(host),
            _ => {}
        }
        self.apply_faults();
    }

    /// Puts everything into the state that the current faults call for.
    fn apply_faults(&mut self) {
        self.judge.note_disturbance(self.now);
        self.cluster.store.is_full = self.faults.contains(&Fault::EtcdFull);
        for index in 0..3 {
            // The first fault of a member decides its condition.
            let condition = self.faults.iter().find_map(|fault| match fault {
                Fault::Member(member, condition) if *member == index => Some(*condition),
                _ => None,
            });
            self.cluster.set_condition(index, condition.unwrap_or(Condition::Healthy));
            let host = &mut self.hosts[index];
            host.monitor.is_down = self.faults.contains(&Fault::MonitorDown(index));
            if host.monitor.is_down {
                host.monitor.stream = None;
            }
            if self.faults.contains(&Fault::FleetDown(index)) {
                self.stop_fleet(index);
            } else if host.engine.is_none() {
                self.start_fleet(index);
            }
            self.run_monitor(index);
        }
        self.run_cluster();
    }

    fn start_fleet(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        host.engine = Some(Engine::new(host.config.clone(), host.clock(self.now)));
        self.give(index, Input::Tick);
    }

    fn stop_fleet(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        host.engine = None;
        host.run += 1;
        host.wake_at = None;
        host.monitor_queue.clear();
        host.newest_stream = RequestId::default();
        self.cluster.close(host.link);
        host.link.number += 1;
        if matches!(host.contender.state, State::Asking(_)) {
            host.contender.state = State::Idle;
        }
    }

    fn schedule(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.queue.insert((self.now + delay, self.scheduled), event);
    }
}
