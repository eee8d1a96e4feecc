//! Takes a claim for this process, watches it and gives it up, all across restarts of the monitor.
//!
//! A *claim* is a name or a path that a process holds until it exits. Each is taken with a *ticket*, a
//! random text that tells it from this process's other claims. A request that is repeated with the same
//! ticket keeps its place in the queue, and can never take a second slot.

use std::time::Duration;

use presenced_api::{
    LastHolder, Period,
    reply::Session,
    request::{ClaimBody, ClaimQuery, ReleaseQuery},
};
use serde_json::Value;
use tokio::{
    runtime::Handle,
    time::{Instant, sleep, timeout},
};

use crate::{
    ClaimTarget, Client, Error, RETRY_INTERVAL, Reply, Server, Unreachable, client::REPLY_TIMEOUT,
};

/// What [`Client::claim`] does if the claim is held.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Wait {
    /// It fails at once, with the code `held`.
    #[default]
    No,
    /// It waits in turn, and fails in the same way once this time is up.
    For(Duration),
    Forever,
}

#[derive(Clone, Debug, Default)]
pub struct ClaimOptions {
    /// How many may hold the claim at once. All who ask for it must give the same number.
    pub slots: Option<u16>,
    pub wait: Wait,
    /// JSON for peers to read, at most 4 KiB.
    pub meta: Option<Value>,
}

/// A claim that this process holds. Dropping it releases the claim in the background, if the runtime
/// goes on for long enough. In any case the claim ends when the process exits.
#[must_use = "dropping a claim releases it"]
pub struct Claim {
    grant: Reply<Session>,
    ticket: Ticket,
}

/// Releases whatever was taken with one ticket when it is dropped. That covers a request that is
/// cancelled or cut off just as it is granted.
struct Ticket {
    client: Client,
    claim_id: String,
    text: String,
    may_hold_claim: bool,
}

impl Client {
    /// Takes a claim for this process. Two claims from one process exclude each other, as two threads
    /// would expect.
    ///
    /// It fails at once if no monitor listens. Once it has reached one, it goes on asking while that
    /// restarts. Dropping the future leaves the queue.
    pub async fn claim(&self, target: ClaimTarget, options: ClaimOptions) -> Result<Claim, Error> {
        let mut ticket = Ticket {
            client: self.clone(),
            claim_id: target.id.clone(),
            text: format!("{:x}", fastrand::u128(..)),
            may_hold_claim: true,
        };
        match self.claim_with_ticket(&target, &options, &ticket.text).await {
            Ok(grant) => Ok(Claim { grant, ticket }),
            Err(error) => {
                ticket.may_hold_claim = error.may_have_had_effect();
                Err(error)
            }
        }
    }

