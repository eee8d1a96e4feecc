//! Waiters for a claim are served in order. The judge checks each grant, so these tests set up the
//! orders of events that the random runs seldom reach, and assert who is served.

use std::time::Duration;

use presenced_core::{ClaimWait, Exclusion, KEPT_AFTER_RESTART, KEPT_BETWEEN_REQUESTS};

use crate::{
    host::Host,
    world::{Call, Format, Interruption, ProgramId, Registry, Step, programs::Description},
};

const MOMENT: Duration = Duration::from_millis(1);

fn host() -> Host {
    Host::new(Registry::new(Format::Claims))
}

fn waiting(id: &'static str) -> Description {
    let exclusion = Exclusion { is_path: id.starts_with("path:"), ..Exclusion::default() };
    Description { wait: ClaimWait::Yes(None), exclusion, ..Description::new(id) }
}

fn ask(host: &mut Host, description: Description) -> ProgramId {
    let program = host.start(description, &[Step::Claim]);
    host.settle();
    program
}

/// Has the process of `program` ask for one more claim.
fn ask_also(host: &mut Host, program: ProgramId, id: &'static str) -> ProgramId {
    ask(host, Description { process_of: Some(program), ..waiting(id) })
}

fn act(host: &mut Host, program: ProgramId, step: Step) {
    host.perform(program, &[step]);
    host.settle();
}

fn stand_by(host: &mut Host) -> ProgramId {
    let standby = ask(host, Description { stands_by: true, ..Description::new("job") });
    act(host, standby, Step::StandBy);
    standby
}

fn last_reply(host: &mut Host) -> String {
    host.take_actions("Reply").pop().unwrap()
}

#[test]
fn a_handover_wakes_only_the_next_waiter() {
    let mut host = host();
    let programs = [(); 20].map(|()| ask(&mut host, waiting("job")));
    for pair in programs.windows(2) {
        host.take_actions("");
        act(&mut host, pair[0], Step::Exit);
        assert_eq!(host.take_actions("FindClaimant").len(), 1);
        assert!(host.holds_claim(pair[1]));
    }
}

#[test]
fn a_waiter_that_has_exited_is_out_of_the_listing_before_it_is_refused() {
    let mut host = host();
    let [_holder, waiter] = [(); 2].map(|()| ask(&mut host, waiting("job")));
    host.take_actions("");
    act(&mut host, waiter, Step::Exit);
    let actions = host.take_actions("");
    assert_eq!(actions[actions.len() - 2..], ["RemoveWaiter(2)", "Reply(2, NoClaimant)"]);
}

#[test]
fn stored_waiters_keep_their_order_whichever_asks_again_first() {
    for is_clean_stop in [false, true] {
        let mut host = host();
        let [holder, first, second] = [(); 3].map(|()| ask(&mut host, waiting("job")));
        if is_clean_stop {
            host.stop();
        }
        host.perform(holder, &[Step::Exit]);
        host.crash_and_restart();
        act(&mut host, second, Step::Claim);
        host.run_for(KEPT_AFTER_RESTART - MOMENT);
        act(&mut host, first, Step::Claim);
        assert!(host.holds_claim(first) && !host.holds_claim(second));
    }
}

#[test]
fn a_place_that_is_not_taken_up_after_a_restart_goes_to_the_next() {
    let mut host = host();
    let [holder, _silent] = [(); 2].map(|()| ask(&mut host, waiting("job")));
    host.perform(holder, &[Step::Exit]);
    host.crash_and_restart();
    // A refusal must name a holder, so even a request that does not wait is held back.
    let impatient = ask(&mut host, Description::new("job"));
    ask(&mut host, Description { wait: ClaimWait::Yes(Some(MOMENT)), ..waiting("job") });
    host.run_for(KEPT_AFTER_RESTART - MOMENT);
    assert!(last_reply(&mut host).ends_with("KeptForWaiter)"));
    assert!(!host.holds_claim(impatient));
    host.run_for(MOMENT);
    assert!(host.holds_claim(impatient));
}

#[test]
fn a_standby_is_served_in_the_order_of_its_first_refusal() {
    let mut host = host();
    let [holder, earlier] = [(); 2].map(|()| ask(&mut host, waiting("job")));
    let standby = ask(&mut host, Description { stands_by: true, ..Description::new("job") });
    let later = ask(&mut host, waiting("job"));
    act(&mut host, standby, Step::StandBy);
    host.run_for(Duration::from_secs(600));

    act(&mut host, holder, Step::Exit);
    act(&mut host, standby, Step::Claim);
    assert!(host.holds_claim(earlier) && !host.holds_claim(standby));
    act(&mut host, standby, Step::StandBy);
    act(&mut host, earlier, Step::Exit);
    act(&mut host, standby, Step::Claim);
    assert!(host.holds_claim(standby) && !host.holds_claim(later));
}

