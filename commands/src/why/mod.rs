//! `presenced why`, which tells how a session ended, who caused that, and what it left running.
//!
//! The story is put together from the event log, so it can be told for as long as that has the ending.

mod words;

use std::{
    io::{Write, stdout},
    sync::Arc,
    time::Duration,
};

use arcstr::ArcStr;
use presenced_api::{
    About, Envelope, Event, ExitCause, Filter, Label, Orphans, Outcome, State, Time, WITHDRAWN,
    reply::Session,
    request::{Position, ProcessQuery, Until},
    text::json_line,
};
use presenced_client::{Client, Error, Refusal, Reply, Server, SessionKey};
use serde::Serialize;

use crate::{Completion, Exit, Named, narrate};

/// A program often ends its session just before it exits, so its exit status gets this long to come.
const WAIT_FOR_EXIT: Duration = Duration::from_millis(250);

/// What is known of the session that was asked about.
pub enum Answer {
    Ended(Box<Story>),
    NotEnded(Box<Reply<Session>>),
    /// The server knows of no such session, and nor does its log.
    Unknown(Box<Refusal>),
}

/// How a session ended. `--json` prints this.
#[derive(Clone, Serialize)]
pub struct Story {
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<ArcStr>,
    #[serde(flatten)]
    pub about: About,
    /// The type of the event that ended the session: `dead` or `withdrawn`.
    ending: &'static str,
    pub reason: Option<Label>,
    pub time: Time,
    lifetime_ms: Option<u64>,
    pub exit: Option<Arc<ExitCause>>,
    pub outcome: Option<Outcome>,
    /// What it left running, as the `orphans` event says, or before that event as it is now.
    orphans: Option<Orphans>,
    /// How many of its orphans run now, if that is known.
    pub still_running: Option<u64>,
    pub summary: String,
}

pub async fn run(client: &Client, args: Named) -> Completion {
    match ask(&client.for_user(args.common.uid), &args.name).await? {
        Answer::Ended(story) if args.common.json => {
            stdout().write_all(json_line(&story).as_bytes())?;
            Ok(Exit::Yes)
        }
        Answer::Ended(story) => {
            writeln!(stdout(), "{}", story.lines().join("\n"))?;
            Ok(Exit::Yes)
        }
        Answer::NotEnded(reply) => {
            args.print_session(&reply)?;
            let is_alive = reply.value.view.state == State::Alive;
            Ok(if is_alive { Exit::No } else { Exit::CannotTell })
        }
        Answer::Unknown(refusal) => {
            args.print_unknown(&refusal)?;
            Ok(Exit::No)
        }
    }
}

/// Finds out how the session ended. If `key` has no generation, that is the newest session of its id.
pub async fn ask(client: &Client, key: &SessionKey) -> Result<Answer, Error> {
    let mut story = match client.look_up(key).await {
        Ok(reply) if !reply.value.has_ended() => return Ok(Answer::NotEnded(Box::new(reply))),
        Ok(reply) => {
            let outline = Story::of_session(with_outcome(client, reply.value).await);
            let from_log = read_log(client, key, Some(&outline)).await?;
            from_log.unwrap_or(outline)
        }
        Err(Error::Refused(refusal)) if refusal.code == "unknown-session" => {
            match read_log(client, key, None).await? {
                Some(story) => story,
                None => return Ok(Answer::Unknown(refusal)),
            }
        }
        Err(error) => return Err(error),
    };
    if client.server() == Server::Monitor {
        add_running_orphans(client, key, &mut story).await;
    }
    story.summary = words::summary(&story);
    Ok(Answer::Ended(Box::new(story)))
}

async fn with_outcome(client: &Client, session: Session) -> Session {
    let waited = client.wait(&SessionKey::of(&session), Until::Exited, Some(WAIT_FOR_EXIT)).await;
    waited.map_or(session, |reply| reply.value)
}

