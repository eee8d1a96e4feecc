//! Creates a fleet claim's key in etcd, unless another claim has it. That transaction alone decides
//! which host gets the claim.

use anyhow::{Context as _, Result};
use presenced_api::View;

use super::writer::Writer;
use crate::{
    connection::EtcdReply,
    context::Context,
    etcd::{Condition, Txn},
    event,
    keys::{Claim, Key},
    revisions::Revisions,
};

pub struct Creation {
    reply: EtcdReply,
    pub claim: Claim,
    /// The claim on the local monitor that watches the holder.
    pub backing: View,
}

pub enum CreationResult {
    Created,
    /// This other claim has the key.
    Held(Box<Claim>),
}

impl Creation {
    /// Sends the transaction.
    pub fn start(
        claim: Claim,
        backing: View,
        writer: &Writer,
        revisions: &Revisions,
        cx: &mut Context,
    ) -> Box<Self> {
        let reply = cx.commit(create_transaction(&claim, writer, revisions, cx));
        Box::new(Self { reply, claim, backing })
    }

    /// Returns `None` until etcd has answered. A key that has been created is recorded, so that the
    /// backing claim's ending deletes it.
    pub fn take_result(&mut self, writer: &mut Writer) -> Result<Option<CreationResult>> {
        let Some(result) = self.reply.take() else { return Ok(None) };
        let reply = result?;
        if reply.succeeded {
            self.claim.session.generation = reply.revision as u64;
            writer.host_keys.claims.insert(self.claim.backing, self.claim.clone());
            return Ok(Some(CreationResult::Created));
        }
        // If no claim has the key, one of the other two conditions has failed.
        let found = reply
            .keys
            .first()
            .context("this host's keys have changed under it, so it joins again")?;
        Ok(Some(CreationResult::Held(Claim::parse(found)?.into())))
    }
}

/// Returns the transaction that creates the claim's key, or else reads it.
fn create_transaction(claim: &Claim, writer: &Writer, revisions: &Revisions, cx: &Context) -> Txn {
    let keys = &cx.keys;
    // etcd may have been restored from a backup since the last check. The token must still be higher
    // than any that this host has seen.
    let has_not_gone_back =
        Condition::WrittenAtOrAfter { key: keys.name(Key::Events), revision: revisions.highest() };
    Txn {
        when: vec![writer.is_still_member(cx), has_not_gone_back, keys.is_at(claim.key(), 0)],
        then: vec![
            keys.put(claim.key(), claim),
            // The cursor is written too. Otherwise a restart would also publish the backing claim's
            // first event.
            keys.put(Key::Host(&claim.host), &writer.host_keys.host),
            keys.put_events(event::of_state(cx.clock.wall(), &claim.host, &claim.session)),
        ],
        otherwise: vec![keys.get(claim.key())],
    }
}
