//! Carries the messages between the engines, etcd and the monitors, with random delays.

use std::time::Duration;

use presenced_fleet_core::{Action, Input, RequestId, etcd, monitor};

use super::{TICK, World};
use crate::{
    cluster::{Call, Link, Response},
    contender::State,
    faults::Fault,
    judge::Judge,
};

pub enum Event {
    Tick,
    Wake { host: usize, run: u64 },
    ToEtcd(Call),
    FromEtcd(Response),
    ToMonitor { host: usize, run: u64, id: RequestId, request: monitor::Request },
    FromMonitor { host: usize, run: u64, id: RequestId, reply: monitor::Reply },
    End(Fault),
}

impl World {
    fn short_delay(&mut self) -> Duration {
        Duration::from_micros(self.rng.u64(50..5000))
    }

    pub(super) fn happen(&mut self, event: Event) {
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
                let is_due = self.hosts[host].wake_at.take_if(|time| *time <= self.now).is_some();
                if is_due {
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

    pub(super) fn run_cluster(&mut self) {
        let responses = self.cluster.run(self.now);
        self.send_responses(responses);
    }

    pub(super) fn send_responses(&mut self, responses: Vec<Response>) {
        for (link, id, mut result) in responses {
            if self.faults.contains(&Fault::BadNetwork(link.host)) && self.rng.u8(..5) == 0 {
                // A reply can be lost only together with its connection.
                result = Err(etcd::Failure::Unreachable("Connection reset".to_owned()));
            }
            let delay = self.short_delay();
            self.schedule(delay, Event::FromEtcd((link, id, result)));
        }
    }

    pub(super) fn run_monitor(&mut self, index: usize) {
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

    /// Gives a host's engine an input, and carries out its actions.
    pub(super) fn give(&mut self, index: usize, input: Input) {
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
}
