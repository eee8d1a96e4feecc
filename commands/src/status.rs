//! `presenced status`, which prints the state of a monitor or of the fleet.

use std::{
    collections::BTreeMap,
    io::{Result, Write, stdout},
};

use presenced_api::{
    reply::{HostStatus, SessionCounts, Status},
    text::Escaped,
};
use presenced_client::Client;

use crate::{
    Common, Completion, Exit,
    narrate::{age, table, text, text_or_dash},
};

pub async fn run(client: &Client, args: Common) -> Completion {
    let reply = client.for_user(args.uid).status().await?;
    if args.json {
        stdout().write_all(&reply.json)?;
        return Ok(Exit::Yes);
    }
    let status = &reply.value;
    match &status.hosts {
        Some(hosts) => print_fleet(status, hosts)?,
        None => print_monitor(status)?,
    }
    print_problems(status)?;
    Ok(Exit::Yes)
}

fn yes_or_no(value: bool) -> String {
    if value { "yes" } else { "no" }.to_owned()
}

/// Returns the first cells of a row: a name, and the number of sessions in each state.
fn name_and_counts(name: &str, counts: &SessionCounts) -> Vec<String> {
    vec![text(name), text(counts.alive), text(counts.indeterminate), text(counts.dead)]
}

fn print_first_line(program: &str, status: &Status, suffix: &str) -> Result<()> {
    let version = Escaped(&status.version);
    let uptime = age(Some(status.started));
    writeln!(stdout(), "{program} {version}, pid {}, up {uptime}{suffix}\n", status.pid)
}

fn print_monitor(status: &Status) -> Result<()> {
    print_first_line("presenced", status, if status.dry_run { ", dry run" } else { "" })?;
    let sources = status
        .sources
        .iter()
        .map(|(name, source)| [text(name), yes_or_no(source.active), text(&source.detail)]);
    table(["SOURCE", "ACTIVE", "DETAIL"], sources)?;
    writeln!(stdout())?;

    let mut rows = Vec::new();
    for (name, registry) in &status.registries {
        let mut row = name_and_counts(name, &registry.counts);
        row.push(yes_or_no(registry.reap));
        if registry.stalled {
            row.push("stalled".to_owned());
        } else {
            row.push(format!("{} ago", age(registry.last_scan)));
        }
        rows.push(row);
    }
    table(["REGISTRY", "ALIVE", "INDETERMINATE", "DEAD", "REAPS", "LAST SCAN"], rows)
}

fn print_fleet(status: &Status, hosts: &BTreeMap<String, HostStatus>) -> Result<()> {
    let own_host = text_or_dash(status.host.as_ref());
    let etcd = text_or_dash(status.etcd.as_ref());
    let version =
        status.etcd_version.as_ref().map_or(String::new(), |it| format!(" ({})", Escaped(it)));
    print_first_line(
        "presenced-fleet",
        status,
        &format!(", on {own_host}, with etcd at {etcd}{version}"),
    )?;
    if status.etcd_reachable == Some(false) {
        writeln!(stdout(), "etcd cannot be used, so this is only what was last known.\n")?;
    } else if status.etcd_full {
        writeln!(stdout(), "etcd is full, so this is only what was last published.\n")?;
    }

    let mut rows = Vec::new();
    for (name, host) in hosts {
        let mut row = name_and_counts(name, &host.counts);
        if host.reachable {
            row.push("yes".to_owned());
        } else if host.lost.is_none() {
            row.push("no".to_owned());
        } else {
            row.push(format!("no, for {}", age(host.lost)));
        }
        rows.push(row);
    }
    table(["HOST", "ALIVE", "INDETERMINATE", "DEAD", "REACHABLE"], rows)?;
    writeln!(stdout())?;

    let registries =
        status.registries.iter().map(|(name, registry)| name_and_counts(name, &registry.counts));
    table(["REGISTRY", "ALIVE", "INDETERMINATE", "DEAD"], registries)
}

fn print_problems(status: &Status) -> Result<()> {
    for (name, registry) in &status.registries {
        let name = Escaped(name);
        for (reason, count) in &registry.counts.unresponsive {
            writeln!(stdout(), "unresponsive in {name}: {count} {}", Escaped(reason))?;
        }
        for error in &registry.errors {
            writeln!(stdout(), "error in {name}: {}", Escaped(error))?;
        }
        for warning in &registry.warnings {
            writeln!(stdout(), "warning in {name}: {}", Escaped(warning))?;
        }
    }
    if let Some(obstacle) = &status.obstacle {
        writeln!(stdout(), "this host is not publishing: {}", Escaped(obstacle))?;
    }
    for warning in &status.warnings {
        writeln!(stdout(), "warning: {}", Escaped(warning))?;
    }
    for (queue, count) in &status.drops {
        if *count != 0 {
            writeln!(stdout(), "drops in {}: {count}", Escaped(queue))?;
        }
    }
    Ok(())
}
