//! One simulated host: its clock, its engine, its monitor and its processes.

use std::time::Duration;

use presenced_api::{
    Time,
    request::{ClaimBody, Proxy},
};
use presenced_fleet_core::{Config, Engine, Now, Request, RequestId, monitor};

use crate::{
    cluster::Link,
    contender::{Contender, State},
    monitor::{Monitor, USER},
};

pub struct Host {
    pub config: Config,
    /// How fast its clock runs.
    pub rate: f64,
    /// This is `None` while `presenced-fleet` is down.
    pub engine: Option<Engine>,
    /// How often `presenced-fleet` has been started. A reply to an earlier run is dropped.
    pub run: u64,
    pub link: Link,
    /// When the engine's next `Tick` is scheduled.
    pub wake_at: Option<Duration>,
    pub monitor: Monitor,
    /// The requests that the monitor has received and not answered.
    pub monitor_queue: Vec<(RequestId, monitor::Request)>,
    /// The request that last opened a stream of events. Earlier requests for a stream get no reply.
    pub newest_stream: RequestId,
    pub contender: Contender,
    last_id: u32,
    /// How many requests it has sent to etcd that were renewals, and how many others.
    pub renewals: u64,
    pub other_requests: u64,
}

impl Host {
    pub fn new(index: usize, config: Config, rate: f64) -> Self {
        let mut host = Self {
            config,
            rate,
            engine: None,
            run: 0,
            link: Link { host: index, number: 0, member: 0 },
            wake_at: None,
            monitor: Monitor::default(),
            monitor_queue: Vec::new(),
            newest_stream: RequestId::default(),
            contender: Contender::new(0),
            last_id: 0,
            renewals: 0,
            other_requests: 0,
        };
        host.contender = Contender::new(host.start_process());
        host
    }

    /// Returns what this host's clocks show at the true time `now`.
    pub fn clock(&self, now: Duration) -> Now {
        let uptime = now.mul_f64(self.rate);
        let wall = jiff::Timestamp::from_second(1_800_000_000).unwrap() + uptime;
        Now { uptime, wall: Time::from(wall) }
    }

    pub fn engine(&self) -> &Engine {
        self.engine.as_ref().expect("presenced-fleet is down")
    }

    pub fn next_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    fn start_process(&mut self) -> u32 {
        let pid = self.next_id();
        self.monitor.processes.push(pid);
        pid
    }

    pub fn kill(&mut self, pid: u32) {
        self.monitor.processes.retain(|other| *other != pid);
    }

    /// Kills the contender, and starts another. Returns the request that it leaves unanswered.
    pub fn replace_contender(&mut self) -> Option<RequestId> {
        self.kill(self.contender.pid);
        let next = Contender::new(self.start_process());
        match std::mem::replace(&mut self.contender, next).state {
            State::Asking(id) => Some(id),
            _ => None,
        }
    }

    pub fn claim_request(&self) -> Request {
        let proxy = Some(Proxy { uid: USER, pid: self.contender.pid });
        Request::Claim {
            uid: USER,
            id: "job".into(),
            body: ClaimBody { proxy, ..ClaimBody::default() }.into(),
        }
    }

    /// Starts a process that has an ordinary session, and returns its pid.
    pub fn start_agent(&mut self, now: Duration) -> u32 {
        let pid = self.start_process();
        let wall = self.clock(now).wall;
        self.monitor.announce("reg", &format!("agent{pid}"), USER, pid, wall);
        pid
    }

    /// Returns the pids of the ordinary sessions' owners that still run.
    pub fn agents(&self) -> Vec<u32> {
        let owners = self.monitor.living().filter(|view| *view.registry == *"reg");
        owners
            .filter_map(|view| view.pid)
            .filter(|pid| self.monitor.processes.contains(pid))
            .collect()
    }
}
