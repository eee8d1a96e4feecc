//! The routes that describe the monitor itself (`/v1/status`, `/v1/outline` and `/v1/progress`),
//! and `/v1/explain`, which says why one file is still there.
//!
//! A *registry* is one configured set of files to watch. Root and the configured *observers* may
//! see every user's sessions and errors. Anyone else sees only their own.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use arcstr::ArcStr;
use axum::{
    Extension,
    extract::{RawQuery, State},
    http::StatusCode,
};
use presenced_api::{Counts, Outline, Time, text::decode_path};
use serde::Serialize;
use serde_json::json;

use super::{Account, Caller, Error, Reply, WithMonitor};
use crate::{monitor::Monitor, pool::is_making_progress, sys::notify};

/// One registry, as `/v1/status` shows it.
#[derive(Serialize)]
pub struct RegistryStatus {
    #[serde(flatten)]
    pub counts: Counts,
    /// Whether one of the registry's threads is stuck in a filesystem.
    pub stalled: bool,
    /// Whether the registry is configured to remove the files of dead sessions.
    reap: bool,
    last_scan: Option<Time>,
    errors: Vec<String>,
    warnings: Vec<String>,
}

/// Returns the status of each registry by its name, as far as the caller may see it.
pub fn registries(monitor: &Monitor, caller: Caller) -> BTreeMap<ArcStr, RegistryStatus> {
    let visible = |messages: Vec<(u32, String)>| {
        messages.into_iter().filter(|(uid, _)| caller.sees(*uid)).map(|(_, text)| text).collect()
    };
    let mut registries = BTreeMap::new();
    for handle in monitor.registries() {
        let status = RegistryStatus {
            counts: Counts::default(),
            stalled: handle.is_stalled(caller.scope),
            reap: handle.registry.reap,
            last_scan: handle.last_scan(),
            errors: visible(handle.health().errors),
            warnings: visible(handle.warnings()),
        };
        registries.insert(handle.registry.name.clone(), status);
    }
    let event_store = monitor.services.event_store.lock();
    for view in event_store.table.rows(caller.scope).map(|row| &row.session) {
        if let Some(status) = registries.get_mut(&view.registry) {
            status.counts.add(view);
        }
    }
    registries
}

/// Returns the counts of what has been dropped since the start:
///
/// - `ring`: eBPF reports that did not fit the ring buffer.
/// - `skipped`: runs of an eBPF probe that the kernel skipped.
/// - `forks`: the same for the fork probe.
/// - `inotify`: overflows of an inotify queue.
/// - `log`: events that could not be stored.
pub fn drops(monitor: &Monitor) -> BTreeMap<&'static str, u64> {
    let probes = monitor.services.sources.probes.as_ref();
    [
        ("ring", probes.map_or(0, |probes| probes.dropped())),
        ("skipped", probes.map_or(0, |probes| probes.skipped_runs())),
        ("forks", monitor.services.trees.skipped_forks.load(Relaxed)),
        ("inotify", notify::OVERFLOWS.load(Relaxed)),
        ("log", monitor.services.event_store.lock().lost),
    ]
    .into()
}

pub async fn status(State(monitor): WithMonitor, caller: Caller) -> Reply {
    let seq = monitor.services.event_store.lock().seq;
    let status = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "pid": std::process::id(),
        "started": monitor.started,
        "seq": seq,
        "dry_run": monitor.services.dry_run,
        "sources": monitor.services.sources.status,
        "drops": drops(&monitor),
        "registries": registries(&monitor, caller),
    });
    Ok(super::json(StatusCode::OK, &status))
}

/// Serves what `presenced-fleet` needs in order to copy this host's sessions, and cannot learn from
/// events.
pub async fn outline(State(monitor): WithMonitor, caller: Caller) -> Reply {
    if !caller.reads_all {
        let uid = caller.peer.uid;
        let message =
            format!("uid {uid} is not among the `observers` of the monitor's configuration");
        return Err(Error::forbidden(&message));
    }
    let edits = monitor.services.event_store.lock().edits;
    let outline = Outline { registries: monitor.names(), observers: monitor.observers(), edits };
    Ok(super::json(StatusCode::OK, &outline))
}

/// Says whether the first scan of the files is over, and if not, whether it is still moving. This
/// is the one route that does not wait for that scan, so a client can tell a slow start from a
/// hang.
pub async fn progress(State(monitor): WithMonitor) -> Reply {
    let ready = monitor.is_ready();
    let advancing = !ready && is_making_progress();
    Ok(super::json(StatusCode::OK, &json!({ "ready": ready, "advancing": advancing })))
}

pub async fn explain(
    State(monitor): WithMonitor,
    Extension(account): Extension<Arc<Account>>,
    caller: Caller,
    RawQuery(query): RawQuery,
) -> Reply {
    let Some(path) = absolute_path_in(query.as_deref().unwrap_or_default()) else {
        return Err(Error::bad_request("`path` must be an absolute path"));
    };
    let viewer = caller.acting()?.scope;
    let explained = monitor.explain(path, viewer, account.path_walks.clone()).await;
    Ok(super::json(StatusCode::OK, &explained))
}

/// Reads the query's `path` parameter. axum's parser will not do, because a path need not be UTF-8.
fn absolute_path_in(query: &str) -> Option<Arc<Path>> {
    let encoded = query.split('&').find_map(|pair| pair.strip_prefix("path="))?;
    let path = decode_path(&encoded.replace('+', " "));
    if path.is_absolute() { Some(path) } else { None }
}
