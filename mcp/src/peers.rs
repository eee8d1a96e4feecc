//! Carries out the tools that tell an agent about the others: `list_agents`, `why`, `wait` and
//! `list_orphans`.

use std::{cmp::Reverse, path::Path, sync::Arc};

use presenced_api::{
    LOCAL, ListedProcess, State,
    reply::Session,
    request::{ProcessQuery, Until},
};
use presenced_client::{Client, SessionKey};
use presenced_commands::{
    list::Entry,
    narrate::{bytes, span},
    why::{self, Answer, Story},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{
    own_agent::OwnAgent,
    parameters::{
        ListAgents, ListOrphans, WaitFor, Why, agent_key, path_target, unless_empty, wait_time,
    },
    reply::{Failure, LIST_LIMIT, Reply, omitted, shortened, true_or_null},
};

const DEFAULT_WAIT_SECONDS: f64 = 50.0;

pub struct Peers {
    client: Client,
    own_agent: Arc<OwnAgent>,
}

impl Peers {
    pub fn new(client: Client, own_agent: Arc<OwnAgent>) -> Self {
        Self { client, own_agent }
    }

    pub async fn list_agents(&self, parameters: ListAgents) -> Reply {
        let registry = unless_empty(parameters.registry);
        let mut directory = None;
        if let Some(given) = unless_empty(parameters.directory) {
            directory = path_target(&given)?.path;
        }
        let own = self.own_agent.session().await?;
        let is_own = |session: &Session| {
            own.as_ref().is_some_and(|own| own.view.generation == session.view.generation)
        };
        let mut sessions = self.client.list(registry.as_deref(), None).await?.value.sessions;
        // Claims are sessions too, but `list_claims` is for those.
        if registry.is_none() {
            sessions.retain(|session| *session.view.registry != *LOCAL);
        }
        if let Some(directory) = &directory {
            sessions.retain(|session| {
                Entry::new(session).cwd().is_some_and(|cwd| Path::new(cwd).starts_with(directory))
            });
        }
        // The agent itself comes first, so that a long list cannot leave it out.
        sessions.sort_by_key(|session| !is_own(session));

        let mut agents = Vec::new();
        for session in sessions.iter().take(LIST_LIMIT) {
            let mut agent = describe_agent(session);
            agent["you"] = true_or_null(is_own(session)).into();
            agents.push(agent);
        }
        Ok(json!({
            "you": own.as_ref().map(name_of),
            "agents": agents,
            "omitted": omitted(sessions.len(), LIST_LIMIT),
        }))
    }

    pub async fn why(&self, parameters: Why) -> Reply {
        describe_answer(why::ask(&self.client, &agent_key(&parameters.agent)?).await?)
    }

    pub async fn wait(&self, parameters: WaitFor) -> Reply {
        let limit = wait_time(parameters.wait_seconds.unwrap_or(DEFAULT_WAIT_SECONDS))?;
        let peer = match why::ask(&self.client, &agent_key(&parameters.agent)?).await? {
            Answer::NotEnded(reply) => reply,
            answer => return describe_answer(answer),
        };
        let own = self.own_agent.session().await?;
        if own.is_some_and(|own| own.view.generation == peer.value.view.generation) {
            return Err(Failure::bad_request("That agent is you, so you would wait in vain."));
        }
        // The key has the generation, so a later agent with the same id is not mistaken for this one.
        let key = SessionKey::of_reply(&peer);
        if let Ok(ended) =
            timeout(limit, self.client.wait_across_restarts(&key, Until::Ended)).await
        {
            ended?;
        }
        match why::ask(&self.client, &key).await? {
            Answer::Unknown(_) => {
                let message = "The monitor has lost its state, so it cannot tell whether that agent has ended.";
                Err(Failure::new("forgotten", message))
            }
            answer => describe_answer(answer),
        }
    }

    pub async fn list_orphans(&self, parameters: ListOrphans) -> Reply {
        let mut query = ProcessQuery { orphans: true, ..ProcessQuery::default() };
        if let Some(agent) = unless_empty(parameters.agent) {
            let key = agent_key(&agent)?;
            query.registry = Some(key.registry);
            query.id = Some(key.id);
        }
        let listing = self.client.processes(&query).await?.value;
        let mut orphans = listing.processes;
        // An agent most often asks because a port is taken, or memory is short.
        orphans.sort_by_key(|ListedProcess { process, .. }| {
            (process.listening.as_ref().is_none_or(Vec::is_empty), Reverse(process.rss_bytes))
        });
        Ok(json!({
            "orphans": Vec::from_iter(orphans.iter().take(LIST_LIMIT).map(describe_orphan)),
            "omitted": omitted(orphans.len(), LIST_LIMIT),
            "complete": listing.complete,
        }))
    }
}

/// Returns `REGISTRY/ID` exactly, so that it can be given to another tool.
pub fn name_of(session: &Session) -> String {
    format!("{}/{}", session.view.registry, session.view.id)
}

fn describe_agent(session: &Session) -> Value {
    let entry = Entry::new(session);
    let view = &session.view;
    let is_other_users = view.uid != rustix::process::geteuid().as_raw();
    json!({
        "agent": name_of(session),
        "state": view.state,
        "reason": if view.state == State::Alive { None } else { view.reason.as_ref() },
        "unresponsive": session.unresponsive,
        "name": entry.field("name").map(shortened),
        "status": entry.field("status").map(shortened),
        "details": entry.details().map(shortened),
        "directory": entry.cwd().map(shortened),
        "age": entry.age().map(span),
        "pid": view.pid,
        "uid": if is_other_users { Some(view.uid) } else { None },
    })
}

fn describe_answer(answer: Answer) -> Reply {
    match answer {
        Answer::Ended(story) => Ok(describe_story(&story)),
        Answer::NotEnded(reply) => {
            let mut agent = describe_agent(&reply.value);
            agent["ended"] = false.into();
            Ok(agent)
        }
        Answer::Unknown(refusal) => {
            Err(Failure::new(&refusal.code, "No such agent is known. `list_agents` names them."))
        }
    }
}

fn describe_story(story: &Story) -> Value {
    let exit = story.exit.as_deref();
    let caught_signal = exit.and_then(|exit| exit.after_signal.as_ref());
    let sender = exit.and_then(|exit| exit.culprit()).map(
        |sender| json!({ "pid": sender.pid, "command": sender.comm, "agent": sender.session }),
    );
    json!({
        "agent": format!("{}/{}", story.about.registry, story.about.id.as_deref().unwrap_or_default()),
        "ended": true,
        "ago": span(story.time.age()),
        "summary": story.summary,
        "reason": story.reason,
        "outcome": story.outcome,
        "exit_code": exit.and_then(|exit| exit.code),
        "signal": caught_signal.map(|it| &it.signal).or(exit.and_then(|exit| exit.signal.as_ref())),
        "sender": sender,
        "orphans": story.still_running,
    })
}

/// A command line can hold secrets, and a reply goes to the model's provider. So it has only the name.
fn describe_orphan(ListedProcess { process, .. }: &ListedProcess) -> Value {
    json!({
        "agent": format!("{}/{}", process.registry, process.id),
        "pid": process.pid,
        "command": process.comm,
        "memory": process.rss_bytes.map(bytes),
        "listening": process.listening.as_ref().filter(|addresses| !addresses.is_empty()),
        "spared": process.spared,
    })
}
