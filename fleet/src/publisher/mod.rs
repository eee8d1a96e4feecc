//! Copying the monitor's events and sessions to etcd.
//!
//! Each transaction also moves the host's cursor. After any failure the publisher joins again and
//! goes on from the cursor that etcd has, so no event is published twice, and none is left out.

mod claims;
mod joining;
mod ledger;

use std::{collections::HashMap, convert::Infallible, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use etcd_client::{Compare, Txn};
use futures_util::FutureExt;
use presenced_api::Outline;
use serde_json::json;
use tokio::{
    sync::mpsc::Receiver,
    time::{Instant, MissedTickBehavior, interval, sleep, timeout},
};

pub use self::claims::{Answer, CLAIM_LIMIT, Order};
use self::{
    joining::{NameTaken, Term},
    ledger::Ledger,
};
use crate::{
    etcd::RETRY,
    fleet::{CLIENT_PATIENCE, Fleet},
    keys::Key,
    monitor::Feed,
    replica::Replica,
};

/// Between questions to the monitor, which show that it answers and whether it has edits.
const POLL: Duration = Duration::from_millis(500);

struct Publisher<'a> {
    fleet: &'a Fleet,
    term: Term,
    ledger: Ledger<'a>,
    feed: Option<Feed>,
    /// The monitor's count of edits when its sessions were last listed. `None` if a listing is due.
    edits: Option<u64>,
    /// When etcd was last brought closer to the monitor, or was found to have all.
    progressed: &'a mut Instant,
}

/// Returns only if another host has this one's name.
pub async fn run(fleet: &Fleet, mut orders: Receiver<Order>) -> anyhow::Error {
    let (mut progressed, mut failed) = (Instant::now(), None::<Instant>);
    loop {
        let Err(error) = serve_term(fleet, &mut orders, &mut progressed).await;
        if error.is::<NameTaken>() {
            return error;
        }
        if fleet.lease.cut_off().is_none() {
            fleet.obstacle.raise(&error);
        }
        // No death on this host would reach the others, so it must not vouch for its sessions.
        if progressed.elapsed() >= fleet.lease.ttl && fleet.lease.give_up(&fleet.etcd).await {
            // To join again at once would keep it from being marked.
            let is_lost = |replica: &Replica| {
                replica.lost_since(&fleet.host).is_some()
                    && replica.claims_of(&fleet.host).next().is_none()
            };
            let _ = timeout(fleet.lease.ttl + CLIENT_PATIENCE, fleet.until(is_lost)).await;
            progressed = Instant::now();
        }
        if failed.replace(Instant::now()).is_some_and(|earlier| earlier.elapsed() < 2 * RETRY) {
            sleep(RETRY).await;
        }
    }
}

async fn outline(fleet: &Fleet) -> Result<Outline> {
    let outline = fleet.monitor.outline().await?;
    fleet.observers.lock().clone_from(&outline.observers);
    Ok(outline)
}

async fn serve_term(
    fleet: &Fleet,
    orders: &mut Receiver<Order>,
    progressed: &mut Instant,
) -> Result<Infallible> {
    outline(fleet).await?;
    let (term, ledger) = joining::join(fleet).await?;
    let mut publisher = Publisher { fleet, term, ledger, feed: None, edits: None, progressed };
    let is_unseated = |replica: &Replica| {
        replica.leases.get(&fleet.host).is_none_or(|seat| seat.revision != term.revision)
    };
    tokio::select! {
        biased;
        () = fleet.until(is_unseated) => {
            fleet.lease.doubt();
            bail!("this host's lease has gone")
        }
        () = fleet.lease.detached(term.lease) => bail!("this host's lease may have lapsed"),
        failed = publisher.publish(orders) => failed,
    }
}

