//! Checks the fleet against the truth, which it takes from the models and never from an engine.

use std::{collections::BTreeSet, time::Duration};

use presenced_api::{FLEET, LOCAL, State};

use crate::{
    faults::Fault,
    world::{NAMES, World},
};

#[derive(Default)]
pub struct Judge {
    pub grants: u64,
    pub last_token: u64,
    /// Since when a healthy contender has been kept waiting for no good reason.
    waiting_since: Duration,
    /// Set this where the manual says that the fleet refuses to grant.
    pub excuses_refusals: bool,
}

#[track_caller]
fn require(world: &World, condition: bool, failure: std::fmt::Arguments) {
    let World { setup, now, faults, .. } = world;
    assert!(condition, "seed {}, at {now:.3?}, with {faults:?}: {failure}", setup.seed);
}

impl Judge {
    /// Notes that a fault has begun or ended, which may take another failover to get over.
    pub fn note_disturbance(&mut self, now: Duration) {
        self.waiting_since = now;
    }

    pub fn check_grant(world: &mut World, host: usize, token: u64) {
        world.trace(format_args!("host {host} leads, with token {token}"));
        let other = world.leader();
        require(world, other.is_none(), format_args!("two leaders: on hosts {other:?} and {host}"));
        let last = world.judge.last_token;
        require(world, token > last, format_args!("the token has gone from {last} to {token}"));
        world.judge.last_token = token;
        world.judge.grants += 1;
    }

    pub fn check_tick(world: &mut World) {
        Self::check_that_one_leads(world);
        // An ended session stays in a replica for minutes, so once a second is often enough.
        if world.now.subsec_nanos() == 0 {
            Self::check_the_living(world);
        }
    }

    /// A healthy contender must lead within two leases of etcd having a stable leader.
    fn check_that_one_leads(world: &mut World) {
        let is_healthy = |host: usize| {
            let mut members = world.hosts[host].config.members.iter();
            !world.faults.iter().any(|fault| fault.host() == Some(host))
                && members.any(|member| world.cluster.is_usable(member.parse().unwrap()))
        };
        // A host on a bad network can keep its lease, and yet be slow to publish a death or a loss.
        let is_excused = |fault: &Fault| matches!(fault, Fault::EtcdFull | Fault::BadNetwork(_));
        let is_owed = world.is_busy
            && !world.judge.excuses_refusals
            && (0..3).any(is_healthy)
            && !world.faults.iter().any(is_excused);
        if world.leader().is_some() || !is_owed {
            world.judge.waiting_since = world.now;
        }
        let waited = world.now - world.judge.waiting_since.max(world.cluster.stable_since);
        let is_in_time = waited <= world.setup.ttl * 2;
        require(world, is_in_time, format_args!("nobody has led for {waited:.3?}"));
    }

    /// No host may show a living agent as dead.
    fn check_the_living(world: &World) {
        for engine in world.hosts.iter().filter_map(|host| host.engine.as_ref()) {
            for row in engine.replica().table.rows(None) {
                if !row.has_ended() || *row.session.registry == *FLEET {
                    continue;
                }
                let owner =
                    &world.hosts[NAMES.iter().position(|name| **name == *row.host).unwrap()];
                let is_alive = owner.monitor.processes.contains(&row.session.pid.unwrap());
                require(
                    world,
                    !is_alive,
                    format_args!("{} is alive, and shown dead", row.session.id),
                );
            }
        }
    }

    /// Once all faults are over, every host must show exactly the sessions that live, and must have
    /// told of no ending twice.
    pub fn check_views(world: &World) {
        let mut truth = BTreeSet::new();
        for (index, host) in world.hosts.iter().enumerate() {
            for view in host.monitor.living() {
                let registry = if *view.registry == *LOCAL { FLEET } else { &*view.registry };
                truth.insert((
                    NAMES[index].to_owned(),
                    registry.to_owned(),
                    view.pid,
                    State::Alive,
                ));
            }
        }
        for (index, host) in world.hosts.iter().enumerate() {
            let replica = host.engine().replica();
            let mut shown = BTreeSet::new();
            for row in replica.table.rows(None).filter(|row| !row.has_ended()) {
                let view = replica.view(row);
                shown.insert((
                    row.host.to_string(),
                    view.registry.to_string(),
                    view.pid,
                    view.state,
                ));
            }
            require(
                world,
                shown == truth,
                format_args!("host {index} shows {shown:?}, not {truth:?}"),
            );
            let health = host.engine().health();
            require(world, host.engine().is_ready(), format_args!("host {index} has {health:?}"));

            let mut ended = BTreeSet::new();
            for (_, line) in replica.history.after(0) {
                let event: serde_json::Value = serde_json::from_str(line).unwrap();
                if event["type"] == "dead" || event["type"] == "withdrawn" {
                    let session =
                        format!("{} {} {}", event["host"], event["id"], event["generation"]);
                    require(world, ended.insert(session), format_args!("it ends twice: {line}"));
                }
            }
        }
    }
}
