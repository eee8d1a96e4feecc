//! Carries out the tools `claim`, `release` and `list_claims`.
//!
//! This process holds the claims, so they end with it however it ends, and it exits with its agent. Each
//! claim names that agent in its `meta`, which is how the others see whose it is.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use presenced_api::{
    LOCAL, PATH_PREFIX, SLOT_LIMIT, reply::Session, request::ReleaseQuery, text::parse_own_json,
};
use presenced_client::{ClaimOptions, ClaimTarget, Client, Error, Wait};
use serde_json::{Map, Value, json};
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, timeout},
};

use crate::{
    claim_listing::{self, add_target},
    claimants::{Claimants, describe_last_holder},
    own_agent::OwnAgent,
    parameters::{self, claim_target, unless_empty, wait_time},
    peers::name_of,
    reply::{Failure, Reply, TEXT_LIMIT},
};

/// All of this server's claims have one ticket, so that an agent never waits for itself.
const TICKET: &str = "presenced-mcp";
const LOST: &str = "You had lost your claim on it, so someone else may have held it since.";
/// A call waits at least this long for an earlier one about the same claim, which may just be ending.
const WAIT_FOR_EARLIER_CALL: Duration = Duration::from_secs(2);

pub struct Claims {
    client: Client,
    own_agent: Arc<OwnAgent>,
    /// The generation of each claim that the agent has been granted and has not released, by its id.
    held: Mutex<HashMap<String, u64>>,
    /// A lock for each claim that is being asked for. A cancelled call releases what it may have been
    /// granted, and that must not hit a later call's grant.
    call_locks: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

impl Claims {
    pub fn new(client: Client, own_agent: Arc<OwnAgent>) -> Self {
        Self { client, own_agent, held: Mutex::default(), call_locks: Mutex::default() }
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
        let guard = tokio::select! {
            guard = self.lock_for_call(&target.id, wait) => guard?,
            () = &mut cancelled => return Err(Failure::cancelled()),
        };
        let time_left = wait.saturating_sub(began.elapsed());
        let earlier_generation = self.held.lock().get(&target.id).copied();
        let result = tokio::select! {
            // The agent ignores the reply to a call that it has cancelled, so that must win a tie.
            biased;
            () = &mut cancelled => {
                self.release_if_granted(&target.id, guard);
                return Err(Failure::cancelled());
            }
            result = self.ask(&target, options, time_left, agent.as_ref()) => result,
        };
        match result {
            Ok(claim) => {
                self.held.lock().insert(target.id, claim.view.generation);
                let mut reply = describe_grant(&claim);
                if earlier_generation.is_some_and(|earlier| earlier != claim.view.generation) {
                    reply["was_lost"] = true.into();
                    reply["message"] = LOST.into();
                }
                Ok(reply)
            }
            Err(error) => {
                if error.may_have_had_effect() {
                    self.release_if_granted(&target.id, guard);
                }
                Err(self.explain_refusal(error, agent.as_ref()).await)
            }
        }
    }

    async fn lock_for_call(
        &self,
        id: &str,
        wait: Duration,
    ) -> Result<OwnedMutexGuard<()>, Failure> {
        let lock = {
            let mut call_locks = self.call_locks.lock();
            call_locks.retain(|_, lock| Arc::strong_count(lock) > 1);
            call_locks.entry(id.to_owned()).or_default().clone()
        };
        timeout(wait.max(WAIT_FOR_EARLIER_CALL), lock.lock_owned()).await.map_err(|_| {
            Failure::new("already-waiting", "An earlier call of yours is still waiting for it.")
        })
    }

    /// Asks without waiting first, because a wait for our own agent's claim would never end.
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
        if !is_taken || wait.is_zero() || is_held_by_own_agent(agent, &error) {
            return Err(error);
        }
        // Whatever was granted earlier under this id has been lost.
        self.held.lock().remove(&target.id);
        options.wait = Wait::For(wait);
        Ok(self.client.claim_with_ticket(target, &options, TICKET).await?.value)
    }

