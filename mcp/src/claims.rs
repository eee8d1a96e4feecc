//! Carries out the tools `claim`, `release` and `list_claims`.
//!
//! This process holds the claims, so they end with it however it ends, and it exits with its agent. Each
//! claim names that agent in its `meta`, which is how the others see whose it is.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use presenced_api::{
    PATH_PREFIX, SLOT_LIMIT,
    reply::{Claim, Session},
    request::ReleaseQuery,
};
use presenced_client::{ClaimOptions, ClaimTarget, Client, Error, Wait};
use serde_json::{Map, Value, json};
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, timeout},
};

use crate::{
    claimants::{Claimants, describe_last_holder},
    own_agent::OwnAgent,
    parameters::{self, claim_target, unless_empty, wait_time},
    peers::name_of,
    reply::{Failure, LIST_LIMIT, Reply, TEXT_LIMIT, flag, omitted, shortened},
};

/// All of this server's claims have one ticket, so that an agent never waits for itself.
const TICKET: &str = "presenced-mcp";
/// A listing shows at most this many holders of one claim, and as many waiters.
const CLAIMANT_LIMIT: usize = 8;
/// A call waits at least this long for an earlier one about the same claim, which may just be ending.
const WAIT_FOR_EARLIER_CALL: Duration = Duration::from_secs(2);

pub struct Claims {
    client: Client,
    own_agent: Arc<OwnAgent>,
    /// The generation of each claim that the agent has been granted and has not released, by its id.
    held: Mutex<HashMap<String, u64>>,
    /// A lock for each claim that is being asked for. A cancelled call releases what it may have been
    /// granted, and that must not hit a later call's grant.
    turns: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

impl Claims {
    pub fn new(client: &Client, own_agent: Arc<OwnAgent>) -> Self {
        // Root could see other users' claims too, but those are never in its way.
        let client = client.for_user(Some(rustix::process::geteuid().as_raw()));
        Self { client, own_agent, held: Mutex::default(), turns: Mutex::default() }
    }

    pub fn holds_any(&self) -> bool {
        !self.held.lock().is_empty()
    }

    /// `cancelled` returns when the agent no longer wants the reply.
    pub async fn claim(
        &self,
        parameters: parameters::Claim,
        cancelled: impl Future<Output = ()>,
    ) -> Reply {
        let began = Instant::now();
        let target = claim_target(parameters.name, parameters.path)?;
        let wait = wait_time(parameters.wait_seconds.unwrap_or(0.0))?;
        let slots = parameters.slots.map(slot_count).transpose()?;
        let note = unless_empty(parameters.note);
        if note.as_ref().is_some_and(|note| note.chars().count() > TEXT_LIMIT) {
            return Err(Failure::bad_request(format!("`note` is at most {TEXT_LIMIT} characters")));
        }
        let agent = self.own_agent.session().await?;
        let options = ClaimOptions { slots, wait: Wait::No, meta: meta_for(agent.as_ref(), note) };

        let mut cancelled = std::pin::pin!(cancelled);
        let turn = tokio::select! {
            turn = self.take_turn(&target.id, wait) => turn?,
            () = &mut cancelled => return Err(Failure::cancelled()),
        };
        let time_left = wait.saturating_sub(began.elapsed());
        let result = tokio::select! {
            result = self.ask(&target, options, time_left, agent.as_ref()) => result,
            () = &mut cancelled => {
                self.undo(&target.id, turn);
                return Err(Failure::cancelled());
            }
        };
        match result {
            Ok(claim) => {
                self.held.lock().insert(target.id, claim.view.generation);
                Ok(describe_grant(&claim))
            }
            Err(error) => {
                if error.may_have_had_effect() {
                    self.undo(&target.id, turn);
                }
                Err(self.explain_refusal(error, agent.as_ref()).await)
            }
        }
    }

