//! Taking a fleet claim: first its backing claim on the monitor, and then its key.

use std::{num::NonZeroU64, sync::Arc};

use anyhow::{Result, bail};
use etcd_client::{Txn, TxnOp, TxnOpResponse};
use presenced_api::{FLEET, Time, View, request::ClaimBody};
use tokio::sync::oneshot;

use super::{Publisher, ledger::renamed};
use crate::{
    event,
    keys::{Claim, Key},
    monitor::{Refusal, backing_id},
};

/// For each user on a host, since all their backing claims count as ours with the monitor.
pub const CLAIM_LIMIT: usize = 1000;

pub struct Order {
    pub uid: u32,
    pub id: Arc<str>,
    pub body: ClaimBody,
    pub reply: oneshot::Sender<Answer>,
}

pub enum Answer {
    New(Claim),
    Already(Claim),
    Held(Claim),
    TooMany,
    Refused(Refusal),
}

impl Publisher<'_> {
    pub(super) async fn serve(&mut self, Order { uid, id, body, reply }: Order) -> Result<()> {
        if reply.is_closed() {
            return Ok(());
        }
        if let Err(Answer::New(unwanted)) = reply.send(self.take(uid, id, &body).await?) {
            self.fleet.monitor.release(&unwanted.backing_id(), unwanted.backing).await?;
        }
        Ok(())
    }

    async fn take(&mut self, uid: u32, id: Arc<str>, body: &ClaimBody) -> Result<Answer> {
        let (monitor, name) = (&self.fleet.monitor, backing_id(uid, &id));
        let others = self.ledger.claims.values().map(|claim| &claim.session);
        if others.filter(|other| other.uid == uid && other.id != id).count() >= CLAIM_LIMIT {
            return Ok(Answer::TooMany);
        }
        let backing = match monitor.claim(&name, body).await? {
            Ok(backing) => backing,
            Err(Refusal { holder: Some(holder), .. }) => {
                match self.ledger.claim_backed_by(holder.generation, &name) {
                    Some(claim) => return Ok(Answer::Held(claim.clone())),
                    None => bail!("a backing claim backs none"),
                }
            }
            Err(refusal) => return Ok(Answer::Refused(refusal)),
        };
        // The last holder's ending comes before this claim's first event, and its own ending after.
        let generation = backing.generation;
        self.absorb_until(generation).await?;
        let is_known = self.ledger.correct(backing.clone());
        self.flush(false).await?;
        if let Some(claim) = self.ledger.claims.get(&generation).filter(|_| is_known) {
            return Ok(Answer::Already(claim.clone()));
        }
        let answer = self.create(uid, id, backing).await;
        if !matches!(answer, Ok(Answer::New(_))) {
            monitor.release(&name, generation).await?;
        }
        answer
    }

    async fn create(&mut self, uid: u32, id: Arc<str>, backing: View) -> Result<Answer> {
        let (fleet, keys) = (self.fleet, &self.fleet.keys);
        let predecessor = {
            let replica = fleet.replica.borrow();
            let earlier = replica.table.named(FLEET, &id, Some(uid)).into_iter();
            earlier.map(|row| row.session.generation).max().and_then(NonZeroU64::new)
        };
        let named = View { id: id.clone(), uid, generation: 0, predecessor, ..backing.clone() };
        let (host, key) = (fleet.host.clone(), || Key::Claim(uid, &id));
        let mut claim =
            Claim { host, backing: backing.generation, session: renamed(backing, &named) };
        let event = event::of_state(Time::now(), &fleet.host, &claim.session);
        // With the cursor, or a restart would publish the backing claim's first event as well.
        let host = keys.put(Key::Host(&fleet.host), &self.ledger.host);
        let txn = Txn::new()
            .when([self.is_in_term(), keys.is_at(key(), 0)])
            .and_then([keys.put(key(), &claim), host, keys.log(event)])
            .or_else([TxnOp::get(keys.name(key()), None)]);
        let reply = fleet.etcd.commit(txn).await?;
        if reply.succeeded() {
            claim.session.generation = reply.header().map_or(0, |header| header.revision()) as u64;
            self.ledger.claims.insert(claim.backing, claim.clone());
            return Ok(Answer::New(claim));
        }
        let found = reply.op_responses().into_iter().find_map(|response| match response {
            TxnOpResponse::Get(mut found) => found.take_kvs().pop(),
            _ => None,
        });
        let Some(found) = found else { bail!("this host's lease has gone") };
        let mut holder: Claim = serde_json::from_slice(found.value())?;
        holder.session.generation = found.create_revision() as u64;
        Ok(Answer::Held(holder))
    }
}
