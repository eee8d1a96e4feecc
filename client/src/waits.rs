//! The waits for a session's ending, which go on while the server restarts.

use std::time::Duration;

use presenced_api::{is_other_log, reply::Session, request::Until};
use tokio::time::sleep;

use crate::{Client, Error, Reply, SessionKey};

/// How long to pause between attempts to reach a server that is restarting.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(100);

impl Client {
    /// Waits until the session has ended, and asks again whenever the server restarts or is busy.
    /// It returns `None` if the server no longer knows the session.
    pub async fn wait_across_restarts(
        &self,
        key: &SessionKey,
        until: Until,
    ) -> Result<Option<Reply<Session>>, Error> {
        loop {
            match self.wait(key, until, None).await {
                Ok(reply) if reply.value.has_ended() => return Ok(Some(reply)),
                Err(error) if error.has_code("unknown-session") => return Ok(None),
                Err(error) if !error.is_temporary() => return Err(error),
                Ok(_) | Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    /// Returns once the claim that was granted in this reply has ended, or the server has forgotten it.
    pub async fn until_claim_ends(&self, grant: &Reply<Session>) {
        let key = SessionKey::of_reply(grant);
        let shows_end = |result: &Result<Reply<Session>, Error>| match result {
            Ok(reply) => {
                reply.value.has_ended() || is_other_log(reply.log.as_deref(), grant.log.as_deref())
            }
            Err(error) => !error.is_temporary(),
        };
        loop {
            // The fleet and older monitors ignore the key's `log`, and might wait for another holder of
            // the same generation. So each wait follows a plain look-up.
            let looked_up = self.look_up(&key).await;
            if shows_end(&looked_up) {
                return;
            }
            if looked_up.is_ok() && shows_end(&self.wait(&key, Until::Ended, None).await) {
                return;
            }
            sleep(RETRY_INTERVAL).await;
        }
    }
}
