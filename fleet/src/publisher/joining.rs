//! Taking this host's place in the fleet.

use anyhow::{Result, anyhow, bail, ensure};
use etcd_client::{GetOptions, KeyValue, PutOptions, Txn, TxnOp};
use tokio::time::{Instant, sleep, timeout};

use super::ledger::Ledger;
use crate::{
    etcd::{PATIENCE, RETRY},
    fleet::{CLIENT_PATIENCE, Fleet},
    keys::{FORMAT, Host, Key},
    replica::Versioned,
    steward,
};

/// A time in which this process alone writes the host's keys.
#[derive(Clone, Copy)]
pub struct Term {
    pub lease: i64,
    /// Of the host's lease key. Every write is conditional on it, so none of an earlier term can land.
    pub revision: i64,
}

/// Another host with this name has a lease.
#[derive(Debug)]
pub struct NameTaken(String);

impl std::error::Error for NameTaken {}

impl std::fmt::Display for NameTaken {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "another host is in the fleet as `{}`: give this one another name with --host",
            self.0
        )
    }
}

pub async fn join(fleet: &Fleet) -> Result<(Term, Ledger<'_>)> {
    fleet.catch_up().await?;
    rule_out_namesake(fleet).await?;
    let lease = fleet.lease.confirmed().await?;
    let (txn, host) = entry(fleet, lease)?;
    let reply = fleet.etcd.commit(txn).await?;
    let Some(host) = host else { bail!("an earlier host of this name has been forgotten") };
    ensure!(reply.succeeded(), "this host's keys have changed under it");
    let revision = reply.header().map_or(0, |header| header.revision());
    let late = timeout(CLIENT_PATIENCE, fleet.reach(revision)).await.is_err();
    ensure!(!late, "the watch on etcd is behind");
    fleet.lease.attach(lease);
    let ledger = Ledger::new(&fleet.keys, fleet.host.clone(), host, &fleet.replica.borrow());
    Ok((Term { lease, revision }, ledger))
}

/// A lease under another seat of this installation is a clone's, or is from before a reboot. Only a
/// clone renews it.
async fn rule_out_namesake(fleet: &Fleet) -> Result<()> {
    let Fleet { etcd, keys, identity, host: name, .. } = fleet;
    let (mut least, mut began, mut elections) = (i64::MAX, Instant::now(), None);
    loop {
        // The replica is current as of the journal, which the end of a lease does not write.
        let reply = etcd.get(keys.name(Key::Lease(name)), GetOptions::new(), PATIENCE).await?;
        let is_anothers = |key: &&KeyValue| key.value() != identity.seat.as_bytes();
        let Some(other) = reply.kvs().first().filter(is_anothers) else { return Ok(()) };
        let member = etcd.member();
        let mut leases = member.client.lease_client();
        let lease = etcd.ask(&member, PATIENCE, leases.time_to_live(other.lease(), None)).await?;
        // A new leader of etcd starts every lease afresh.
        let count = lease.header().map(|header| header.raft_term());
        if std::mem::replace(&mut elections, count) != count {
            (least, began) = (i64::MAX, Instant::now());
        }
        let is_overdue = lease.ttl() > 0 && began.elapsed().as_secs() as i64 > lease.granted_ttl();
        let is_ours = |host: &Versioned<Host>| host.value.installation == identity.installation;
        if lease.ttl() > least
            || is_overdue
            || !fleet.replica.borrow().hosts.get(name).is_some_and(is_ours)
        {
            return Err(NameTaken(name.to_string()).into());
        }
        least = lease.ttl();
        fleet.obstacle.raise(&anyhow!("waiting for the lease of this host's last boot to lapse"));
        sleep(RETRY).await;
    }
}

/// The transaction that joins, with the host's record. With none, it clears the way first.
fn entry(fleet: &Fleet, lease: i64) -> Result<(Txn, Option<Host>)> {
    let (Fleet { keys, identity, host: name, .. }, replica) = (fleet, fleet.replica.borrow());
    let (seat, known) = (replica.leases.get(name), replica.hosts.get(name));
    ensure!(seat.is_none_or(|seat| seat.value == identity.seat), "the watch on etcd is behind");
    // Its sessions may be alive on another machine, so they are forgotten and not ended.
    if let Some(other) = known.filter(|host| host.value.installation != identity.installation) {
        ensure!(other.value.lost.is_some(), "waiting for an earlier host of this name to be lost");
        return Ok((steward::next_step(keys, &replica, name, other), None));
    }
    let host = known.map(|host| host.value.clone()).unwrap_or_else(|| Host {
        installation: identity.installation.clone(),
        cursor: None,
        registries: Vec::new(),
        lost: None,
    });
    let leased = Some(PutOptions::new().with_lease(lease));
    let txn = Txn::new()
        .when([
            keys.is_at(Key::Lease(name), seat.map_or(0, |seat| seat.revision)),
            keys.is_at(Key::Host(name), known.map_or(0, |host| host.revision)),
        ])
        .and_then([
            TxnOp::put(keys.name(Key::Format), FORMAT, None),
            TxnOp::put(keys.name(Key::Lease(name)), &*identity.seat, leased),
            keys.put(Key::Host(name), &host),
            keys.log(String::new()),
        ]);
    Ok((txn, Some(host)))
}
