//! Tests of the order in which queued jobs and timers are served.

use alloc::{format, string::String, vec::Vec};

use crate::{
    Deadlines, Role,
    engine::{
        queue::{Job, JobQueue},
        timer::Timer,
    },
    test_support::{at_ms, path},
};

/// Empties the queue, and returns a word for each job.
fn take_jobs(queue: &mut JobQueue) -> Vec<String> {
    let mut jobs = Vec::new();
    while let Some(job) = queue.pop() {
        jobs.push(match job {
            Job::File(path, _) => String::from_utf8_lossy(&path).into_owned(),
            Job::Check(key) => format!("check {key}"),
            _ => "other".into(),
        });
    }
    jobs
}

#[test]
fn a_session_or_a_file_is_queued_only_once_at_a_time() {
    let mut queue = JobQueue::default();
    for _ in 0..2 {
        for _ in 0..2 {
            queue.push(Job::Check(1));
            queue.push(Job::File(path("/a"), Role::Record));
            queue.push(Job::File(path("/b"), Role::Record));
        }
        assert!(queue.has_check(1) && !queue.has_check(2));
        assert_eq!(queue.file_count(), 2);
        assert_eq!(take_jobs(&mut queue), ["check 1", "/a", "/b"]);
        assert!(!queue.has_check(1));
        assert_eq!(queue.file_count(), 0);
    }
}

#[test]
fn sorted_checks_wait_for_the_records_at_the_head_of_the_queue() {
    let mut queue = JobQueue::default();
    queue.push(Job::File(path("/record"), Role::Record));
    queue.push(Job::File(path("/socket"), Role::Socket));
    queue.push_sorted_check(1, 200);
    queue.push_sorted_check(2, 100);
    assert_eq!(take_jobs(&mut queue), ["/record", "check 2", "check 1", "/socket"]);
}

#[test]
fn every_kind_of_job_counts_as_work() {
    let kinds: [fn(&mut JobQueue); 3] = [
        |queue| queue.push_urgent(1),
        |queue| queue.push_sorted_check(1, 0),
        |queue| queue.push(Job::Check(1)),
    ];
    for add_job in kinds {
        let mut queue = JobQueue::default();
        assert!(queue.is_empty());
        add_job(&mut queue);
        assert!(!queue.is_empty() && !queue.has_only_requests());
    }
    let mut queue = JobQueue::default();
    queue.push(Job::Request(1));
    assert!(!queue.is_empty() && queue.has_only_requests());
}

#[test]
fn urgent_checks_are_served_in_the_order_of_the_reports() {
    let mut queue = JobQueue::default();
    queue.push_urgent(7);
    queue.push_urgent(3);
    assert_eq!(queue.pop_urgent(), Some(7));
    assert_eq!(queue.pop_urgent(), Some(3));
    assert_eq!(queue.pop_urgent(), None);
}

#[test]
fn a_timer_fires_once_at_the_deadline_that_was_set_last() {
    let mut deadlines = Deadlines::default();
    deadlines.set(Timer::Session(1), at_ms(5));
    deadlines.set(Timer::Session(1), at_ms(20));
    deadlines.set(Timer::Session(2), at_ms(10));
    deadlines.set(Timer::Session(3), at_ms(1));
    deadlines.clear(Timer::Session(3));
    assert_eq!(deadlines.len(), 2);
    assert!(deadlines.is_set(&Timer::Session(1)) && !deadlines.is_set(&Timer::Session(3)));
    assert_eq!(deadlines.earliest(), Some(at_ms(10)));

    assert_eq!(deadlines.pop_due(at_ms(9)), None);
    assert_eq!(deadlines.pop_due(at_ms(10)), Some(Timer::Session(2)));
    assert_eq!(deadlines.pop_due(at_ms(30)), Some(Timer::Session(1)));
    assert_eq!(deadlines.len(), 0);
}
