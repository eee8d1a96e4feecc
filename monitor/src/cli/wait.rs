//! `presenced wait`.

use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::{
    Completion, Exit, Failure,
    client::{ApiResponse, Client},
    narrate,
    query::Named,
};
use crate::config::Period;

/// How long `--json` waits for an outcome, as a program that removes its record is often exiting.
const LINGER: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    session: Named,
    /// After it ends, also wait up to 10 seconds for its owner's exit, to learn the outcome
    #[arg(long)]
    exited: bool,
    /// Give up after this long, such as 30s or 5m, and exit 3
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Period>,
}

pub async fn run(client: &Client, Args { session, exited, timeout }: Args) -> Completion {
    let started = Instant::now();
    let left =
        || timeout.map_or(Duration::MAX, |timeout| timeout.0.saturating_sub(started.elapsed()));
    let mut answer = session.look_up(client).await?;
    if answer.is("unknown-session") {
        return session.print(&answer);
    }
    let timed_out = |answer: &ApiResponse| {
        Failure(Exit::CannotTell, anyhow!("timed out: {}", narrate::session(&answer.json)))
    };
    if answer.json["state"] != "dead" {
        let ended = tokio::time::timeout(left(), client.wait_until("ended", &answer.json)).await;
        let Some(ended) = ended.map_err(|_| timed_out(&answer))?? else { return Ok(Exit::Yes) };
        answer = ended;
    }
    if answer.json["outcome"].is_null() && (exited || session.wants_json()) {
        let limit = if exited { left() } else { LINGER };
        match tokio::time::timeout(limit, client.wait_until("exited", &answer.json)).await {
            Ok(Ok(Some(later))) => answer = later,
            Ok(Err(failure)) if exited => return Err(failure),
            Err(_) if exited => return Err(timed_out(&answer)),
            _ => {}
        }
    }
    session.print(&answer)
}