/// Returns the story as the log has it. `outline` is what the server still knows of the session. Without
/// that, the last ending that fits `key` is taken.
async fn read_log(
    client: &Client,
    key: &SessionKey,
    outline: Option<&Story>,
) -> Result<Option<Story>, Error> {
    let mut story = outline.cloned();
    let filter = Filter {
        registry: Some(key.registry.clone()),
        id: Some(key.id.clone()),
        ..Filter::default()
    };
    let mut events = client.events(Position { since: Some(0), follow: false }, &filter).await?;
    while let Some(line) = events.next_line().await? {
        let Ok(envelope) = Envelope::parse(&line) else { continue };
        let Some(about) = envelope.about.as_ref().filter(|it| it.id.as_deref() == Some(&key.id))
        else {
            continue;
        };
        if key.generation.is_some() && key.generation != about.generation {
            continue;
        }
        let is_same_session = story.as_ref().is_some_and(|story| {
            story.about.generation == about.generation && story.host == envelope.host
        });
        let is_newer = story.as_ref().is_none_or(|story| about.generation > story.about.generation);
        if (is_same_session || (outline.is_none() && is_newer))
            && let Some(ending) = Story::of_ending(&envelope)
        {
            story = Some(ending);
        } else if is_same_session && let Some(story) = &mut story {
            story.add(envelope.event);
        }
    }
    Ok(story)
}

/// The story is worth telling without this, so a failure is ignored. An older monitor has no such route.
async fn add_running_orphans(client: &Client, key: &SessionKey, story: &mut Story) {
    let query = ProcessQuery {
        registry: Some(key.registry.clone()),
        id: Some(key.id.clone()),
        generation: story.about.generation,
        orphans: true,
    };
    let Ok(reply) = client.processes(&query).await else { return };
    let complete = reply.value.complete;
    let processes: Vec<_> =
        reply.value.processes.into_iter().map(|listed| listed.process).collect();
    let count = processes.len() as u64;
    if count == 0 && !complete {
        return;
    }
    story.still_running = Some(count);
    if story.orphans.is_none() && count > 0 {
        let rss_bytes = processes.iter().filter_map(|process| process.rss_bytes).sum();
        story.orphans =
            Some(Orphans { count, rss_bytes, other_users_rss_bytes: None, complete, processes });
    }
}

impl Story {
    /// Returns the summary and then the details, as lines that are safe to print.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec![self.summary.clone()];
        lines.extend(words::details(self));
        lines
    }

    fn new(host: Option<ArcStr>, about: About, ending: &'static str, time: Time) -> Self {
        Self {
            host,
            about,
            ending,
            reason: None,
            time,
            lifetime_ms: None,
            exit: None,
            outcome: None,
            orphans: None,
            still_running: None,
            summary: String::new(),
        }
    }

    /// This is all that there is if the log has rotated past the session's events.
    fn of_session(Session { view, host, .. }: Session) -> Self {
        let is_withdrawn = view.reason.as_deref() == Some(WITHDRAWN);
        let ending = if is_withdrawn { "withdrawn" } else { "dead" };
        Self {
            reason: view.reason_label(),
            exit: view.exit.clone(),
            outcome: view.outcome,
            ..Self::new(host.map(ArcStr::from), view.about(), ending, view.since)
        }
    }

    fn of_ending(envelope: &Envelope) -> Option<Self> {
        let new = |ending| {
            Some(Self::new(envelope.host.clone(), envelope.about.clone()?, ending, envelope.time))
        };
        let reason = envelope.event.reason();
        match &envelope.event {
            Event::Withdrawn { .. } => Some(Self { reason, ..new("withdrawn")? }),
            Event::Dead { exit, outcome, lifetime_ms, .. } => Some(Self {
                reason,
                exit: exit.clone(),
                outcome: *outcome,
                lifetime_ms: *lifetime_ms,
                ..new("dead")?
            }),
            _ => None,
        }
    }

    fn add(&mut self, event: Event) {
        match event {
            Event::Exited { exit, outcome, .. } => {
                self.exit = exit;
                self.outcome = outcome;
            }
            Event::Orphans { orphans, .. } => self.orphans = Some(orphans),
            _ => {}
        }
    }

    fn name(&self) -> String {
        narrate::name(&self.about.registry, self.about.id.as_deref())
    }
}
