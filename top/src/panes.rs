//! The four lists on the main screen: what is in each, and how one of its items is shown.
//!
//! An item only points into the [`Host`]. Its text is made when it is on the screen, so a list of 10,000
//! costs little more to draw than a list of ten.

use presenced_api::{
    ListedProcess, Meta, State, Time, Waiter,
    reply::{Claim, Session},
};
use presenced_client::SessionKey;
use presenced_commands::{
    claimants::{AgentsByPid, note_in},
    list::{
        Entry,
        fit::{Shrink, shortened},
    },
    narrate::{self, text},
};

use crate::{
    deaths::{Death, is_failure},
    host::Host,
    table::{Heading, Row, Tone, cpu_cell, memory_cell, ports_cell},
};

/// An agent's name is cut to this many characters, to leave room for the other columns.
const NAME_WIDTH: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Pane {
    Agents,
    Claims,
    Deaths,
    Orphans,
}

pub const PANES: [Pane; 4] = [Pane::Agents, Pane::Claims, Pane::Deaths, Pane::Orphans];

#[derive(Clone, Copy)]
pub enum Item<'a> {
    Agent(&'a Session),
    Holder(&'a Claim, &'a Session),
    /// The number is its place in the queue, from 1.
    Waiter(&'a Claim, &'a Waiter, usize),
    Death(&'a Death),
    Orphan(&'a ListedProcess),
}

/// Tells an item from the others in its list, so that the selection stays on it as the list changes.
#[derive(Clone, Copy, PartialEq)]
pub struct ItemId {
    generation: Option<u64>,
    pid: Option<u32>,
}

impl Pane {
    pub fn title(self) -> &'static str {
        match self {
            Self::Agents => "Agents",
            Self::Claims => "Claims",
            Self::Deaths => "Deaths",
            Self::Orphans => "Orphans",
        }
    }

    pub fn headings(self) -> &'static [Heading] {
        use Shrink::*;
        match self {
            Self::Agents => &[
                ("SESSION", TruncateEndLast),
                ("NAME", DropColumn),
                ("STATUS", TruncateEnd),
                ("DIRECTORY", TruncateStart),
                ("MEMORY", Never),
                ("CPU", Never),
                ("PORTS", TruncateEnd),
                ("AGE", DropColumn),
                ("UID", DropColumn),
            ],
            Self::Claims => &[
                ("CLAIM", TruncateStart),
                ("STATE", Never),
                ("WHO", TruncateEndLast),
                ("FOR", Never),
                ("NOTE", TruncateEnd),
            ],
            Self::Deaths => &[("SESSION", TruncateEndLast), ("AGO", Never), ("CAUSE", TruncateEnd)],
            Self::Orphans => &[
                ("SESSION", TruncateEndLast),
                ("PROCESS", TruncateEnd),
                ("MEMORY", Never),
                ("CPU", Never),
                ("PORTS", TruncateEnd),
                ("SPARED", DropColumn),
            ],
        }
    }

    /// Returns the list. `filter` narrows only that of the agents.
    pub fn items<'a>(self, host: &'a Host, filter: &str) -> Vec<Item<'a>> {
        match self {
            Self::Agents => {
                let filter = filter.to_lowercase();
                host.agents()
                    .filter(|agent| matches_filter(agent, &filter))
                    .map(Item::Agent)
                    .collect()
            }
            Self::Claims => {
                let mut items = Vec::new();
                for claim in &host.claims {
                    items.extend(claim.holders.iter().map(|holder| Item::Holder(claim, holder)));
                    for (index, waiter) in claim.waiters.iter().enumerate() {
                        items.push(Item::Waiter(claim, waiter, index + 1));
                    }
                }
                items
            }
            Self::Deaths => host.deaths.0.iter().map(Item::Death).collect(),
            Self::Orphans => {
                let mut orphans =
                    Vec::from_iter(host.usage.processes().filter(|it| it.process.orphan));
                // The sort is stable, so each session's orphans stay in the order of their starts.
                orphans.sort_by_key(|listed| std::cmp::Reverse(listed.process.generation));
                orphans.into_iter().map(Item::Orphan).collect()
            }
        }
    }
}

/// Whether the agent's session, name, status or directory has this text, which is in lower case.
fn matches_filter(agent: &Session, filter: &str) -> bool {
    if filter.is_empty() {
        return true;
    }
    let entry = Entry::new(agent);
    let texts = [
        narrate::session_name(agent),
        entry.field("name").unwrap_or_default().to_owned(),
        entry.status(),
        entry.directory().unwrap_or_default(),
    ];
    texts.iter().any(|text| text.to_lowercase().contains(filter))
}

