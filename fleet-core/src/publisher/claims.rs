//! Takes a fleet claim for a client. It first takes the backing claim, which makes the local monitor
//! watch the holder, and then creates the claim's key in etcd.
//!
//! Each of the two has a *generation*. The backing claim's is the number of its first event, and the
//! fleet claim's, which is its fencing token, is the revision that created its key.

use std::num::NonZeroU64;

use anyhow::{Context as _, Result, anyhow};
use arcstr::ArcStr;
use presenced_api::{FLEET, View, request::ClaimBody};

use super::{host_keys::renamed, writer::Writer};
use crate::{
    backing::{Releases, backing_id},
    connection::EtcdReply,
    context::Context,
    etcd::{Condition, Reply, Txn},
    event,
    keys::{Claim, Key},
    messages::Refusal,
    monitor::Claimed,
    monitor_link::MonitorReply,
    pending::Responder,
    replica::Replica,
    revisions::Revisions,
};

/// How many fleet claims one user may hold on a host. The monitor cannot enforce this, because it
/// counts all backing claims as ours.
pub const CLAIM_LIMIT: usize = 1000;

pub struct ClaimRequest {
    pub uid: u32,
    pub id: ArcStr,
    pub body: Box<ClaimBody>,
    pub responder: Responder<Outcome>,
}

pub enum Outcome {
    /// The claim is in etcd. It is not new if the same process already held it.
    Stored {
        claim: Box<Claim>,
        is_new: bool,
    },
    Refused(Refusal),
}

impl ClaimRequest {
    /// Passes the outcome on. A claim that is granted after its client has left is released again.
    pub(super) fn answer(self, outcome: Outcome, releases: &mut Releases) {
        if let Err(Outcome::Stored { claim, is_new: true }) = self.responder.send(outcome) {
            releases.add_for(&claim);
        }
    }
}

/// How far a request has got. If the publisher fails in between, its next reconciliation releases a
/// backing claim that has no fleet claim, and the request then starts again.
#[derive(Default)]
pub enum Claiming {
    #[default]
    Starting,
    Backing(MonitorReply<Claimed>),
    /// The events up to the backing claim's first are being published. The monitor logs the last
    /// holder's ending before that, so this deletes the old key. This claim's own ending comes later.
    Absorbing(Box<View>),
    /// Those events are being committed.
    Committing(Box<View>),
    Creating {
        reply: EtcdReply,
        claim: Box<Claim>,
    },
    Decided(Outcome),
}

impl Claiming {
    pub fn take_outcome(&mut self) -> Option<Outcome> {
        match std::mem::take(self) {
            Self::Decided(outcome) => Some(outcome),
            undecided => {
                *self = undecided;
                None
            }
        }
    }

    pub fn step(
        &mut self,
        request: &ClaimRequest,
        writer: &mut Writer,
        replica: &Replica,
        revisions: &Revisions,
        releases: &mut Releases,
        cx: &mut Context,
    ) -> Result<bool> {
        *self = match self {
            // A release may have been asked for since this request's turn came.
            Self::Starting if !releases.is_empty() => return Ok(false),
            Self::Starting => start(request, writer, cx),
            Self::Backing(reply) => {
                let Some(result) = reply.take() else { return Ok(false) };
                take_backing(result.map_err(|cause| anyhow!(cause))?, request, writer)?
            }
            Self::Absorbing(backing) => {
                if !writer.has_absorbed(backing.generation) {
                    return writer.absorb_until(backing.generation, cx);
                }
                // A renewal may have changed the claim's `meta`.
                writer.host_keys.correct(*backing.clone(), cx.clock.wall());
                writer.commit_if_any(cx);
                Self::Committing(backing.clone())
            }
            Self::Committing(backing) => match writer.host_keys.claims.get(&backing.generation) {
                Some(claim) => {
                    Self::Decided(Outcome::Stored { claim: claim.clone().into(), is_new: false })
                }
                None => {
                    let claim = new_claim(request, *backing.clone(), replica, cx);
                    let reply = cx.commit(create_transaction(&claim, writer, revisions, cx));
                    Self::Creating { reply, claim: claim.into() }
                }
            },
            Self::Creating { reply, claim } => {
                let Some(result) = reply.take() else { return Ok(false) };
                Self::Decided(take_creation(result?, claim.clone(), writer, releases)?)
            }
            Self::Decided(_) => return Ok(false),
        };
        Ok(true)
    }

    /// Releases the backing claim of a creation that may or may not have been carried out. Its client
    /// may never be told of it, so it must not last.
    pub fn abandon(&self, releases: &mut Releases) {
        if let Self::Creating { claim, .. }
        | Self::Decided(Outcome::Stored { claim, is_new: true }) = self
        {
            releases.add_for(claim);
        }
    }
}

fn start(request: &ClaimRequest, writer: &Writer, cx: &mut Context) -> Claiming {
    let held = writer.host_keys.claims.values().map(|claim| &claim.session);
    let others = held.filter(|other| other.uid == request.uid && other.id != request.id);
    if others.count() >= CLAIM_LIMIT {
        return Claiming::Decided(Outcome::Refused(Refusal::TooManyClaims));
    }
    Claiming::Backing(cx.monitor.claim(backing_id(request.uid, &request.id), request.body.clone()))
}

fn take_backing(claimed: Claimed, request: &ClaimRequest, writer: &Writer) -> Result<Claiming> {
    let refusal = match claimed {
        Claimed::Granted(backing) => return Ok(Claiming::Absorbing(backing)),
        Claimed::Refused(refusal) => Refusal::Monitor(refusal),
        Claimed::Held { generation } => {
            let name = backing_id(request.uid, &request.id);
            let holder = (writer.host_keys.claim_backed_by(generation, &name))
                .context("the monitor has a backing claim that belongs to no fleet claim")?;
            Refusal::Held(holder.clone().into())
        }
    };
    Ok(Claiming::Decided(Outcome::Refused(refusal)))
}

fn new_claim(request: &ClaimRequest, backing: View, replica: &Replica, cx: &Context) -> Claim {
    // The predecessor is the latest earlier claim of the same name.
    let earlier = replica.table.named(FLEET, &request.id, Some(request.uid)).into_iter();
    let predecessor = earlier.map(|row| row.session.generation).max().and_then(NonZeroU64::new);
    let named = View {
        id: request.id.clone(),
        uid: request.uid,
        generation: 0,
        predecessor,
        ..backing.clone()
    };
    Claim {
        host: cx.config.host.clone(),
        backing: backing.generation,
        session: renamed(backing, &named),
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
            keys.put_text(claim.key(), claim.encode().trim_end().to_owned()),
            // The cursor is written too. Otherwise a restart would also publish the backing claim's
            // first event.
            keys.put(Key::Host(&claim.host), &writer.host_keys.host),
            keys.put_events(event::of_state(cx.clock.wall(), &claim.host, &claim.session)),
        ],
        otherwise: vec![keys.get(claim.key())],
    }
}

fn take_creation(
    reply: Reply,
    mut claim: Box<Claim>,
    writer: &mut Writer,
    releases: &mut Releases,
) -> Result<Outcome> {
    if reply.succeeded {
        claim.session.generation = reply.revision as u64;
        writer.host_keys.claims.insert(claim.backing, *claim.clone());
        return Ok(Outcome::Stored { claim, is_new: true });
    }
    releases.add_for(&claim);
    // If no claim has the key, one of the other two conditions has failed.
    let found =
        reply.keys.first().context("this host's keys have changed under it, so it joins again")?;
    Ok(Outcome::Refused(Refusal::Held(Claim::parse(found)?.into())))
}
