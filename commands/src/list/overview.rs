//! The table that `presenced list` shows in a terminal: who is working on what.

use std::{collections::HashMap, io, time::Duration};

use presenced_api::{reply::Session, request::ProcessQuery};
use presenced_client::{Client, Server};

use super::{
    Entry,
    fit::{Column, Shrink, fit},
};
use crate::narrate::{self, text};

/// A list is wanted at once, so it goes without the memory if that takes longer than this to read.
const WAIT_FOR_MEMORY: Duration = Duration::from_secs(2);

/// This maps a session's generation to the resident memory of its tree.
type Memory = HashMap<u64, u64>;

pub async fn print(client: &Client, sessions: &[Session], width: usize) -> io::Result<()> {
    let memory = memory_of_trees(client, sessions).await;
    let entries: Vec<Entry> = sessions.iter().map(Entry::new).collect();
    let mut columns = Vec::new();
    // A column that has nothing to say about any session is left out.
    let mut add = |title, shrink, cell: &dyn Fn(&Entry) -> Option<String>| {
        let cells: Vec<_> = entries.iter().map(cell).collect();
        if cells.iter().any(Option::is_some) || entries.is_empty() {
            let cells = cells.into_iter().map(|cell| cell.unwrap_or("-".to_owned())).collect();
            columns.push(Column::new(title, cells, shrink));
        }
    };
    if sessions.iter().any(|session| session.host.is_some()) {
        add("HOST", Shrink::TruncateEnd, &|entry| entry.session.host.as_ref().map(text));
    }
    add("SESSION", Shrink::TruncateEndLast, &|entry| Some(narrate::session_name(entry.session)));
    if sessions.iter().any(|session| session.view.uid != sessions[0].view.uid) {
        add("UID", Shrink::DropColumn, &|entry| Some(entry.view.uid.to_string()));
    }
    add("NAME", Shrink::TruncateEnd, &|entry| entry.field("name").map(text));
    add("STATUS", Shrink::TruncateEnd, &|entry| Some(entry.status()));
    add("DIRECTORY", Shrink::TruncateStart, &|entry| entry.directory());
    add("AGE", Shrink::Never, &|entry| entry.age().map(narrate::span));
    add("MEMORY", Shrink::Never, &|entry| {
        memory.get(&entry.view.generation).map(|it| narrate::bytes(*it))
    });
    if !entries.is_empty() {
        add("PID", Shrink::DropColumn, &|entry| entry.view.pid.map(text));
        add("DETAILS", Shrink::TruncateEnd, &|entry| entry.details());
    }

    let columns = fit(columns, width);
    let rows = (0..sessions.len()).map(|row| columns.iter().map(move |it| it.cells[row].clone()));
    narrate::table(columns.iter().map(|column| column.title), rows)
}

/// The result is empty if the server does not follow trees, as the fleet and earlier releases do not.
async fn memory_of_trees(client: &Client, sessions: &[Session]) -> Memory {
    let mut memory = Memory::new();
    if sessions.is_empty() || client.server() == Server::Fleet {
        return memory;
    }
    let mut query = ProcessQuery::default();
    let registry = &sessions[0].view.registry;
    if sessions.iter().all(|session| session.view.registry == *registry) {
        query.registry = Some(registry.to_string());
    }
    if let Ok(Ok(reply)) = tokio::time::timeout(WAIT_FOR_MEMORY, client.processes(&query)).await {
        for process in reply.value.processes.iter().map(|listed| &listed.process) {
            *memory.entry(process.generation).or_default() += process.rss_bytes.unwrap_or(0);
        }
    }
    memory
}
