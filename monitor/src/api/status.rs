//! How the monitor is doing, and what it makes of one file.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use axum::{
    Extension,
    extract::{RawQuery, State},
    http::StatusCode,
};
use serde::Serialize;
use serde_json::json;

use super::{Caller, Error, Reply, WithMonitor, account::Account};
use crate::{
    events::{self, Time},
    monitor::Monitor,
    sys::notify,
    text::decode_path,
    worker::is_making_progress,
};

#[derive(Default, Serialize)]
pub struct RegistryStatus {
    pub alive: u64,
    pub indeterminate: u64,
    pub dead: u64,
    /// By reason.
    pub unresponsive: BTreeMap<&'static str, u64>,
    pub oldest_indeterminate: Option<Time>,
    pub stalled: bool,
    reap: bool,
    last_scan: Option<Time>,
    errors: Vec<String>,
}

pub fn registries(monitor: &Monitor, caller: Caller) -> BTreeMap<Arc<str>, RegistryStatus> {
    let mut registries = BTreeMap::new();
    for handle in monitor.registries() {
        let health = handle.health();
        let errors = health
            .errors
            .into_iter()
            .filter(|(uid, _)| caller.sees(*uid))
            .map(|(_, error)| error)
            .collect();
        let (stalled, reap, last_scan) =
            (handle.is_stalled(caller.scope), handle.registry.reap, handle.last_scan());
        registries.insert(
            handle.registry.name.clone(),
            RegistryStatus { stalled, reap, last_scan, errors, ..Default::default() },
        );
    }
    let journal = monitor.services.journal.lock();
    for view in journal.table.rows(caller.scope).map(|row| &row.session) {
        let Some(status) = registries.get_mut(&view.registry) else { continue };
        if let Some(symptom) = view.unresponsive {
            *status.unresponsive.entry(symptom.into()).or_default() += 1;
        }
        match view.state {
            events::State::Alive => status.alive += 1,
            events::State::Dead => status.dead += 1,
            events::State::Indeterminate => {
                status.indeterminate += 1;
                let oldest = status.oldest_indeterminate.get_or_insert(view.since);
                *oldest = view.since.min(*oldest);
            }
        }
    }
    registries
}

pub fn drops(monitor: &Monitor) -> BTreeMap<&'static str, u64> {
    let ring = monitor.services.sources.probes.as_ref().map_or(0, |probes| probes.dropped());
    [
        ("ring", ring),
        ("inotify", notify::OVERFLOWS.load(Relaxed)),
        ("log", monitor.services.journal.lock().lost),
    ]
    .into()
}

pub async fn status(State(monitor): WithMonitor, caller: Caller) -> Reply {
    let seq = monitor.services.journal.lock().seq;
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

/// The one route that does not wait for the first scan.
pub async fn progress(State(monitor): WithMonitor) -> Reply {
    let ready = monitor.is_ready();
    Ok(super::json(
        StatusCode::OK,
        &json!({ "ready": ready, "advancing": !ready && is_making_progress() }),
    ))
}

pub async fn explain(
    State(monitor): WithMonitor,
    Extension(account): Extension<Arc<Account>>,
    caller: Caller,
    RawQuery(query): RawQuery,
) -> Reply {
    // Decoded here, because a path need not be UTF-8.
    let path =
        query.as_deref().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("path="));
    let path =
        path.map(|path| decode_path(&path.replace('+', " "))).filter(|path| path.is_absolute());
    let path = path.ok_or(Error::bad_request("`path` must be an absolute path"))?;
    let explained = monitor.explain(path, caller.acting()?.scope, account.path_walks.clone()).await;
    Ok(super::json(StatusCode::OK, &explained))
}
