//! Single faults, each staged under several seeds. The judge checks these runs too, so a test asserts
//! only what is particular to its fault.

use std::time::Duration;

use presenced_fleet_core::{
    Refusal, Request,
    etcd::{Op, Txn},
};

use crate::{
    cluster::Condition,
    faults::Fault,
    monitor::USER,
    world::{NAMES, Setup, World},
};

const TTL: Duration = Duration::from_secs(10);
const MOMENT: Duration = Duration::from_millis(500);

/// Runs `scenario` in worlds that have a leader, whose host's index it is given.
fn in_each_world(setup: impl Fn() -> Setup, scenario: impl Fn(&mut World, usize)) {
    for seed in 0..8 {
        let mut world = World::new(Setup { seed, ..setup() });
        // The varying start spreads the fault over the time between two renewals.
        world.run_for(TTL + Duration::from_millis(seed * 250));
        let holder = world.leader().unwrap();
        scenario(&mut world, holder);
    }
}

fn one_member_each() -> Setup {
    Setup { has_one_member_each: true, ..Setup::default() }
}

/// Returns a setup in which etcd's revision rises by itself, by one or two a second.
fn many_agents() -> Setup {
    Setup { agent_churn: 5, ..Setup::default() }
}

/// Holds elections until this member leads etcd, and lets the hosts get over them.
fn make_leader(world: &mut World, member: usize) {
    while world.cluster.leader != member {
        world.cluster.elect(world.now);
    }
    world.run_for(TTL);
}

#[test]
fn a_holder_that_has_only_a_stalled_leader_is_told_in_time() {
    in_each_world(one_member_each, |world, holder| {
        make_leader(world, holder);
        world.inject(Fault::Member(holder, Condition::Stalled), TTL * 4);
        world.run_for(TTL * 2);
        assert!(world.leader().is_some_and(|leader| leader != holder));
        world.settle();
    });
}

#[test]
fn a_holder_keeps_its_claim_through_any_one_members_failure() {
    for condition in [Condition::Stalled, Condition::Partitioned, Condition::Down] {
        for member in 0..3 {
            in_each_world(Setup::default, |world, holder| {
                world.inject(Fault::Member(member, condition), TTL * 2);
                world.settle();
                assert_eq!((world.leader(), world.judge.grants), (Some(holder), 1));
            });
        }
    }
}

/// When its disk recovers, a deposed leader revokes every lease that it knows of.
#[test]
fn a_deposed_leader_cannot_revoke_the_lease_of_a_holder_that_is_cut_off() {
    in_each_world(Setup::default, |world, holder| {
        world.inject(Fault::Member(world.cluster.leader, Condition::Stalled), TTL * 2);
        world.run_for(TTL * 2 - MOMENT);
        world.inject(Fault::CutOff(holder), TTL * 2);
        world.settle();
        assert_eq!(world.judge.grants, 2);
    });
}

#[test]
fn a_host_that_has_only_a_stalled_follower_stops_trusting_its_watch_and_frees_its_claim() {
    in_each_world(one_member_each, |world, holder| {
        make_leader(world, (holder + 1) % 3);
        world.inject(Fault::Member(holder, Condition::Stalled), TTL * 4);
        world.run_for(TTL);
        assert!(!world.hosts[holder].engine().is_in_contact());
        world.run_for(TTL);
        assert!(world.leader().is_some_and(|leader| leader != holder));
        world.settle();
    });
}

fn revoke_lease_of(world: &mut World, host: usize) {
    let key = world.cluster.store.get(&format!("/p/leases/{}", NAMES[host])).unwrap();
    world.cluster.revoke(key.lease);
}

#[test]
fn a_healthy_host_whose_lease_is_revoked_keeps_its_claim() {
    in_each_world(Setup::default, |world, holder| {
        revoke_lease_of(world, holder);
        world.settle();
        assert_eq!((world.leader(), world.judge.grants), (Some(holder), 1));
    });
}

