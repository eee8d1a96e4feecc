//! `presenced claims`, which prints who holds each claim, and who waits for it.

use std::io::{Write, stdout};

use presenced_api::{Meta, State, Time, reply::Claim};
use presenced_client::Client;

use crate::{
    Common, Completion, Exit,
    narrate::{self, text_or_dash},
};

const TITLES: [&str; 8] = ["CLAIM", "UID", "STATE", "GENERATION", "PID", "COMMAND", "FOR", "META"];

/// One holder or waiter.
struct Line<'a> {
    state: String,
    generation: Option<u64>,
    pid: Option<u32>,
    comm: Option<&'a str>,
    since: Time,
    meta: Option<&'a Meta>,
}

pub async fn run(client: &Client, args: Common) -> Completion {
    let reply = client.for_user(args.uid).claims().await?;
    if args.json {
        stdout().write_all(&reply.json)?;
        return Ok(Exit::Yes);
    }
    let mut rows = Vec::new();
    for claim in &reply.value.claims {
        for line in lines_of(claim) {
            rows.push([
                narrate::text(&claim.id),
                claim.uid.to_string(),
                line.state,
                text_or_dash(line.generation),
                text_or_dash(line.pid),
                text_or_dash(line.comm),
                narrate::age(Some(line.since)),
                text_or_dash(line.meta.map(narrate::meta)),
            ]);
        }
    }
    narrate::table(TITLES, rows)?;
    Ok(Exit::Yes)
}

fn lines_of(claim: &Claim) -> Vec<Line<'_>> {
    let mut lines = Vec::new();
    for holder in &claim.holders {
        let view = &holder.view;
        let mut state = "holds".to_owned();
        if let Some(slot) = view.slot {
            state += &format!(" slot {slot} of {}", claim.slots);
        }
        if view.state == State::Indeterminate {
            state += &format!(" ({})", text_or_dash(view.reason.as_ref()));
        } else if let Some(reason) = &holder.unresponsive {
            state += &format!(" ({})", narrate::text(reason));
        }
        lines.push(Line {
            state,
            generation: Some(view.generation),
            pid: view.pid,
            comm: view.comm.as_deref(),
            since: view.since,
            meta: view.meta.as_ref(),
        });
    }
    for (index, waiter) in claim.waiters.iter().enumerate() {
        lines.push(Line {
            state: format!("waits #{}", index + 1),
            generation: None,
            pid: Some(waiter.pid),
            comm: waiter.comm.as_deref(),
            since: waiter.since,
            meta: waiter.meta.as_ref(),
        });
    }
    lines
}
