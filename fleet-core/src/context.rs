//! What every part of the engine is lent when it runs: the settings, the time, and the ways out to
//! etcd and to the monitor.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use crate::{
    clock::{Clock, Now},
    config::Config,
    connection::{Connection, EtcdReply},
    etcd::{Request, Txn},
    keys::Keys,
    messages::Action,
    monitor_link::MonitorLink,
    problem::Problem,
};

pub struct Context {
    pub config: Arc<Config>,
    pub keys: Keys,
    pub clock: Clock,
    pub rng: fastrand::Rng,
    pub etcd: Connection,
    pub monitor: MonitorLink,
    /// Why this host is not publishing its sessions. The publisher clears it once it has caught up.
    pub obstacle: Problem,
    /// The actions that are neither for etcd nor for the monitor.
    pub actions: VecDeque<Action>,
}

impl Context {
    pub fn new(config: Config, now: Now) -> Self {
        Self {
            keys: Keys::new(&config.prefix),
            clock: Clock::new(now),
            rng: fastrand::Rng::with_seed(config.seed),
            etcd: Connection::new(config.members.clone()),
            monitor: MonitorLink::default(),
            obstacle: Problem::initially("it has yet to join"),
            actions: VecDeque::new(),
            config: config.into(),
        }
    }

    /// Returns the time that is this much later than now.
    pub fn after(&self, delay: Duration) -> Duration {
        self.clock.now() + delay
    }

    /// Sends a request that a healthy member answers in milliseconds.
    pub fn ask_etcd(&mut self, request: Request) -> EtcdReply {
        self.etcd.send(request, self.clock.now(), Some(self.config.request_timeout()))
    }

    pub fn commit(&mut self, txn: Txn) -> EtcdReply {
        self.ask_etcd(Request::Txn(txn))
    }
}
