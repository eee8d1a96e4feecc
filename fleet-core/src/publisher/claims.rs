//! Takes a fleet claim for a client. It first takes the backing claim, which makes the local monitor
//! watch the holder, and then creates the claim's key in etcd.
//!
//! Each of the two has a *generation*. The backing claim's is the number of its first event, and the
//! fleet claim's, which is its fencing token, is the revision that created its key.
//!
//! A *standby*, which has been waiting for the claim, has its backing claim already. So its key is
//! created at once, while the monitor is asked whether that backing claim still stands.

use std::{num::NonZeroU64, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, anyhow};
use presenced_api::{FLEET, View, request::ClaimBody};

use super::{
    creation::{Creation, CreationResult},
    host_keys::{HostKeys, renamed},
    standbys::Standby,
    writer::Writer,
};
use crate::{
    backing::{Releases, backing_id},
    context::Context,
    event::withdrawn,
    keys::Claim,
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

/// How long a standby's key waits for the monitor's renewal. Until then it keeps other hosts out.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct ClaimRequest {
    pub uid: u32,
    pub id: Arc<str>,
    pub body: Box<ClaimBody>,
    /// If another host has the claim, the process is to become its standby.
    pub is_standby: bool,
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
    fn backing_id(&self) -> String {
        backing_id(self.uid, &self.id)
    }

    /// Takes the backing claim, or renews it if the process has it.
    fn ask_monitor(&self, cx: &mut Context) -> MonitorReply<Claimed> {
        cx.monitor.claim(self.backing_id(), self.body.clone())
    }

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
    Creating(Box<Creation>),
    /// The key is being created for a standby, and its backing claim is being renewed.
    Renewing {
        reply: MonitorReply<Claimed>,
        deadline: Duration,
        creation: Box<Creation>,
    },
    /// The monitor has not renewed that backing claim. So the key is deleted, and the request starts
    /// again as any other.
    Undoing(Box<Creation>),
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
            Self::Starting if is_past_limit(request, writer) => {
                Self::Decided(Outcome::Refused(Refusal::TooManyClaims))
            }
            Self::Starting => match writer.host_keys.standbys.take(&request.backing_id()) {
                None => Self::Backing(request.ask_monitor(cx)),
                Some(Standby { body, backing, .. }) if body == request.body => {
                    let mut claim = new_claim(request, backing.clone(), replica, cx);
                    claim.session.since = cx.clock.wall();
                    claim.waited_ms = Some(cx.clock.wall().since(backing.since).as_millis() as u64);
                    let creation = Creation::start(claim, backing, writer, revisions, cx);
                    let deadline = cx.after(RENEWAL_TIMEOUT);
                    Self::Renewing { reply: request.ask_monitor(cx), deadline, creation }
                }
                // This is not the standby's request. The standby may be stopped, so it is not waited for.
                Some(Standby { backing, .. }) => {
                    releases.add(backing.id.to_string(), backing.generation);
                    Self::Starting
                }
            },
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
                    Self::Creating(Creation::start(claim, *backing.clone(), writer, revisions, cx))
                }
            },
            Self::Renewing { reply, deadline, .. } => {
                let result = reply.take();
                if result.is_none() && !cx.clock.has_reached(*deadline) {
                    return Ok(false);
                }
                std::mem::take(self).after_renewal(result.and_then(Result::ok), releases)
            }
            Self::Creating(creation) => {
                let Some(result) = creation.take_result(writer)? else { return Ok(false) };
                Self::Decided(decide(
                    result,
                    creation,
                    request,
                    &mut writer.host_keys,
                    releases,
                    cx,
                ))
            }
            Self::Undoing(creation) => {
                if creation.take_result(writer)?.is_none() {
                    return Ok(false);
                }
                // No client has been told of the claim, so its end need not wait for the monitor.
                let now = cx.clock.wall();
                writer.host_keys.correct(withdrawn(&creation.backing, now), now);
                writer.commit_if_any(cx);
                releases.add_for(&creation.claim);
                Self::Starting
            }
            Self::Decided(_) => return Ok(false),
        };
        Ok(true)
    }

    /// Returns the stage after `Renewing`. `claimed` is `None` if the monitor has not answered.
    fn after_renewal(self, claimed: Option<Claimed>, releases: &mut Releases) -> Self {
        let Self::Renewing { mut creation, .. } = self else { return self };
        let Some(Claimed::Granted(backing)) = claimed else { return Self::Undoing(creation) };
        if backing.generation == creation.backing.generation {
            creation.backing = *backing;
            return Self::Creating(creation);
        }
        releases.add(backing.id.to_string(), backing.generation);
        Self::Undoing(creation)
    }

    /// Releases the backing claim of a creation that may or may not have been carried out. Its client
    /// may never be told of it, so it must not last.
    pub fn abandon(&self, releases: &mut Releases) {
        match self {
            Self::Creating(creation)
            | Self::Renewing { creation, .. }
            | Self::Undoing(creation) => {
                releases.add_for(&creation.claim);
            }
            Self::Decided(Outcome::Stored { claim, is_new: true }) => releases.add_for(claim),
            _ => {}
        }
    }
}

fn is_past_limit(request: &ClaimRequest, writer: &Writer) -> bool {
    let held = writer.host_keys.claims.values().map(|claim| &claim.session);
    let others = held.filter(|other| other.uid == request.uid && other.id != request.id);
    others.count() >= CLAIM_LIMIT
}

fn take_backing(claimed: Claimed, request: &ClaimRequest, writer: &Writer) -> Result<Claiming> {
    let refusal = match claimed {
        Claimed::Granted(backing) => return Ok(Claiming::Absorbing(backing)),
        Claimed::Refused(refusal) => Refusal::Monitor(refusal),
        Claimed::Held { generation } => {
            let holder = (writer.host_keys.claim_backed_by(generation, &request.backing_id()))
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
        waited_ms: None,
        session: renamed(backing, &named),
    }
}

/// Decides a request from what became of its key. A standby that is refused keeps its backing claim.
fn decide(
    result: CreationResult,
    creation: &Creation,
    request: &ClaimRequest,
    host_keys: &mut HostKeys,
    releases: &mut Releases,
    cx: &Context,
) -> Outcome {
    let backing = creation.backing.clone();
    let CreationResult::Held(holder) = result else {
        // A standby's backing claim may have changed while it waited.
        host_keys.correct(backing, cx.clock.wall());
        return Outcome::Stored { claim: creation.claim.clone().into(), is_new: true };
    };
    if request.is_standby && host_keys.standbys.has_room_for(request.uid, &backing.id) {
        host_keys.standbys.add(Standby { uid: request.uid, body: request.body.clone(), backing });
    } else {
        releases.add_for(&creation.claim);
    }
    Outcome::Refused(Refusal::Held(holder))
}