/// The host can write again just after its holder is told, so it could publish the loss at once.
#[test]
fn a_holder_that_is_told_of_its_loss_gets_time_to_stop() {
    in_each_world(Setup::default, |world, holder| {
        revoke_lease_of(world, holder);
        while world.hosts[holder].engine().is_ready() {
            world.run_for(Duration::from_micros(10));
        }
        world.inject(Fault::FleetFrozen(holder), MOMENT + Duration::from_millis(50));
        world.settle();
        assert_eq!(world.judge.grants, 2);
    });
}

#[test]
fn a_full_etcd_costs_no_claim_and_no_host_vouches_for_the_dead() {
    in_each_world(Setup::default, |world, holder| {
        world.is_busy = false;
        let agent = world.hosts[holder].start_agent(world.now);
        world.inject(Fault::EtcdFull, TTL * 3);
        world.hosts[holder].kill(agent);
        world.run_for(TTL * 2);
        for host in 0..3 {
            let refusal = world.ask(host, Request::CatchUp).err();
            assert!(matches!(refusal, Some(Refusal::NoEtcd(text)) if text.contains("full")));
            assert!(world.ask(host, Request::CheckHealth).is_ok());
            assert!(world.hosts[host].engine().health().is_etcd_full);
        }
        world.settle();
        assert_eq!((world.leader(), world.judge.grants), (Some(holder), 1));
    });
}

#[test]
fn after_a_restore_no_claim_is_granted_until_the_revision_has_passed_the_last_token() {
    for is_restarted in [false, true] {
        in_each_world(many_agents, |world, _| {
            let backup = world.cluster.store.clone();
            for _ in 0..40 {
                world.inject(Fault::ContenderKilled(world.leader().unwrap()), Duration::ZERO);
                world.run_for(MOMENT);
            }
            let grants = world.judge.grants;
            world.judge.excuses_refusals = true;
            if is_restarted {
                for host in 0..3 {
                    world.inject(Fault::FleetDown(host), MOMENT);
                }
            }
            world.restore_etcd(backup);
            world.run_for(TTL);
            assert_eq!((world.leader(), world.judge.grants), (None, grants));
            for host in &world.hosts {
                assert!(matches!(host.contender.last_refusal, Some(Refusal::EtcdWentBack(_))));
            }
            // The agents' comings and goings raise the revision.
            world.run_for(TTL * 15);
            assert_eq!(world.judge.grants, grants + 1);
            world.settle();
        });
    }
}

#[test]
fn a_host_that_missed_a_restore_notices_the_other_history() {
    in_each_world(many_agents, |world, holder| {
        let absent = (holder + 1) % 3;
        let backup = world.cluster.store.clone();
        world.run_for(TTL);
        world.judge.excuses_refusals = true;
        world.inject(Fault::CutOff(absent), TTL * 8);
        world.run_for(MOMENT);
        world.restore_etcd(backup);
        world.run_for(TTL * 8 - MOMENT * 2);
        assert!(world.cluster.store.revision > world.hosts[absent].engine().replica().revision);
        world.settle();
    });
}

#[test]
fn a_replay_whose_last_event_is_lost_is_soon_given_up() {
    in_each_world(Setup::default, |world, holder| {
        world.is_busy = false;
        world.run_for(MOMENT);
        let restarted = (holder + 1) % 3;
        world.cluster.revision_to_lose = Some(world.cluster.store.revision);
        world.inject(Fault::FleetDown(restarted), MOMENT);
        world.run_for(TTL);
        assert_eq!(world.cluster.revision_to_lose, None);
        assert!(world.hosts[restarted].engine().is_ready());
    });
}

#[test]
fn the_last_revision_is_warned_of_and_then_refused() {
    let near_the_end = || Setup { first_revision: 9_007_199_200, ..many_agents() };
    in_each_world(near_the_end, |world, holder| {
        let warnings = world.hosts[holder].engine().health().warnings;
        assert!(warnings.iter().any(|warning| warning.contains("stops at revision 9007199254")));
        world.judge.excuses_refusals = true;
        world.run_for(TTL * 10);
        assert_eq!(world.leader(), None);
        for host in 0..3 {
            assert!(matches!(world.ask(host, Request::CatchUp), Err(Refusal::RevisionLimit(_))));
            assert!(world.hosts[host].engine().replica().history.seq < 1 << 53);
        }
    });
}