#[test]
fn a_refusal_alone_keeps_nobody_waiting() {
    let mut host = host();
    let holder = ask(&mut host, waiting("job"));
    ask(&mut host, Description::new("job"));
    let waiter = ask(&mut host, waiting("job"));
    act(&mut host, holder, Step::Exit);
    assert!(host.holds_claim(waiter));
}

#[test]
fn a_standby_that_only_ever_stands_by_loses_its_turn() {
    let mut host = host();
    let holder = ask(&mut host, waiting("job"));
    let standby = stand_by(&mut host);
    let waiter = ask(&mut host, waiting("job"));
    act(&mut host, holder, Step::Exit);
    host.run_for(KEPT_BETWEEN_REQUESTS - MOMENT);
    act(&mut host, standby, Step::StandBy);
    assert!(!host.holds_claim(waiter));
    host.run_for(MOMENT);
    assert!(host.holds_claim(waiter));
}

#[test]
fn a_waiter_that_gives_up_just_as_its_turn_comes_holds_nothing() {
    let mut host = host();
    let [holder, leaver, next] = [(); 3].map(|()| ask(&mut host, waiting("job")));
    host.perform(holder, &[Step::Exit]);
    host.step_until("Stored");
    host.cancel_a_request();
    host.settle();
    assert_eq!(host.take_actions("NoteUnused").len(), 1);
    assert!(host.holds_claim(next) && !host.holds_claim(leaver));
}

#[test]
fn a_waiter_keeps_its_turn_while_the_disk_fails() {
    for is_known_to_fail in [true, false] {
        let mut host = host();
        let [holder, first, second] = [(); 3].map(|()| ask(&mut host, waiting("job")));
        // The first call only asks whether the disk is in order.
        if !is_known_to_fail {
            host.before(Call::WriteStore, Interruption::Program(first, Vec::new()));
        }
        host.before(Call::WriteStore, Interruption::Failure);
        act(&mut host, holder, Step::Exit);
        assert!(last_reply(&mut host).ends_with("NotStored)"));
        act(&mut host, first, Step::Claim);
        assert!(host.holds_claim(first) && !host.holds_claim(second));
    }
}

#[test]
fn several_standbys_that_never_come_back_cost_no_more_than_one() {
    let mut host = host();
    let holder = ask(&mut host, waiting("job"));
    for _ in 0..3 {
        stand_by(&mut host);
    }
    let waiter = ask(&mut host, waiting("job"));
    act(&mut host, holder, Step::Exit);
    host.run_for(KEPT_BETWEEN_REQUESTS);
    assert!(host.holds_claim(waiter));
}

#[test]
fn a_dead_waiter_for_a_directory_keeps_nobody_out_of_it() {
    for sees_exits in [true, false] {
        let mut host = host();
        host.sources.exit_probe = sees_exits;
        host.sources.pidfd = sees_exits;
        host.crash_and_restart();
        ask(&mut host, waiting("path:/a/x"));
        let directory = ask(&mut host, waiting("path:/a"));
        let below = ask(&mut host, waiting("path:/a/y"));
        assert!(!host.holds_claim(below));
        act(&mut host, directory, Step::Exit);
        host.run_for(Duration::from_secs(if sees_exits { 0 } else { 1 }));
        assert!(host.holds_claim(below));
    }
}

#[test]
fn a_holder_goes_ahead_of_those_who_wait_behind_a_waiter_that_it_blocks() {
    let mut host = host();
    let holder = ask(&mut host, waiting("path:/a/x"));
    ask(&mut host, waiting("path:/a"));
    ask(&mut host, waiting("path:/a/y"));
    let second_claim = ask_also(&mut host, holder, "path:/a/y");
    assert!(host.holds_claim(second_claim));
}

#[test]
fn two_holders_do_not_wait_for_ever_behind_each_others_waiters() {
    let mut host = host();
    let [one, other] = ["path:/a/x", "path:/b/x"].map(|id| ask(&mut host, waiting(id)));
    for directory in ["path:/a", "path:/b"] {
        ask(&mut host, waiting(directory));
    }
    let behind_waiter = ask_also(&mut host, one, "path:/b/y");
    assert!(!host.holds_claim(behind_waiter));
    // Now `one` blocks the waiter for /b too, through `other`.
    ask_also(&mut host, other, "path:/a/x");
    assert!(host.holds_claim(behind_waiter));
}

#[test]
fn the_holder_of_another_path_is_checked_before_a_refusal_names_it() {
    let mut host = host();
    let holder = ask(&mut host, waiting("path:/a"));
    host.run_for(Duration::from_secs(1));
    host.perform(holder, &[Step::Exit]);
    host.world.kernel.reports.clear();
    let next = ask(&mut host, Description { wait: ClaimWait::No, ..waiting("path:/a/x") });
    assert!(host.holds_claim(next));
}
