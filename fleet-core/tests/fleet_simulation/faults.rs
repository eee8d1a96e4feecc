//! The faults that the simulation injects. Each lasts for a while, except those that are a single event.

use crate::{cluster::Condition, world::World};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// This member of etcd is in this condition.
    Member(usize, Condition),
    /// etcd elects a leader, though it has a healthy one.
    Election,
    Compaction,
    EtcdFull,
    /// Nothing gets from this host to etcd, or back.
    CutOff(usize),
    /// Some of the replies to this host are lost, and its requests can be seconds late.
    BadNetwork(usize),
    FleetDown(usize),
    /// This host's `presenced-fleet` is stopped, as by SIGSTOP.
    FleetFrozen(usize),
    MonitorDown(usize),
    MonitorFrozen(usize),
    ContenderKilled(usize),
}

impl Fault {
    /// Draws a fault. etcd's leader and the claim's holder are the likeliest victims.
    pub fn random(world: &World, rng: &mut fastrand::Rng) -> Self {
        let member = if rng.bool() { world.cluster.leader } else { rng.usize(..3) };
        let host = world.leader().filter(|_| rng.bool()).unwrap_or_else(|| rng.usize(..3));
        match rng.u8(..18) {
            0..4 => Self::Member(member, Condition::Stalled),
            4 => Self::Member(member, Condition::Partitioned),
            5 => Self::Member(member, Condition::Down),
            6 => Self::Election,
            7 => Self::Compaction,
            8 => Self::EtcdFull,
            9..11 => Self::CutOff(host),
            11 => Self::BadNetwork(host),
            12 => Self::FleetDown(host),
            13 => Self::FleetFrozen(host),
            14 => Self::MonitorDown(host),
            15 => Self::MonitorFrozen(host),
            _ => Self::ContenderKilled(host),
        }
    }

    /// Returns the host that this fault makes unhealthy.
    pub fn host(self) -> Option<usize> {
        match self {
            Self::CutOff(host)
            | Self::BadNetwork(host)
            | Self::FleetDown(host)
            | Self::FleetFrozen(host)
            | Self::MonitorDown(host)
            | Self::MonitorFrozen(host) => Some(host),
            _ => None,
        }
    }
}
