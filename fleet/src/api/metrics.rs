//! The fleet's `/metrics`, which answers whatever state etcd is in. Each host's monitor serves the
//! metrics about sessions.

use axum::{
    extract::{Query, State},
    http::header::CONTENT_TYPE,
    response::IntoResponse,
};
use presenced_api::METRICS_TYPE;
use presenced_server::Reply;

use super::{
    scope::OnHost,
    status::{check_health, hosts},
};
use crate::{args::host_name, fleet::WithFleet};

#[derive(Default)]
struct Page(String);

impl Page {
    fn describe(&mut self, name: &str, kind: &str, help: &str) {
        self.0 += &format!("# HELP presenced_fleet_{name} {help}\n");
        self.0 += &format!("# TYPE presenced_fleet_{name} {kind}\n");
    }

    fn add(&mut self, name: &str, kind: &str, help: &str, value: impl Into<i128>) {
        self.describe(name, kind, help);
        self.0 += &format!("presenced_fleet_{name} {}\n", value.into());
    }
}

pub async fn metrics(State(fleet): WithFleet, Query(on): Query<OnHost>) -> Reply {
    let health = check_health(&fleet, &on).await?;
    let is_current = health.etcd_problem.is_none();
    let mut page = Page::default();
    page.add("etcd_reachable", "gauge", "1 while etcd's quorum answers this host.", is_current);
    page.add("etcd_full", "gauge", "1 while etcd is too full to take writes.", health.is_etcd_full);
    let help = "1 while this host grants no claim, as etcd is behind a revision that it has seen.";
    page.add("etcd_went_back", "gauge", help, health.went_back.is_some());
    if let Some(revision) = health.etcd_revision {
        page.add("etcd_revision", "gauge", "etcd's revision when it last answered.", revision);
    }
    let help = "Times that this host has left a member of etcd that failed.";
    page.add("etcd_member_failures_total", "counter", help, health.member_failures);
    let is_publishing = is_current && health.obstacle.is_none();
    page.add("publishing", "gauge", "1 while this host publishes its sessions.", is_publishing);
    let help = "Claims that this host has withdrawn because its lease could lapse.";
    page.add("claims_lost_total", "counter", help, health.lost_claims);

    // Without etcd, this host cannot tell which of the others are reachable.
    if is_current {
        page.describe("host_reachable", "gauge", "0 for a host whose lease has lapsed.");
        for (host, status) in hosts(fleet.engine().replica(), &health, &on) {
            // The names come from etcd. One that is not plain could break out of its label.
            if host_name(&host).is_ok() {
                let value = u8::from(status.reachable);
                page.0 += &format!("presenced_fleet_host_reachable{{host=\"{host}\"}} {value}\n");
            }
        }
    }
    Ok(([(CONTENT_TYPE, METRICS_TYPE)], page.0).into_response())
}
