//! Marking a host that has no lease as lost, ending its claims, and at last forgetting it.
//!
//! Every host is ready to. Each step is conditional on the host's keys, so only one takes effect.

use std::{collections::HashMap, sync::Arc, time::Duration};

use etcd_client::{DeleteOptions, Txn, TxnOp};
use presenced_api::Time;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    etcd::Refused,
    event,
    fleet::Fleet,
    keys::{Host, Key, Keys, TXN_BYTES, TXN_WRITES},
    lease::GRACE,
    replica::{Replica, Versioned},
};

const ROUND: Duration = Duration::from_millis(100);
/// Between the turns of hosts, so that they do not all try at once.
const STAGGER: Duration = Duration::from_millis(250);
const LAST_TURN: usize = 8;

pub async fn run(fleet: &Fleet) {
    // When each was first seen with no lease, and the revision that its key had then.
    let mut absent: HashMap<Arc<str>, (Instant, i64)> = HashMap::new();
    loop {
        fleet.replica.send_if_modified(|replica| {
            replica.table.expire();
            false
        });
        let (steps, rest) = plan(fleet, &fleet.replica.borrow(), &mut absent);
        let mut refusal = None;
        for step in steps {
            // After any failure, the next round plans again.
            let error = fleet.etcd.commit(step).await.err();
            refusal = error.filter(anyhow::Error::is::<Refused>).or(refusal);
        }
        match refusal {
            Some(error) => fleet.unmarked.raise(&error.context("cannot mark a host as lost")),
            None => _ = fleet.unmarked.withdraw(),
        }
        sleep(ROUND).await;
        let mut changes = fleet.replica.subscribe();
        let count = absent.len();
        let has_changed = |r: &Replica| r.hosts.len().saturating_sub(r.leases.len()) != count;
        let _ = tokio::time::timeout(rest, changes.wait_for(has_changed)).await;
    }
}

/// The steps that are due, and how long it is until the next.
fn plan(
    fleet: &Fleet,
    replica: &Replica,
    absent: &mut HashMap<Arc<str>, (Instant, i64)>,
) -> (Vec<Txn>, Duration) {
    let earlier = std::mem::take(absent);
    let turn = replica.leases.keys().take(LAST_TURN).take_while(|name| **name < fleet.host).count();
    let (delay, mut rest, mut steps) = (STAGGER * turn as u32, GRACE, Vec::new());
    for (name, host) in replica.hosts.iter().filter(|(name, _)| !replica.leases.contains_key(*name))
    {
        let is_same_absence =
            |(_, at): &&(Instant, i64)| *at == host.revision || host.value.lost.is_some();
        let since = earlier
            .get(name)
            .filter(is_same_absence)
            .map_or_else(Instant::now, |(since, _)| *since);
        absent.insert(name.clone(), (since, host.revision));
        let left = match host.value.lost.filter(|_| replica.claims_of(name).next().is_none()) {
            None => (GRACE + delay).saturating_sub(since.elapsed()),
            Some(lost) => (fleet.forget_after + delay)
                .saturating_sub(lost.age())
                .max(GRACE.saturating_sub(since.elapsed())),
        };
        rest = rest.min(left);
        steps.extend(left.is_zero().then(|| next_step(&fleet.keys, replica, name, host)));
    }
    (steps, rest)
}

/// For a host with no lease: it loses its claims, some at a time, and after that is forgotten.
pub fn next_step(keys: &Keys, replica: &Replica, name: &str, host: &Versioned<Host>) -> Txn {
    let (now, mut writes, mut events) = (Time::now(), Vec::new(), String::new());
    for claim in replica.claims_of(name).take(TXN_WRITES) {
        if events.len() < TXN_BYTES {
            writes.push(keys.delete(claim.key()));
            events += &claim.loss();
        }
    }
    if host.value.lost.is_some() && writes.is_empty() {
        events += &event::of_host("forgotten", now, name, json!({}));
        writes
            .push(TxnOp::delete(keys.sessions_of(name), Some(DeleteOptions::new().with_prefix())));
        writes.push(keys.delete(Key::Host(name)));
    } else {
        events.extend(
            host.value.lost.is_none().then(|| event::of_host("unreachable", now, name, json!({}))),
        );
        writes.push(keys.put(
            Key::Host(name),
            &Host { lost: host.value.lost.or(Some(now)), ..host.value.clone() },
        ));
    }
    writes.push(keys.log(events));
    Txn::new()
        .when([keys.is_at(Key::Lease(name), 0), keys.is_at(Key::Host(name), host.revision)])
        .and_then(writes)
}
