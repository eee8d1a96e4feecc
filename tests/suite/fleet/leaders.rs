//! Tests that a claim has one leader whatever etcd does, with leaders under `claim --supervise`.
//!
//! Each test builds a `Lab` (lab.rs): a real etcd with the given number of members, and hosts on a
//! private network. `LONG` and `SHORT` give the length of a host's lease. A `Ledger` starts contenders
//! whose command has a worker that is hard to stop, and shows whether two leaders ever ran at once.

use presenced_testkit::{actor::Process, ledger::Ledger, wait_until};
use serde_json::json;

use super::lab::*;
use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(a_leader_that_has_only_etcds_stalled_leader_is_stopped_in_time);
    suite.once(a_leader_keeps_its_claim_while_etcds_leader_stalls_and_recovers);
    suite.once(a_host_moves_away_from_a_stalled_follower);
    suite.once(a_leader_that_is_cut_off_gets_sigterm_and_is_gone_in_time);
    suite.once(a_leader_outlasts_a_restart_of_its_daemon_but_not_its_absence);
    suite.once(the_claim_of_a_killed_supervisor_passes_on_after_its_workers);
    suite.once(a_leader_outlasts_a_full_etcd);
}

/// This lease is long enough to ride out an election on a busy machine.
const MEDIUM: &[&str] = &["--ttl", "15s"];

fn lab_with_ledger(world: World, members: usize) -> (Lab, Ledger) {
    for program in ["bash", "flock", "strace"] {
        need_program(program);
    }
    let ledger = Ledger::new(&world);
    (Lab::new(world, members), ledger)
}

/// Starts a leader on `a`, and a standby on `b`.
fn contest(ledger: &Ledger, a: &Machine, b: &Machine) -> (Process, Process) {
    let holder = ledger.contender(&mut a.cli(&[]));
    ledger.leader(0);
    (holder, ledger.contender(&mut b.cli(&[])))
}

/// Starts a host that is using this member of etcd. It knows the others too.
fn host_using(lab: &mut Lab, member: usize, name: &str, arguments: &[&str]) -> Machine {
    let mut host = lab.unstarted(name, arguments);
    // Each start picks a member at random.
    wait_until("the host to pick the member", || {
        host.launch();
        host.await_joined();
        host.get("/v1/status")["etcd"] == lab.members[member].url()
    });
    host
}

/// Waits until etcd has had this many more renewals, which is how a test lets time pass.
fn await_renewals(lab: &Lab, members: &[usize], count: u64) {
    let renewals = || members.iter().map(|index| lab.members[*index].requests().0).sum::<u64>();
    let before = renewals();
    wait_until("renewals", || renewals() >= before + count);
}

fn a_leader_that_has_only_etcds_stalled_leader_is_stopped_in_time(world: World) {
    let (mut lab, ledger) = lab_with_ledger(world, 3);
    let stalled = lab.leader();
    let url = lab.members[stalled].url();
    let a = lab.host("a", &[SHORT, &["--etcd", &url]].concat());
    let b = lab.host("b", LONG);
    let (mut holder, _standby) = contest(&ledger, &a, &b);
    let stream = a.open("GET", "/v1/events?follow=true&registry=fleet", "").unwrap();
    lab.members[stalled].stall_disk();
    ledger.leader(1);
    ledger.assert_sound();
    assert_eq!(holder.exit_code(), Some(3));
    assert_eq!(types(&stream.collect::<Vec<_>>()), ["withdrawn"]);
    lab.members[stalled].resume_disk();
    a.expect("fleet/job", json!({ "host": "b", "state": "alive" }));
}

