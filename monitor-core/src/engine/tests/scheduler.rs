//! Tests of the order of a job's steps, and of how queries are shared and started.

use alloc::{format, string::String, vec, vec::Vec};

use super::take_actions;
use crate::{
    Query, Role,
    engine::{
        queries::{SharedQuery, Waiter},
        queue::Job,
        scheduler::Scheduler,
        step::Step,
        timer::Timer,
    },
    test_support::{at_ms, ms, path},
};

/// Runs through the present job, and returns a word for each step.
fn take_steps(scheduler: &mut Scheduler) -> Vec<String> {
    let mut steps = Vec::new();
    while let Some(step) = scheduler.pop_step() {
        steps.push(match step {
            Step::Check(key) => format!("check {key}"),
            Step::Request(id) => format!("request {id}"),
            Step::RemoveFromTable(key) => format!("drop {key}"),
            _ => "other".into(),
        });
    }
    steps
}

#[test]
fn requests_go_on_after_all_the_other_steps_of_a_job() {
    let mut scheduler = Scheduler::default();
    scheduler.do_later(Step::Request(1));
    scheduler.check_again(2);
    scheduler.do_later(Step::Request(2));
    scheduler.check_again(3);
    scheduler.check_again(2);
    scheduler.check_first(1);
    scheduler.do_in_order(Step::RemoveFromTable(3));
    scheduler.do_all_first(vec![Step::RemoveFromTable(1), Step::RemoveFromTable(2)]);
    assert_eq!(
        take_steps(&mut scheduler).join(", "),
        "drop 1, drop 2, drop 3, check 1, check 2, check 3, request 1, request 2"
    );
}

#[test]
fn a_job_makes_eight_checks_and_queues_the_rest() {
    let mut scheduler = Scheduler::default();
    for _ in 0..2 {
        for key in 1..=9 {
            scheduler.check_again(key);
        }
        assert_eq!(take_steps(&mut scheduler).len(), 8);
        assert!(matches!(scheduler.queue_mut().pop(), Some(Job::Check(9))));
    }
}

#[test]
fn the_backlog_is_the_queued_files_and_the_timers() {
    let mut scheduler = Scheduler::default();
    scheduler.set_now(at_ms(100));
    scheduler.queue_job(Job::File(path("/a"), Role::Record));
    scheduler.set_timer_after(Timer::Session(1), ms(10));
    scheduler.set_timer(Timer::Session(2), at_ms(200));
    assert_eq!(scheduler.backlog(), 3);
    assert_eq!(scheduler.deadlines().earliest(), Some(at_ms(110)));
    scheduler.clear_timer(Timer::Session(1));
    assert_eq!(scheduler.backlog(), 2);
}

#[test]
fn those_who_ask_before_a_shared_query_starts_share_it() {
    let mut scheduler = Scheduler::default();
    scheduler.ask(Waiter::Session(1), Query::LocksOnRecord(1));
    scheduler.ask_shared(Waiter::Session(2), SharedQuery::Stored);
    scheduler.ask_shared(Waiter::Session(3), SharedQuery::Stored);
    assert!(matches!(scheduler.queue_mut().pop(), Some(Job::StartQueries)));
    assert!(scheduler.queue().is_empty());
    scheduler.start_queries();
    assert_eq!(
        take_actions(&mut scheduler),
        ["Query(1, LocksOnRecord(1))", "Query(2, Stored)", "StartQueries"]
    );

    // The query that has started may be answered from before this session's ending was stored.
    scheduler.ask_shared(Waiter::Session(4), SharedQuery::Stored);
    assert!(matches!(scheduler.queue_mut().pop(), Some(Job::StartQueries)));
    let group = Waiter::Group(vec![Waiter::Session(2), Waiter::Session(3)]);
    assert_eq!(scheduler.finish_query(2), Some(group));
    assert_eq!(scheduler.finish_query(3), Some(Waiter::Group(vec![Waiter::Session(4)])));
}

#[test]
fn a_session_is_forgotten_when_the_last_part_lets_go_of_it() {
    let mut scheduler = Scheduler::default();
    for _ in 0..3 {
        scheduler.retain(1);
    }
    for _ in 0..3 {
        scheduler.release(1);
        assert!(take_actions(&mut scheduler).is_empty());
    }
    scheduler.release(1);
    assert_eq!(take_actions(&mut scheduler), ["Forget(1)"]);
}
