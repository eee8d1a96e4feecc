//! `GET /metrics`, in the Prometheus text format.
//!
//! The gauges are worked out anew for each request, from the same data as `/v1/status`. The
//! counters of events are kept by the event store. Both cover only the sessions that the caller may
//! see.

use axum::{
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use presenced_core::Symptom;
use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};
use strum::VariantNames;

use super::{Caller, Error, Reply, WithMonitor, status};
use crate::monitor::Monitor;

pub async fn scrape(State(monitor): WithMonitor, caller: Caller) -> Reply {
    match render(&monitor, caller) {
        Ok(text) => Ok(([(CONTENT_TYPE, presenced_api::METRICS_TYPE)], text).into_response()),
        Err(error) => {
            Err(Error::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", error.to_string()))
        }
    }
}

fn render(monitor: &Monitor, caller: Caller) -> prometheus::Result<String> {
    // This `Registry` is Prometheus's set of metrics, and not one of the monitor's registries.
    let snapshot = Registry::new();
    let gauge = |name: &str, help: &str, labels| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        snapshot.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let sessions = gauge("presenced_sessions", "Sessions in each state.", &["registry", "state"])?;
    let unresponsive = gauge(
        "presenced_unresponsive_sessions",
        "Sessions that are unresponsive, by reason.",
        &["registry", "reason"],
    )?;
    let oldest = gauge(
        "presenced_oldest_indeterminate_seconds",
        "Age of the longest doubt.",
        &["registry"],
    )?;
    let stalled = gauge(
        "presenced_registry_stalled",
        "1 while a registry's filesystem hangs.",
        &["registry"],
    )?;
    let orphans = gauge("presenced_orphans", "Orphans that still run.", &["registry"])?;
    let active = gauge("presenced_source_active", "1 for a source that runs.", &["source"])?;
    let drops = IntCounterVec::new(
        Opts::new("presenced_drops_total", "Overflows, and events not stored."),
        &["queue"],
    )?;
    snapshot.register(Box::new(drops.clone()))?;

    let counters = monitor.services.event_store.lock().metrics.of(caller.scope);
    for (name, status) in status::registries(monitor, caller) {
        counters.start_at_zero(&name, &monitor.services.sources.active());
        for reason in Symptom::VARIANTS {
            let count = status.counts.unresponsive.get(reason).copied().unwrap_or(0);
            unresponsive.with_label_values(&[&*name, reason]).set(count as f64);
        }
        for (state, count) in [
            ("alive", status.counts.alive),
            ("indeterminate", status.counts.indeterminate),
            ("dead", status.counts.dead),
        ] {
            sessions.with_label_values(&[&*name, state]).set(count as f64);
        }
        let orphan_count = monitor.services.trees.orphan_count(&name, caller.scope);
        orphans.with_label_values(&[&*name]).set(orphan_count as f64);
        let oldest_age = status.counts.oldest_indeterminate.map(|since| since.age());
        oldest.with_label_values(&[&*name]).set(oldest_age.unwrap_or_default().as_secs_f64());
        stalled.with_label_values(&[&*name]).set(u8::from(status.stalled).into());
    }
    for (source, availability) in &monitor.services.sources.status {
        active.with_label_values(&[<&str>::from(source)]).set(u8::from(availability.active).into());
    }
    for (queue, count) in status::drops(monitor) {
        drops.with_label_values(&[queue]).inc_by(count);
    }

    let mut families = snapshot.gather();
    families.extend(counters.collect());
    families.retain(|family| !family.get_metric().is_empty());
    TextEncoder::new().encode_to_string(&families)
}
