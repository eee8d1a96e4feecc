//! `GET /v1/processes`, which lists the processes in sessions' trees as they are now.
//!
//! A *tree* is a session's owner with all of its descendants. `kill-orphans` acts on this listing. So
//! before an *orphan* is shown as not spared, the monitor makes sure that it has no session of its own.

use std::{collections::BTreeSet, sync::Arc};

use arcstr::ArcStr;
use axum::{
    Extension,
    extract::{Query, State},
};
use futures_util::future::join_all;
use presenced_api::{ListedProcess, request::ProcessQuery, text::json_line};
use presenced_server::listing;

use super::{Account, Caller, Error, Reply, WithMonitor, find_registry, has_caught_up};
use crate::{
    evidence::{HOST, process},
    monitor::Monitor,
    pool::Refusal,
    sys::identity,
    trees::{SessionFilter, SessionTree, Survey},
};

pub async fn list(
    State(monitor): WithMonitor,
    Extension(account): Extension<Arc<Account>>,
    caller: Caller,
    Query(mut query): Query<ProcessQuery>,
) -> Reply {
    query.registry.take_if(|name| name.is_empty());
    query.id.take_if(|id| id.is_empty());
    let permit = account.listing().await;
    let named = find_named_session(&monitor, &query, caller).await?;
    let ProcessQuery { registry, id, generation, .. } = query.clone();
    let filter = SessionFilter { uid: caller.scope, registry, id, generation };
    let session = named.or(generation);
    let trees = &monitor.services.trees;
    let mut survey = trees.survey(filter.clone(), session).await?;
    if query.id.is_some() && named.is_none() && survey.trees.is_empty() {
        return Err(Refusal::NotFound.into());
    }

    // An orphan may have announced a session a moment ago. Its descendants are then that session's too.
    let mut caught_up = BTreeSet::new();
    let users = users_of_orphans(&survey);
    if !users.is_empty() {
        caught_up = catch_up(&monitor, users).await;
        survey = trees.survey(filter, session).await?;
    }
    let unsure_users = &users_of_orphans(&survey) - &caught_up;

    let mut processes = Vec::new();
    let event_store = &monitor.services.event_store;
    for (_, listing) in trees.examiner.examine(survey.trees, event_store, unsure_users).await {
        processes.extend(listing.into_iter().filter(|it| it.process.orphan || !query.orphans));
    }
    if !caller.reads_all {
        processes = processes.into_iter().map(|it| redacted(it, caller.peer.uid)).collect();
    }
    let head = format!(
        "{{\"complete\":{},\"pid_namespace\":{},\"processes\":[",
        survey.is_complete, HOST.pid_namespace
    );
    Ok(listing::reply(head, processes, json_line, permit).await)
}

/// If the query has an id, this checks that session now, and returns the newest generation that fits.
async fn find_named_session(
    monitor: &Monitor,
    query: &ProcessQuery,
    caller: Caller,
) -> Result<Option<u64>, Error> {
    let handle = query.registry.as_ref().map(|name| find_registry(monitor, name)).transpose()?;
    let Some(id) = query.id.as_deref().map(ArcStr::from) else { return Ok(None) };
    let handle = handle.ok_or(Error::bad_request("`id` needs `registry`"))?;
    let searched = handle.search(id.clone(), caller.scope).await;
    let event_store = monitor.services.event_store.lock();
    let rows = event_store.table.named(&handle.registry.name, &id, caller.scope);
    let generations = rows.map(|row| row.session.generation);
    let newest = generations.filter(|it| query.generation.is_none_or(|wanted| wanted == *it)).max();
    if newest.is_none() {
        searched?;
    }
    Ok(newest)
}

/// Returns the users who may have a session that one of the orphans owns: the orphan's own user, that of
/// its tree, and the monitor's, since root's sessions can be owned by any process.
fn users_of_orphans(survey: &Survey) -> BTreeSet<u32> {
    let mut users = BTreeSet::new();
    for SessionTree { session, tree, .. } in &survey.trees {
        for orphan in tree.members.iter().filter(|member| member.is_orphan) {
            users.extend(process::uid_of(orphan.lineage.process.pid));
            users.extend([session.uid, identity::own_uid()]);
        }
    }
    users
}

/// Returns those of the users whose files and processes have all been judged.
async fn catch_up(monitor: &Monitor, users: BTreeSet<u32>) -> BTreeSet<u32> {
    let waits = users
        .into_iter()
        .map(async |uid| if has_caught_up(monitor, uid).await { Some(uid) } else { None });
    join_all(waits).await.into_iter().flatten().collect()
}

fn redacted(listed: ListedProcess, uid: u32) -> ListedProcess {
    if listed.process.uid == Some(uid) {
        return listed;
    }
    ListedProcess::without_details(listed.process.redacted_for(uid))
}
