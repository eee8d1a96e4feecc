//! Finds out when a claim is lost, or may be.
//!
//! A monitor's claim is lost only when the monitor says so, since nobody else can get it while the
//! monitor is down. A fleet claim is guaranteed only for the `held_for_ms` of the latest reply, so it
//! may also be lost through silence.

use std::{future::pending, time::Duration};

use presenced_api::reply::Session;
use presenced_client::{Client, Reply, SessionKey};
use rustix::time::{ClockId, clock_gettime};
use tokio::time::{sleep, timeout};

/// Processes get at most this long after SIGTERM, once the claim is known to be lost. The fleet keeps
/// such a claim from other hosts for at least twice as long.
const TIME_AFTER_LOSS: Duration = Duration::from_millis(250);
const SHORTEST_POLL: Duration = Duration::from_millis(10);

/// Returns `CLOCK_BOOTTIME`, which keeps running while the host is suspended, as a lease does.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// The reply that granted the claim.
pub struct Grant {
    pub reply: Reply<Session>,
    /// The uptime at which the request was sent. Its `held_for_ms` is counted from then, since the
    /// reply may have been delayed.
    pub asked: Duration,
}

pub struct Loss {
    /// The words that follow the claim's name in the message.
    pub cause: &'static str,
    /// The uptime at which to send SIGKILL.
    pub kill_at: Duration,
}

impl Grant {
    fn held_for(&self) -> Option<Duration> {
        self.reply.value.held_for_ms.map(Duration::from_millis)
    }

    /// Returns whether so much of the guarantee has passed since the request that it should be asked
    /// for again, before a command is started under it.
    pub fn is_stale(&self) -> bool {
        self.held_for().is_some_and(|held_for| uptime() > self.asked + held_for / 4)
    }

    pub fn has_run_out(&self) -> bool {
        self.held_for().is_some_and(|held_for| uptime() >= self.asked + held_for)
    }

    /// Returns when it is time to send SIGTERM.
    pub async fn until_lost(&self, client: &Client, kill_after: Duration) -> Loss {
        let key = SessionKey::of(&self.reply.value);
        tokio::select! {
            () = client.until_claim_ends(&self.reply) => {
                Loss { cause: "is lost", kill_at: uptime() + kill_after.min(TIME_AFTER_LOSS) }
            }
            kill_at = self.until_guarantee_ends(client, &key, kill_after) => {
                Loss { cause: "may be lost, as the fleet can no longer confirm it", kill_at }
            }
        }
    }

    /// Returns a little before a fleet claim's guarantee ends, with the uptime at which it does.
    async fn until_guarantee_ends(
        &self,
        client: &Client,
        key: &SessionKey,
        kill_after: Duration,
    ) -> Duration {
        // The longest guarantee that a reply has given is close to the length of the host's lease.
        let Some(mut longest) = self.held_for() else { return pending().await };
        let mut end = self.asked + longest;
        loop {
            // An earlier SIGTERM would leave too little time to ride out an election in etcd.
            let terminate_at = end.saturating_sub(kill_after.min(longest / 8));
            let Some(left) = terminate_at.checked_sub(uptime()) else { return end };
            let poll = async {
                // The look-ups come closer together as the time runs out, to catch a late renewal.
                sleep((longest / 16).min(left / 2).max(SHORTEST_POLL)).await;
                let asked = uptime();
                if asked >= terminate_at {
                    return None;
                }
                let reply = client.look_up(key).await.ok()?;
                Some((asked, Duration::from_millis(reply.value.held_for_ms?)))
            };
            if let Ok(Some((asked, held_for))) = timeout(left, poll).await {
                end = asked + held_for;
                longest = longest.max(held_for);
            }
        }
    }
}