    /// Releases what a request may have been granted without the agent's knowledge.
    fn release_if_granted(&self, id: &str, guard: OwnedMutexGuard<()>) {
        if self.held.lock().contains_key(id) {
            return;
        }
        let client = self.client.clone();
        let id = id.to_owned();
        tokio::spawn(async move {
            // This usually fails, because nothing was granted.
            let _ = client.release_ticket(&id, TICKET).await;
            drop(guard);
        });
    }

    /// The monitor's own message quotes the holder's text, so it is not passed on.
    async fn explain_refusal(&self, error: Error, agent: Option<&Session>) -> Failure {
        let Some(holder) = error.refusal().and_then(|refusal| refusal.holder.as_ref()) else {
            return error.into();
        };
        let message = if is_held_by_own_agent(agent, &error) {
            "Your own agent holds this or an overlapping claim, through a hook or a command. To replace \
             a hook's claims, call `release` on this path and then `claim` again."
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
        let was_granted = self.held.lock().contains_key(&target.id);
        if was_granted {
            self.release_own(&target.id).await?;
        } else if !self.release_for_hook(&target).await? {
            return Err(Failure::new(
                "not-held",
                "You do not hold it. `list_claims` says who does.",
            ));
        }
        let mut reply = json!({ "released": true });
        add_target(&mut reply, &target.id);
        Ok(reply)
    }

    async fn release_own(&self, id: &str) -> Result<(), Failure> {
        let result = match self.client.release_ticket(id, TICKET).await {
            Ok(()) => Ok(()),
            Err(Error::ClaimLost) => Err(Failure::new("lost", LOST)),
            Err(error) => return Err(Failure::from(error).with("still_held", true)),
        };
        self.held.lock().remove(id);
        result
    }

    /// Releases what a hook has claimed for the agent at this path or below it, and returns whether there
    /// was anything. Such claims are marked `hook` in their `meta`, as `examples/edit-guard.sh` does.
    async fn release_for_hook(&self, target: &ClaimTarget) -> Result<bool, Error> {
        let (Some(agent), Some(path)) = (self.own_agent.session().await?, &target.path) else {
            return Ok(false);
        };
        let mut has_released = false;
        let claims = self.client.list(Some(LOCAL), None).await?.value.sessions;
        for Session { view, .. } in claims {
            let meta = view.meta.and_then(|meta| parse_own_json(meta.as_json().as_bytes()).ok());
            if view.pid == agent.view.pid
                && meta.is_some_and(|meta| meta["hook"] == true)
                && view
                    .id
                    .strip_prefix(PATH_PREFIX)
                    .is_some_and(|held| Path::new(held).starts_with(path))
            {
                let which =
                    ReleaseQuery { generation: Some(view.generation), ..ReleaseQuery::default() };
                self.client.release(&view.id, which).await?;
                has_released = true;
            }
        }
        Ok(has_released)
    }

    pub async fn list(&self) -> Reply {
        let agent = self.own_agent.session().await?;
        let granted_before = self.held.lock().clone();
        let claims = self.client.claims().await?.value.claims;
        // A claim that was granted or released during the request may rightly be absent from the reply.
        // So only the claims that were held both before and after it can be reported as lost.
        let mut granted = self.held.lock().clone();
        granted.retain(|id, generation| granted_before.get(id) == Some(generation));
        Ok(claim_listing::describe(&self.client, claims, &granted, agent.as_ref()).await)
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
fn is_held_by_own_agent(agent: Option<&Session>, error: &Error) -> bool {
    let holder = error.refusal().and_then(|refusal| refusal.holder.as_ref());
    match (agent, holder) {
        (Some(agent), Some(holder)) => {
            holder.view.pid == agent.view.pid && holder.view.slot.is_none()
        }
        _ => false,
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