impl Publisher<'_> {
    async fn publish(&mut self, orders: &mut Receiver<Order>) -> Result<Infallible> {
        let fleet = self.fleet;
        self.end_told_claims().await?;
        self.refresh(outline(fleet).await?).await?;
        // Only now, or the sessions that died meanwhile would seem alive for a moment.
        if self.ledger.host.lost.take().is_some() {
            self.ledger.say("reachable", json!({}));
        }
        self.flush(true).await?;
        if fleet.obstacle.withdraw() {
            log::info!("this host is in the fleet, as {}", fleet.host);
        }
        let mut poll = interval(POLL);
        poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let feed = self.feed.as_mut().context("the monitor has no stream of events")?;
            tokio::select! {
                line = feed.next() => self.absorb_all(line?).await?,
                Some(order) = orders.recv() => {
                    self.absorb_ready().await?;
                    self.serve(order).await?;
                }
                _ = poll.tick() => {
                    self.refresh(outline(fleet).await?).await?;
                    *self.progressed = Instant::now();
                }
            }
        }
    }

    async fn end_told_claims(&mut self) -> Result<()> {
        let claims = self.ledger.claims.values();
        let told: Vec<_> =
            claims.filter(|claim| self.fleet.replica.borrow().has_ended(claim)).cloned().collect();
        for claim in told {
            self.ledger.lose(&claim);
            self.flush_if_full().await?;
        }
        Ok(())
    }

    fn absorb(&mut self, line: &[u8]) -> Result<()> {
        if self.ledger.absorb(line)?.r#type == "gap" {
            self.edits = None;
        }
        Ok(())
    }

    async fn absorb_all(&mut self, first: Vec<u8>) -> Result<()> {
        self.absorb(&first)?;
        self.absorb_ready().await
    }

    /// Publishes the events that have arrived, as many as fit one transaction.
    async fn absorb_ready(&mut self) -> Result<()> {
        while !self.ledger.is_full() {
            // The connection's task must get its turn to bring more.
            let mut line = self.ready_line();
            if line.is_none() {
                tokio::task::yield_now().await;
                line = self.ready_line();
            }
            let Some(line) = line else { break };
            self.absorb(&line?)?;
        }
        self.flush(false).await
    }

    fn ready_line(&mut self) -> Option<Result<Vec<u8>>> {
        self.feed.as_mut()?.next().now_or_never()
    }

    async fn absorb_until(&mut self, seq: u64) -> Result<()> {
        while let Some(feed) = self.feed.as_mut().filter(|_| self.ledger.host.cursor < Some(seq)) {
            let line = timeout(self.fleet.lease.ttl, feed.next()).await;
            self.absorb(&line.context("the monitor's stream of events has stalled")??)?;
            self.flush_if_full().await?;
        }
        Ok(())
    }

    async fn refresh(&mut self, outline: Outline) -> Result<()> {
        let has_changed = self.ledger.host.registries != outline.registries;
        self.ledger.host.registries = outline.registries;
        if self.edits != Some(outline.edits) {
            self.reconcile().await?;
            self.edits = Some(outline.edits);
        }
        self.flush(has_changed).await
    }

    /// Takes in the events up to a listing, and then whatever else the listing shows.
    async fn reconcile(&mut self) -> Result<()> {
        let (monitor, cursor) = (&self.fleet.monitor, self.ledger.host.cursor);
        let living = monitor.living().await?;
        self.feed = match cursor.filter(|cursor| *cursor <= living.seq) {
            Some(cursor) => monitor.follow(cursor).await?,
            None => None,
        };
        if self.feed.is_none() {
            cursor.into_iter().for_each(|_| self.ledger.say("gap", json!({ "lost": null })));
            (self.feed, self.ledger.host.cursor) =
                (monitor.follow(living.seq).await?, Some(living.seq));
        }
        self.absorb_until(living.seq).await?;

        let missing = self.ledger.missing_from(&living.sessions);
        let dead = if missing.is_empty() { Vec::new() } else { monitor.dead().await?.sessions };
        let mut dead: HashMap<_, _> =
            dead.into_iter().map(|view| ((view.generation, view.id.clone()), view)).collect();
        let ended = missing
            .into_iter()
            .map(|view| dead.remove(&(view.generation, view.id.clone())).unwrap_or(view));
        for session in ended.chain(living.sessions) {
            let (id, generation) = (session.id.clone(), session.generation);
            if !self.ledger.correct(session) {
                monitor.release(&id, generation).await?;
            }
            self.flush_if_full().await?;
        }
        Ok(())
    }

    fn is_in_term(&self) -> Compare {
        self.fleet.keys.is_at(Key::Lease(&self.fleet.host), self.term.revision)
    }

    async fn flush_if_full(&mut self) -> Result<()> {
        if self.ledger.is_full() { self.flush(false).await } else { Ok(()) }
    }

    async fn flush(&mut self, even_if_none: bool) -> Result<()> {
        let Some(writes) = self.ledger.take_writes(even_if_none) else { return Ok(()) };
        let reply =
            self.fleet.etcd.commit(Txn::new().when([self.is_in_term()]).and_then(writes)).await?;
        ensure!(reply.succeeded(), "this host's lease has gone");
        *self.progressed = Instant::now();
        Ok(())
    }
}
