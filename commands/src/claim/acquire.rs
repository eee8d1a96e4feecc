//! Asks for a claim, and with `--wait` goes on asking until it is granted.

use std::{
    ffi::{CStr, CString},
    time::Duration,
};

use anyhow::anyhow;
use presenced_api::{
    Period,
    request::{ClaimBody, ClaimQuery, Until},
};
use presenced_client::{Client, Error, RETRY_INTERVAL, Server, SessionKey};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Exit, Failure,
    supervise::{Grant, uptime},
};

/// A server has this long to answer once `--timeout` has run out.
const TIME_TO_ANSWER: Duration = Duration::from_secs(1);

pub struct Request {
    pub id: String,
    pub body: ClaimBody,
    pub waits: bool,
    pub timeout: Option<Duration>,
    /// The name of the command that this process is about to become, which the claim is to show.
    pub command_name: Option<CString>,
    /// A fleet guarantees a claim only for some time, so a supervisor asks again if the reply was slow.
    pub is_supervised: bool,
}

pub async fn acquire(client: &Client, request: &Request) -> Result<Grant, Failure> {
    // A standby takes over sooner if it need not connect again.
    let client = client.keeping_its_connection();
    let deadline = request.timeout.map(|limit| Instant::now() + limit);
    let time_left = || deadline.map_or(Duration::MAX, |end| end.duration_since(Instant::now()));
    let timed_out = |cause: anyhow::Error| Failure(Exit::CannotTell, cause.context("timed out"));
    let mut has_warned = false;
    loop {
        let wait_for = if deadline.is_some() { Some(time_left()) } else { None };
        let asking = ask_once(&client, request, wait_for);
        let error = match timeout(time_left().saturating_add(TIME_TO_ANSWER), asking).await {
            Ok(Ok(grant)) if request.is_supervised && grant.is_stale() => continue,
            Ok(Ok(grant)) => return Ok(grant),
            Ok(Err(error)) => error,
            Err(_) => return Err(timed_out(anyhow!("{} has not answered", client.server()))),
        };
        if !request.waits {
            return Err(error.into());
        }

        // The fleet has no queue, and nor has a monitor of an earlier release. They refuse at once.
        if let Some(holder) = error.refusal().and_then(|refusal| refusal.holder.as_ref())
            && !time_left().is_zero()
        {
            let holder = SessionKey::of(holder);
            let ending = client.wait_across_restarts(&holder, Until::Ended);
            let Ok(ended) = timeout(time_left(), ending).await else {
                return Err(timed_out(error.into()));
            };
            ended?;
            continue;
        }
        if !(error.is_temporary() || error.has_code("held") || error.has_code("reserved")) {
            return Err(error.into());
        }
        if time_left().is_zero() {
            return Err(timed_out(error.into()));
        }
        if !has_warned {
            log::warn!("waiting for {}: {error}", client.server());
            has_warned = true;
        }
        sleep(RETRY_INTERVAL.min(time_left())).await;
    }
}

/// Sends one `PUT`.
///
/// The claim's first event is to have the command's name as its `comm`, so this process takes that name
/// while it asks. But a process that waits needs its own, so that `pkill` can tell it from the holder. It
/// tells the monitor the command's name instead.
async fn ask_once(
    client: &Client,
    request: &Request,
    wait_for: Option<Duration>,
) -> Result<Grant, Error> {
    let mut query = ClaimQuery::default();
    if client.server() == Server::Monitor {
        query.wait = Some(request.waits);
        query.timeout = wait_for.map(Period);
    }
    let mut own_name = None;
    if let Some(name) = &request.command_name {
        if query.wait == Some(true) {
            query.comm = Some(name.to_string_lossy().into_owned());
        } else {
            own_name = rename_self(name);
        }
    }
    let asked = uptime();
    let reply = client.request_claim(&request.id, &query, &request.body).await;
    if reply.is_err()
        && let Some(own_name) = own_name
    {
        rename_self(&own_name);
    }
    Ok(Grant { reply: reply?, asked })
}

/// Returns the name that this process had, unless a sandbox forbids the change.
fn rename_self(name: &CStr) -> Option<CString> {
    let own_name = rustix::thread::name().ok()?;
    rustix::thread::set_name(name).ok()?;
    Some(own_name)
}