impl Item<'_> {
    pub fn id(self) -> ItemId {
        match self {
            Self::Agent(session) | Self::Holder(_, session) => {
                ItemId { generation: Some(session.view.generation), pid: None }
            }
            Self::Waiter(_, waiter, _) => ItemId { generation: None, pid: Some(waiter.pid) },
            Self::Death(death) => ItemId { generation: death.about.generation, pid: None },
            Self::Orphan(ListedProcess { process, .. }) => {
                ItemId { generation: Some(process.generation), pid: Some(process.pid) }
            }
        }
    }

    /// Returns the session that the item is about. For a claim, that is its agent's if it has one.
    pub fn session(self, host: &Host) -> Option<SessionKey> {
        let key_of = |registry: &str, id: &str, generation| SessionKey {
            generation,
            ..SessionKey::new(registry, id)
        };
        let agent_of = |pid, meta: &Option<Meta>| {
            let name = host.agents_of_claimants().agent_of(pid, meta.as_ref())?;
            let (registry, id) = name.split_once('/')?;
            host.sessions().find(|it| *it.view.registry == *registry && *it.view.id == *id)
        };
        match self {
            Self::Agent(session) => Some(SessionKey::of(session)),
            Self::Holder(_, holder) => {
                Some(SessionKey::of(agent_of(holder.view.pid, &holder.view.meta).unwrap_or(holder)))
            }
            Self::Waiter(_, waiter, _) => {
                agent_of(Some(waiter.pid), &waiter.meta).map(SessionKey::of)
            }
            Self::Death(Death { about, .. }) => {
                Some(key_of(&about.registry, about.id.as_deref()?, about.generation))
            }
            Self::Orphan(ListedProcess { process, .. }) => {
                Some(key_of(&process.registry, &process.id, Some(process.generation)))
            }
        }
    }

    /// Returns the cells that go under its pane's headings.
    pub fn row(self, host: &Host, agents: &AgentsByPid) -> Row {
        let who = |pid, comm: Option<&str>, meta: Option<&Meta>| {
            agents.agent_of(pid, meta).map(text).or_else(|| narrate::process(pid, comm))
        };
        match self {
            Self::Agent(session) => agent_row(session, host),
            Self::Holder(claim, holder) => {
                let view = &holder.view;
                let state = match view.slot {
                    Some(slot) => format!("holds slot {slot} of {}", claim.slots),
                    None => "holds".to_owned(),
                };
                let cells = vec![
                    Some(text(&claim.id)),
                    Some(state),
                    who(view.pid, view.comm.as_deref(), view.meta.as_ref()),
                    Some(age_cell(view.since)),
                    warning_status(holder)
                        .or_else(|| view.meta.as_ref().and_then(note_in).map(text)),
                ];
                Row { cells, tone: tone_of(holder) }
            }
            Self::Waiter(claim, waiter, place) => {
                let cells = vec![
                    Some(text(&claim.id)),
                    Some(format!("waits #{place}")),
                    who(Some(waiter.pid), waiter.comm.as_deref(), waiter.meta.as_ref()),
                    Some(age_cell(waiter.since)),
                    waiter.meta.as_ref().and_then(note_in).map(text),
                ];
                Row { cells, tone: Tone::Plain }
            }
            Self::Death(death) => {
                let cells = vec![
                    Some(narrate::name(&death.about.registry, death.about.id.as_deref())),
                    Some(age_cell(death.time)),
                    Some(death.cause.clone()),
                ];
                Row { cells, tone: if is_failure(death.outcome) { Tone::Bad } else { Tone::Plain } }
            }
            Self::Orphan(listed) => {
                let process = &listed.process;
                let cells = vec![
                    Some(narrate::name(&process.registry, Some(&process.id))),
                    narrate::process(Some(process.pid), process.comm.as_deref()),
                    memory_cell(process.rss_bytes),
                    cpu_cell(host.usage.process_cpu(listed)),
                    ports_cell([listed]),
                    process.spared.as_ref().map(text),
                ];
                Row {
                    cells,
                    tone: if process.spared.is_some() { Tone::Plain } else { Tone::Warning },
                }
            }
        }
    }
}

fn agent_row(session: &Session, host: &Host) -> Row {
    let entry = Entry::new(session);
    let view = &session.view;
    let is_other_users = view.uid != rustix::process::geteuid().as_raw();
    let cells = vec![
        Some(narrate::session_name(session)),
        entry.field("name").map(|name| shortened(&text(name), NAME_WIDTH, Shrink::TruncateEnd)),
        Some(entry.status()),
        entry.directory(),
        memory_cell(host.usage.tree_memory(view.generation)),
        cpu_cell(host.usage.tree_cpu(view.generation)),
        ports_cell(host.usage.tree(view.generation)),
        view.started.map(age_cell),
        if is_other_users { Some(view.uid.to_string()) } else { None },
    ];
    Row { cells, tone: tone_of(session) }
}

/// Returns the session's status if it hangs or is in doubt.
fn warning_status(session: &Session) -> Option<String> {
    if session.view.state == State::Alive && session.unresponsive.is_none() {
        return None;
    }
    Some(Entry::new(session).status())
}

fn tone_of(session: &Session) -> Tone {
    if warning_status(session).is_some() { Tone::Warning } else { Tone::Plain }
}

/// Milliseconds would only flicker on a screen that is drawn once a second.
fn age_cell(time: Time) -> String {
    let age = time.age();
    let words = if age.as_secs() == 0 { "0s".to_owned() } else { narrate::span(age) };
    format!("{words:>6}")
}