    async fn take_turn(&self, id: &str, wait: Duration) -> Result<OwnedMutexGuard<()>, Failure> {
        let lock = {
            let mut turns = self.turns.lock();
            turns.retain(|_, lock| Arc::strong_count(lock) > 1);
            turns.entry(id.to_owned()).or_default().clone()
        };
        timeout(wait.max(WAIT_FOR_EARLIER_CALL), lock.lock_owned()).await.map_err(|_| {
            Failure::new("already-waiting", "An earlier call of yours is still waiting for it.")
        })
    }

    /// Asks without waiting first, since it depends on the holder whether a wait could ever end.
    async fn ask(
        &self,
        target: &ClaimTarget,
        mut options: ClaimOptions,
        wait: Duration,
        agent: Option<&Session>,
    ) -> Result<Session, Error> {
        let error = match self.client.claim_with_ticket(target, &options, TICKET).await {
            Ok(grant) => return Ok(grant.value),
            Err(error) => error,
        };
        let is_taken = error.has_code("held") || error.has_code("reserved");
        if !is_taken || wait.is_zero() || is_held_by(agent, &error) {
            return Err(error);
        }
        // Whatever was granted earlier under this id has been lost.
        self.held.lock().remove(&target.id);
        options.wait = Wait::For(wait);
        Ok(self.client.claim_with_ticket(target, &options, TICKET).await?.value)
    }

    /// Releases what a request may have been granted without the agent's knowledge.
    fn undo(&self, id: &str, turn: OwnedMutexGuard<()>) {
        if self.held.lock().contains_key(id) {
            return;
        }
        let client = self.client.clone();
        let id = id.to_owned();
        tokio::spawn(async move {
            // This usually fails, because nothing was granted.
            let _ = client.release_ticket(&id, TICKET).await;
            drop(turn);
        });
    }

    /// The monitor's own message quotes the holder's text, so it is not passed on.
    async fn explain_refusal(&self, error: Error, agent: Option<&Session>) -> Failure {
        let Some(holder) = error.refusal().and_then(|refusal| refusal.holder.as_ref()) else {
            return error.into();
        };
        let message = if is_held_by(agent, &error) {
            "Your own agent holds this or an overlapping claim already, through a hook or a command."
        } else {
            "Someone else holds it: see `holder`. Do other work, or ask again with `wait_seconds`."
        };
        let claimants = Claimants::find(&self.client, HashSet::from_iter(holder.view.pid)).await;
        let mut description = claimants.holder(holder);
        add_target(&mut description, &holder.view.id);
        Failure::new("held", message).with("granted", false).with("holder", description)
    }

    pub async fn release(&self, parameters: parameters::Release) -> Reply {
        let target = claim_target(parameters.name, parameters.path)?;
        let which = ReleaseQuery { ticket: Some(TICKET.to_owned()), ..ReleaseQuery::default() };
        let is_released = match self.client.release(&target.id, which).await {
            Ok(()) => true,
            Err(error) if error.has_code("unknown-session") || error.has_code("held") => false,
            Err(error) => return Err(error.into()),
        };
        let was_granted = self.held.lock().remove(&target.id).is_some();
        if is_released {
            let mut reply = json!({ "released": true });
            add_target(&mut reply, &target.id);
            Ok(reply)
        } else if was_granted {
            let message = "You had lost it already, so someone else may have held it since.";
            Err(Failure::new("lost", message))
        } else {
            Err(Failure::new("not-held", "You do not hold it. `list_claims` says who does."))
        }
    }