#[test]
fn only_a_lost_host_can_be_forgotten() {
    in_each_world(Setup::default, |world, _| {
        for host in &mut world.hosts {
            host.config.forget_after = Duration::MAX;
        }
        let forget =
            |world: &mut World, name: &str| world.ask(0, Request::Forget { host: name.into() });
        world.inject(Fault::FleetDown(0), Duration::ZERO);
        world.inject(Fault::FleetDown(2), Duration::ZERO);
        world.inject(Fault::FleetDown(1), TTL * 3);
        world.run_for(MOMENT);
        assert!(matches!(forget(world, "b"), Err(Refusal::HostIsReachable(_))));
        world.run_for(TTL * 2);
        assert!(forget(world, "b").is_ok());
        assert!(matches!(forget(world, "b"), Err(Refusal::UnknownHost(_))));
        assert!(world.cluster.store.get("/p/hosts/b").is_none());
        world.settle();
    });
}

#[test]
fn a_release_passes_the_claim_on_only_from_its_own_host() {
    in_each_world(Setup::default, |world, holder| {
        world.is_busy = false;
        let token = world.judge.last_token;
        let release = |generation| Request::Release { uid: USER, id: "job".into(), generation };
        assert!(matches!(world.ask((holder + 1) % 3, release(token)), Err(Refusal::OtherHost(_))));
        assert!(matches!(world.ask(holder, release(token - 1)), Err(Refusal::Held(_))));
        assert!(world.ask(holder, release(token)).is_ok());
        assert!(matches!(world.ask(holder, release(token)), Err(Refusal::UnknownClaim)));
        world.settle();
    });
}

#[test]
fn a_claim_whose_key_is_deleted_by_hand_does_not_take_the_next_holders_with_it() {
    in_each_world(Setup::default, |world, holder| {
        // The holder's host learns of it late, and has the holder's death to publish by then.
        world.is_busy = false;
        world.run_for(MOMENT);
        world.inject(Fault::FleetFrozen(holder), MOMENT * 2);
        world.inject(Fault::ContenderKilled(holder), Duration::ZERO);
        let deletion = Op::Delete { key: format!("/p/claims/{USER}/job"), is_prefix: false };
        world.cluster.store.txn(&Txn { then: vec![deletion], ..Txn::default() }).unwrap();
        world.is_busy = true;
        world.settle();
        assert_eq!(world.judge.grants, 2);
    });
}

#[test]
fn a_refusal_to_mark_a_lost_host_is_over_once_any_host_has_marked_it() {
    in_each_world(Setup::default, |world, holder| {
        world.is_busy = false;
        let others = [(holder + 1) % 3, (holder + 2) % 3];
        for host in others {
            world.hosts[host].config.forget_after = Duration::MAX;
            world.inject(Fault::FleetDown(host), Duration::ZERO);
        }
        world.run_for(TTL);
        world.cluster.store.is_read_only = true;
        world.inject(Fault::FleetDown(holder), TTL * 4);
        world.run_for(TTL * 2);
        for host in others {
            assert!(matches!(world.ask(host, Request::CatchUp), Err(Refusal::NoEtcd(_))));
        }
        world.cluster.store.is_read_only = false;
        world.run_for(TTL / 2);
        for host in others {
            assert!(world.ask(host, Request::CatchUp).is_ok());
        }
    });
}

#[test]
fn an_idle_host_sends_two_requests_for_each_renewal() {
    in_each_world(Setup::default, |world, _| {
        world.settle();
        let counts =
            |world: &World| world.hosts.each_ref().map(|it| (it.renewals, it.other_requests));
        let before = counts(world);
        world.run_for(TTL * 10);
        for (before, after) in before.into_iter().zip(counts(world)) {
            let renewals = after.0 - before.0;
            assert!((45..=55).contains(&renewals));
            // The period can start or end between a renewal and its check.
            assert!((after.1 - before.1).abs_diff(renewals) <= 1);
        }
    });
}