    /// Does the same as [`Client::claim`], for a caller that wants several claims not to exclude each
    /// other. That caller must release the claim by its ticket, also if it drops this future, or gets an
    /// error that [may have had an effect](Error::may_have_had_effect).
    pub async fn claim_with_ticket(
        &self,
        target: &ClaimTarget,
        options: &ClaimOptions,
        ticket: &str,
    ) -> Result<Reply<Session>, Error> {
        if self.server() == Server::Fleet {
            return Err(Error::NotForFleet);
        }
        let body = ClaimBody {
            slots: options.slots.map(i64::from),
            path: target.path.clone(),
            meta: options.meta.clone(),
            ticket: Some(ticket.to_owned()),
            ..ClaimBody::default()
        };
        let retry_for = match options.wait {
            // A request that was cut off may have been granted, so even this one is repeated for a while.
            Wait::No => REPLY_TIMEOUT,
            Wait::For(limit) => limit,
            Wait::Forever => Duration::MAX,
        };
        let began = Instant::now();
        let mut first_error = None;
        loop {
            let time_left = retry_for.saturating_sub(began.elapsed());
            let error = match self.ask_once(&target.id, &body, options.wait, time_left).await {
                Ok(grant) => return Ok(grant),
                Err(error) if !error.is_temporary() => return Err(error),
                Err(error) => error,
            };
            let is_worth_repeating = match error.refusal() {
                Some(_) => options.wait != Wait::No,
                None => error.may_have_had_effect(),
            };
            if first_error.is_none() && !is_worth_repeating {
                return Err(error);
            }
            // The first error is the one to report, since it says that a request was cut off.
            let error = first_error.take().unwrap_or(error);
            if began.elapsed() >= retry_for {
                return Err(error);
            }
            first_error = Some(error);
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn ask_once(
        &self,
        id: &str,
        body: &ClaimBody,
        wait: Wait,
        time_left: Duration,
    ) -> Result<Reply<Session>, Error> {
        let mut query = ClaimQuery { wait: Some(wait != Wait::No), ..ClaimQuery::default() };
        if let Wait::For(_) = wait {
            query.timeout = Some(Period(time_left));
        }
        // The monitor enforces a wait's timeout. This longer limit catches a monitor that hangs.
        let limit = time_left.saturating_add(REPLY_TIMEOUT);
        match timeout(limit, self.request_claim(id, &query, body)).await {
            Ok(result) => result,
            Err(_) => Err(Error::Unreachable(self.server(), Unreachable::TimedOut)),
        }
    }

    /// Releases the claim that this process took with `ticket`, and waits up to 30 seconds for a monitor
    /// that is restarting. It fails with [`Error::ClaimLost`] if this process holds no such claim.
    pub async fn release_ticket(&self, id: &str, ticket: &str) -> Result<(), Error> {
        let which = ReleaseQuery { ticket: Some(ticket.to_owned()), ..ReleaseQuery::default() };
        let began = Instant::now();
        let mut may_have_released = false;
        loop {
            let Err(error) = self.release(id, which.clone()).await else { return Ok(()) };
            if error.has_code("unknown-session") || error.has_code("held") {
                return if may_have_released { Ok(()) } else { Err(Error::ClaimLost) };
            }
            if !error.is_temporary() || began.elapsed() >= REPLY_TIMEOUT {
                return Err(error);
            }
            if error.may_have_had_effect() {
                may_have_released = true;
            }
            sleep(RETRY_INTERVAL).await;
        }
    }
}

impl Claim {
    /// Returns the claim's session, as it was when the claim was granted.
    pub fn session(&self) -> &Session {
        &self.grant.value
    }

    /// Returns the fencing token, which is higher than that of any earlier holder.
    pub fn generation(&self) -> u64 {
        self.session().view.generation
    }

    /// Returns its slot, from 0, if it was taken with `slots`.
    pub fn slot(&self) -> Option<u16> {
        self.session().view.slot
    }

    /// Returns how the last holder ended, so that its work can be finished or undone.
    pub fn last_holder(&self) -> Option<&LastHolder> {
        self.session().last_holder.as_ref()
    }

    /// Returns when the claim is lost: someone has released it, or the monitor has lost its state. A
    /// restart is no loss, since nobody else can get the claim while the monitor is down.
    pub async fn lost(&self) {
        self.ticket.client.until_claim_ends(&self.grant).await;
    }

    /// Gives the claim up. It fails with [`Error::ClaimLost`] if the claim had ended already.
    pub async fn release(mut self) -> Result<(), Error> {
        let Ticket { client, claim_id, text, .. } = &self.ticket;
        let result = client.release_ticket(claim_id, text).await;
        self.ticket.may_hold_claim = result.as_ref().is_err_and(Error::is_temporary);
        result
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.may_hold_claim
            && let Ok(runtime) = Handle::try_current()
        {
            let client = self.client.clone();
            let claim_id = self.claim_id.clone();
            let text = self.text.clone();
            runtime.spawn(async move { client.release_ticket(&claim_id, &text).await });
        }
    }
}
