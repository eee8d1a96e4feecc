//! Works out for which agent a process holds a claim or waits for one, and what it says of its work.

use std::collections::HashMap;

use presenced_api::{LOCAL, ListedProcess, Meta, State, reply::Session, text::parse_own_json};

/// Maps a pid to the `REGISTRY/ID` of the session that it owns, or whose tree it is in.
#[derive(Default)]
pub struct AgentsByPid(HashMap<u32, String>);

impl AgentsByPid {
    /// Only the `wanted` pids are kept, since a host may have many thousands of others.
    pub fn new<'a>(
        sessions: impl IntoIterator<Item = &'a Session>,
        processes: impl IntoIterator<Item = &'a ListedProcess>,
        wanted: impl Fn(u32) -> bool,
    ) -> Self {
        let mut names = HashMap::new();
        for ListedProcess { process, .. } in processes {
            if wanted(process.pid) && *process.registry != *LOCAL {
                names.insert(process.pid, format!("{}/{}", process.registry, process.id));
            }
        }
        for Session { view, .. } in sessions {
            // Unless a session is alive, its pid may be no more than a number in a record.
            if let Some(pid) = view.pid
                && wanted(pid)
                && view.state == State::Alive
                && *view.registry != *LOCAL
            {
                names.insert(pid, format!("{}/{}", view.registry, view.id));
            }
        }
        Self(names)
    }

    /// Returns the agent of a holder or a waiter. `presenced-mcp` names its agent in the claim's `meta`,
    /// which also works where no tree is followed.
    pub fn agent_of(&self, pid: Option<u32>, meta: Option<&Meta>) -> Option<String> {
        if let Some(meta) = meta
            && let Ok(fields) = parse_own_json(meta.as_json().as_bytes())
            && let Some(agent) = fields["agent"].as_str()
        {
            return Some(agent.to_owned());
        }
        self.0.get(&pid?).cloned()
    }
}

/// Returns the `note` of a claim that was taken for an agent, and the whole `meta` of any other. The text
/// is the claimant's own, and is not escaped.
pub fn note_in(meta: &Meta) -> Option<String> {
    let fields = parse_own_json(meta.as_json().as_bytes()).unwrap_or_default();
    match fields["note"].as_str() {
        Some(note) => Some(note.to_owned()),
        None if fields["agent"].is_string() => None,
        None => Some(meta.as_json().to_owned()),
    }
}