    pub async fn list(&self) -> Reply {
        let granted_before = self.held.lock().clone();
        let mut claims = self.client.claims().await?.value.claims;
        let held = self.held.lock().clone();
        let is_own = |holder: &Session| held.get(&*holder.view.id) == Some(&holder.view.generation);

        let mut lost = Vec::new();
        for (id, generation) in granted_before {
            let is_listed = claims.iter().any(|it| it.id == id && it.holders.iter().any(is_own));
            if !is_listed && held.get(&id) == Some(&generation) {
                lost.push(id);
            }
        }

        // The agent's own come first, so that a long list cannot leave them out.
        claims.sort_by_key(|claim| !claim.holders.iter().any(is_own));
        let count = claims.len();
        claims.truncate(LIST_LIMIT);
        let mut pids = HashSet::new();
        for claim in &mut claims {
            claim.holders.sort_by_key(|holder| !is_own(holder));
            pids.extend(claim.holders.iter().filter_map(|holder| holder.view.pid));
            pids.extend(claim.waiters.iter().map(|waiter| waiter.pid));
        }
        let claimants = Claimants::find(&self.client, pids).await;
        Ok(json!({
            "claims": Vec::from_iter(claims.iter().map(|it| describe_claim(it, &claimants, is_own))),
            "omitted": omitted(count, LIST_LIMIT),
            "lost": if lost.is_empty() { None } else { Some(lost) },
        }))
    }
}

fn slot_count(slots: i64) -> Result<u16, Failure> {
    match u16::try_from(slots) {
        Ok(slots @ 1..=SLOT_LIMIT) => Ok(slots),
        _ => Err(Failure::bad_request(format!("`slots` is from 1 to {SLOT_LIMIT}"))),
    }
}

fn meta_for(agent: Option<&Session>, note: Option<String>) -> Option<Value> {
    let mut meta = Map::new();
    if let Some(agent) = agent {
        meta.insert("agent".to_owned(), name_of(agent).into());
    }
    if let Some(note) = note {
        meta.insert("note".to_owned(), note.into());
    }
    if meta.is_empty() { None } else { Some(meta.into()) }
}

/// Whether the claim in the way is held by the agent's own process, as after `claim --pid` in a hook.
/// With slots, another holder may still make room.
fn is_held_by(agent: Option<&Session>, error: &Error) -> bool {
    let holder = error.refusal().and_then(|refusal| refusal.holder.as_ref());
    match (agent, holder) {
        (Some(agent), Some(holder)) => {
            holder.view.pid == agent.view.pid && holder.view.slot.is_none()
        }
        _ => false,
    }
}

/// Names a claim as the tools' parameters do, by `path` or by `name`.
fn add_target(reply: &mut Value, id: &str) {
    match id.strip_prefix(PATH_PREFIX) {
        Some(path) if path.starts_with('/') => reply["path"] = shortened(path).into(),
        _ => reply["name"] = id.into(),
    }
}

fn describe_grant(claim: &Session) -> Value {
    let mut reply = json!({ "granted": true });
    add_target(&mut reply, &claim.view.id);
    reply["generation"] = claim.view.generation.into();
    reply["slot"] = claim.view.slot.into();
    if let Some(last) = &claim.last_holder
        && last.may_have_left_work()
    {
        reply["message"] =
            "The last holder did not release it, so its work may be half done.".into();
        reply["last_holder"] = describe_last_holder(last);
    }
    reply
}

fn describe_claim(
    claim: &Claim,
    claimants: &Claimants,
    is_own: impl Fn(&Session) -> bool,
) -> Value {
    let mut holders = Vec::new();
    for holder in claim.holders.iter().take(CLAIMANT_LIMIT) {
        let mut description = claimants.holder(holder);
        description["you"] = flag(is_own(holder)).into();
        holders.push(description);
    }
    let waiters = claim.waiters.iter().take(CLAIMANT_LIMIT).map(|waiter| claimants.waiter(waiter));
    let mut reply = json!({});
    add_target(&mut reply, &claim.id);
    reply["slots"] = claim.slots.into();
    reply["holders"] = holders.into();
    reply["omitted_holders"] = omitted(claim.holders.len(), CLAIMANT_LIMIT).into();
    reply["waiters"] = waiters.collect();
    reply["omitted_waiters"] = omitted(claim.waiters.len(), CLAIMANT_LIMIT).into();
    reply
}
