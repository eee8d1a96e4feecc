//! The simulation's driver. It keeps the true time, carries messages with random delays, and starts and
//! ends the faults.

use std::{collections::BTreeMap, time::Duration};

use presenced_fleet_core::{
    Action, Answer, Config, Engine, Input, Request, RequestId, etcd, monitor,
};

use crate::{
    cluster::{Call, Cluster, Condition, Link, Response},
    contender::{Leadership, State},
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

enum Event {
    Tick,
    Wake { host: usize, run: u64 },
    ToEtcd(Call),
    FromEtcd(Response),
    ToMonitor { host: usize, run: u64, id: RequestId, request: monitor::Request },
    FromMonitor { host: usize, run: u64, id: RequestId, reply: monitor::Reply },
    End(Fault),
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

    fn replace_contender(&mut self, host: usize) {
        if let Some(id) = self.hosts[host].replace_contender() {
            self.give(host, Input::Cancel(id));
        }
        self.run_monitor(host);
    }

    fn schedule(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.queue.insert((self.now + delay, self.scheduled), event);
    }

    fn short_delay(&mut self) -> Duration {
        Duration::from_micros(self.rng.u64(50..5000))
    }

    fn happen(&mut self, event: Event) {
        let receiver = match &event {
            Event::Wake { host, .. } | Event::FromMonitor { host, .. } => Some(*host),
            Event::FromEtcd((link, ..)) => Some(link.host),
            _ => None,
        };
        if receiver.is_some_and(|host| self.faults.contains(&Fault::FleetFrozen(host))) {
            return self.schedule(TICK, event);
        }
        match event {
            Event::Tick => {
                self.run_cluster();
                for host in 0..3 {
                    self.run_processes(host);
                }
                Judge::check_tick(self);
                self.schedule(TICK, Event::Tick);
            }
            Event::Wake { host, run } if run == self.hosts[host].run => {
                if self.hosts[host].wake_at.take_if(|time| *time <= self.now).is_some() {
                    self.give(host, Input::Tick);
                }
            }
            Event::ToEtcd(call) => {
                // TCP delivers a request once the network is back, even if its sender has moved on.
                if self.faults.contains(&Fault::CutOff(call.link.host)) {
                    return self.schedule(self.setup.ttl / 4, Event::ToEtcd(call));
                }
                let is_stale = call.link != self.hosts[call.link.host].link;
                if !(is_stale && matches!(call.request, etcd::Request::NextChanges)) {
                    self.cluster.submit(call);
                    self.run_cluster();
                }
            }
            Event::FromEtcd((link, id, result)) if link == self.hosts[link.host].link => {
                if self.faults.contains(&Fault::CutOff(link.host)) {
                    return self.schedule(TICK, Event::FromEtcd((link, id, result)));
                }
                self.give(link.host, Input::Etcd(id, result));
            }
            Event::ToMonitor { host, run, id, request } if run == self.hosts[host].run => {
                self.hosts[host].monitor_queue.push((id, request));
                self.run_monitor(host);
            }
            Event::FromMonitor { host, run, id, reply } if run == self.hosts[host].run => {
                self.give(host, Input::Monitor(id, reply));
            }
            Event::End(fault) => {
                self.trace(format_args!("end of {fault:?}"));
                let position = self.faults.iter().position(|other| *other == fault);
                self.faults.remove(position.unwrap());
                self.apply_faults();
            }
            // The program or the connection that this was for has gone.
            _ => {}
        }
    }

    fn run_cluster(&mut self) {
        let responses = self.cluster.run(self.now);
        self.send_responses(responses);
    }

    fn send_responses(&mut self, responses: Vec<Response>) {
        for (link, id, mut result) in responses {
            if self.faults.contains(&Fault::BadNetwork(link.host)) && self.rng.u8(..5) == 0 {
                // A reply can be lost only together with its connection.
                result = Err(etcd::Failure::Unreachable("Connection reset".to_owned()));
            }
            let delay = self.short_delay();
            self.schedule(delay, Event::FromEtcd((link, id, result)));
        }
    }

    fn run_monitor(&mut self, index: usize) {
        if self.faults.contains(&Fault::MonitorFrozen(index)) {
            return;
        }
        let wall = self.hosts[index].clock(self.now).wall;
        self.hosts[index].monitor.notice_deaths(wall);
        // The requests for events come last, since the others can make events.
        let mut queue = std::mem::take(&mut self.hosts[index].monitor_queue);
        queue.sort_by_key(|(_, request)| matches!(request, monitor::Request::NextEvents));
        let newest_stream = self.hosts[index].newest_stream;
        for (id, request) in queue {
            let is_for_stream =
                matches!(request, monitor::Request::Follow { .. } | monitor::Request::NextEvents);
            if is_for_stream && id < newest_stream {
                continue;
            }
            let host = &mut self.hosts[index];
            let Some(reply) = host.monitor.serve(&request, wall) else {
                host.monitor_queue.push((id, request));
                continue;
            };
            let event = Event::FromMonitor { host: index, run: host.run, id, reply };
            let delay = self.short_delay();
            self.schedule(delay, event);
        }
    }

    /// Lets the contender act, and starts or kills an agent now and then.
    fn run_processes(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        if self.is_busy && !host.monitor.is_down && self.rng.u8(..100) < self.setup.agent_churn {
            match self.rng.choice(host.agents()) {
                Some(pid) if self.rng.bool() || host.agents().len() > 3 => host.kill(pid),
                _ => _ = host.start_agent(self.now),
            }
            self.run_monitor(index);
        }
        if self.is_busy && self.rng.u8(..100) < self.setup.contender_churn {
            self.replace_contender(index);
        }
        let host = &mut self.hosts[index];
        let can_ask = host.engine.is_some() && !self.faults.contains(&Fault::FleetFrozen(index));
        match &host.contender.state {
            State::Leading(leadership) if leadership.ends_at() <= self.now => {
                // One that was told of its loss need not exit for the claim to pass on.
                if leadership.told_at.is_some() && self.rng.bool() {
                    host.contender.state = State::Idle;
                } else {
                    self.replace_contender(index);
                }
            }
            State::Leading(_) if can_ask => self.give(index, Input::Tick),
            State::Idle if can_ask && self.is_busy => {
                let id = RequestId(host.next_id().into());
                host.contender.state = State::Asking(id);
                let request = host.claim_request();
                self.give(index, Input::Request(id, request));
            }
            _ => {}
        }
    }

    /// Gives a host's engine an input, and carries out its actions.
    fn give(&mut self, index: usize, input: Input) {
        let host = &mut self.hosts[index];
        let clock = host.clock(self.now);
        let Some(engine) = &mut host.engine else { return };
        engine.handle(input, clock);
        if let State::Leading(leadership) = &mut host.contender.state {
            leadership.look_up(engine, host.rate, self.now);
        }
        let actions: Vec<_> = std::iter::from_fn(|| engine.next_action()).collect();
        if let Some(deadline) = engine.next_deadline() {
            let delay = (deadline - clock.uptime).min(self.setup.ttl).div_f64(host.rate);
            let delay = delay + Duration::from_micros(1);
            if host.wake_at.is_none_or(|time| self.now + delay < time) {
                host.wake_at = Some(self.now + delay);
                let event = Event::Wake { host: index, run: host.run };
                self.schedule(delay, event);
            }
        }
        for action in actions {
            self.carry_out(index, action);
        }
    }

    fn carry_out(&mut self, index: usize, action: Action) {
        let mut delay = self.short_delay();
        let host = &mut self.hosts[index];
        match action {
            Action::Connect(member) => {
                self.cluster.close(host.link);
                let number = host.link.number + 1;
                host.link = Link { host: index, number, member: member.parse().unwrap() };
                self.trace(format_args!("host {index} connects to member {member}"));
            }
            Action::Etcd(id, request) => {
                match request {
                    etcd::Request::KeepAlive { .. } => host.renewals += 1,
                    etcd::Request::NextChanges => {}
                    _ => host.other_requests += 1,
                }
                if self.faults.contains(&Fault::BadNetwork(index)) && self.rng.u8(..5) == 0 {
                    delay = self.setup.ttl.mul_f64(self.rng.f64());
                }
                let call = Call { link: host.link, id, request };
                self.schedule(delay, Event::ToEtcd(call));
            }
            Action::Monitor(id, request) => {
                if matches!(request, monitor::Request::Follow { .. }) {
                    host.newest_stream = id;
                }
                let event = Event::ToMonitor { host: index, run: host.run, id, request };
                self.schedule(delay, event);
            }
            Action::Answer(id, answer) => self.take_answer(index, id, answer),
            Action::StoreRevision(revision) => host.config.highest_revision = revision,
            Action::Exit(reason) => {
                panic!("seed {}: host {index} exits: {reason}", self.setup.seed)
            }
        }
    }

    fn take_answer(&mut self, index: usize, id: RequestId, answer: Answer) {
        let host = &mut self.hosts[index];
        if !matches!(host.contender.state, State::Asking(asked) if asked == id) {
            self.answers.insert(id, answer);
            return;
        }
        host.contender.state = State::Idle;
        match answer {
            Ok(grant) => {
                let grant = grant.unwrap();
                let leadership = Leadership {
                    key: grant.claim.row().key(),
                    promised_until: self.now + grant.held_for.div_f64(host.rate),
                    told_at: None,
                };
                Judge::check_grant(self, index, leadership.key.generation);
                self.hosts[index].contender.state = State::Leading(leadership);
            }
            Err(refusal) => host.contender.last_refusal = Some(refusal),
        }
    }
}