/// When it recovers, the stalled member revokes the leases that it has seen expire meanwhile.
fn a_leader_keeps_its_claim_while_etcds_leader_stalls_and_recovers(world: World) {
    let (mut lab, ledger) = lab_with_ledger(world, 3);
    let stalled = lab.leader();
    let a = host_using(&mut lab, stalled, "a", MEDIUM);
    let b = lab.host("b", MEDIUM);
    let (holder, _standby) = contest(&ledger, &a, &b);
    let others: Vec<_> = (0..3).filter(|index| *index != stalled).collect();
    lab.members[stalled].stall_disk();
    // Two hosts renew ten times in a lease.
    await_renewals(&lab, &others, 12);
    lab.members[stalled].resume_disk();
    wait_until("the member", || lab.members[stalled].is_healthy());
    await_renewals(&lab, &[0, 1, 2], 2);
    assert!(!holder.has_ended());
    assert_eq!(ledger.leaders().len(), 1);
    assert!(!a.fleet_log().contains("lease has gone"));
}

fn a_host_moves_away_from_a_stalled_follower(world: World) {
    let (mut lab, ledger) = lab_with_ledger(world, 3);
    let stalled = (lab.leader() + 1) % 3;
    let url = lab.members[lab.leader()].url();
    let a = lab.host("a", &[LONG, &["--etcd", &url]].concat());
    let b = host_using(&mut lab, stalled, "b", MEDIUM);
    let (holder, _standby) = contest(&ledger, &a, &b);
    let mut stream = b.open("GET", "/v1/events?follow=true&type=dead", "").unwrap();
    lab.members[stalled].stall_disk();
    holder.kill();
    assert_fits(&stream.next().unwrap(), json!({ "host": "a", "id": "job" }));
    ledger.leader(1);
    ledger.assert_sound();
}

fn a_leader_that_is_cut_off_gets_sigterm_and_is_gone_in_time(world: World) {
    let (mut lab, ledger) = lab_with_ledger(world, 1);
    let a = lab.host("a", &["--ttl", "10s"]);
    let b = lab.host("b", LONG);
    let (mut holder, _standby) = contest(&ledger, &a, &b);
    lab.cut("a");
    ledger.leader(1);
    ledger.assert_sound();
    assert!(ledger.was_terminated(ledger.leader(0)));
    assert_eq!(holder.exit_code(), Some(3));
    assert!(ledger.messages().contains("fleet/job may be lost"), "{}", ledger.messages());
}

fn a_leader_outlasts_a_restart_of_its_daemon_but_not_its_absence(world: World) {
    let (mut lab, ledger) = lab_with_ledger(world, 1);
    let mut a = lab.host("a", &["--ttl", "6s"]);
    let b = lab.host("b", LONG);
    let (mut holder, _standby) = contest(&ledger, &a, &b);
    a.launch();
    await_renewals(&lab, &[0], 7);
    assert!(!holder.has_ended());

    // A daemon that cannot join must not vouch for the claim.
    a.daemon = None;
    a.monitor = None;
    a.launch();
    ledger.leader(1);
    ledger.assert_sound();
    assert_eq!(holder.exit_code(), Some(3));
}

fn the_claim_of_a_killed_supervisor_passes_on_after_its_workers(world: World) {
    let (mut lab, ledger) = lab_with_ledger(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let (holder, _standby) = contest(&ledger, &a, &b);
    holder.kill();
    let inner = Process::adopt(ledger.leader(1).supervisor);
    let _standby = ledger.contender(&mut a.cli(&[]));
    inner.kill();
    ledger.leader(2);
    ledger.assert_sound();
}

fn a_leader_outlasts_a_full_etcd(world: World) {
    let (mut lab, ledger) = lab_with_ledger(world, 1);
    let a = lab.host("a", &["--ttl", "6s"]);
    let b = lab.host("b", LONG);
    let (holder, _standby) = contest(&ledger, &a, &b);
    let agent = a.announce("agent");
    b.expect_state("agent", "alive");
    lab.fill();
    agent.kill();
    await_renewals(&lab, &[0], 10);
    lab.etcdctl("alarm disarm");
    b.expect_state("agent", "dead");
    assert!(!holder.has_ended());
    holder.kill();
    ledger.leader(1);
    ledger.assert_sound();
}
