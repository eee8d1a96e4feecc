//! Describes the holder of a claim, or a waiter for one, as the agent that it works for.

use std::{collections::HashSet, time::Duration};

use presenced_api::{LastHolder, Meta, Time, Waiter, reply::Session, request::ProcessQuery};
use presenced_client::Client;
use presenced_commands::{
    claimants::{AgentsByPid, note_in},
    narrate::span,
};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::reply::shortened;

/// A reply goes without the agents' names if they take longer than this to find.
const WAIT_FOR_NAMES: Duration = Duration::from_secs(2);

pub struct Claimants(AgentsByPid);

impl Claimants {
    /// Asks the monitor for which agents these processes work.
    pub async fn find(client: &Client, pids: HashSet<u32>) -> Self {
        let ask = async {
            let sessions = client.list(None, None).await.ok()?.value.sessions;
            let processes = client.processes(&ProcessQuery::default()).await.ok()?.value.processes;
            Some(AgentsByPid::new(&sessions, &processes, |pid| pids.contains(&pid)))
        };
        if pids.is_empty() {
            return Self(AgentsByPid::default());
        }
        Self(timeout(WAIT_FOR_NAMES, ask).await.ok().flatten().unwrap_or_default())
    }

    pub fn holder(&self, holder: &Session) -> Value {
        let view = &holder.view;
        let mut reply =
            self.describe(view.pid, view.comm.as_deref(), view.meta.as_ref(), view.since);
        reply["slot"] = view.slot.into();
        reply["unresponsive"] = holder.unresponsive.as_deref().into();
        reply
    }

    pub fn waiter(&self, waiter: &Waiter) -> Value {
        self.describe(Some(waiter.pid), waiter.comm.as_deref(), waiter.meta.as_ref(), waiter.since)
    }

    fn describe(
        &self,
        pid: Option<u32>,
        comm: Option<&str>,
        meta: Option<&Meta>,
        since: Time,
    ) -> Value {
        json!({
            "agent": self.0.agent_of(pid, meta).map(shortened),
            "pid": pid,
            "command": comm,
            "for": span(since.age()),
            "note": meta.and_then(note_in).map(shortened),
        })
    }
}

/// Describes a last holder that may have left its work half done.
pub fn describe_last_holder(last: &LastHolder) -> Value {
    json!({
        "agent": AgentsByPid::default().agent_of(None, last.meta.as_ref()).map(shortened),
        "outcome": last.outcome.map_or("unknown", <&str>::from),
        "note": last.meta.as_ref().and_then(note_in).map(shortened),
    })
}
