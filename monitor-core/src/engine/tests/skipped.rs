//! Tests of the files that are not read because their user is at a limit.

use alloc::{format, string::String, vec::Vec};

use super::{config, take_actions};
use crate::{
    Role,
    engine::{
        scheduler::Scheduler,
        skipped::{Quota, SkippedFiles},
        timer::Timer,
    },
    queue_limit,
    test_support::{at_ms, path},
};

#[derive(Default)]
struct Fixture {
    skipped: SkippedFiles,
    scheduler: Scheduler,
}

impl Fixture {
    fn skip(&mut self, file: &str, quota: Quota) {
        self.skipped.skip(&path(file), Role::Record, quota, &config(), &mut self.scheduler);
    }

    fn catch_up(&mut self) -> Vec<String> {
        self.skipped.catch_up(&mut self.scheduler);
        take_actions(&mut self.scheduler)
    }

    /// Loses news in each second of this range, and returns the seconds in which a listing followed.
    fn listings_in_a_flood(&mut self, seconds: core::ops::Range<u64>) -> Vec<u64> {
        let mut listings = Vec::new();
        for second in seconds {
            self.scheduler.set_now(at_ms(1000 * second));
            self.skipped.note_lost_news(&mut self.scheduler);
            if self.catch_up().contains(&"ListFilesAgain".into()) {
                listings.push(second);
            }
        }
        listings
    }
}

#[test]
fn the_limit_is_reported_once_and_lifted_when_no_file_waits() {
    let mut fixture = Fixture::default();
    fixture.skip("/a", Quota::NotShown);
    assert!(!fixture.skipped.may_have_records() && !fixture.skipped.has_files(Quota::Shown));
    fixture.skip("/b", Quota::Shown);
    fixture.skip("/c", Quota::Shown);
    assert!(fixture.skipped.may_have_records() && fixture.skipped.has_files(Quota::Shown));
    assert_eq!(fixture.catch_up(), ["LogKept", "SetOverLimit(Files, true)"]);
    assert_eq!(fixture.scheduler.deadlines().earliest(), Some(at_ms(1000)));

    assert_eq!(fixture.skipped.take(Quota::Shown, 1), [(path("/b"), Role::Record)]);
    fixture.skipped.forget(b"/c");
    assert!(!fixture.skipped.has_files(Quota::Shown));
    assert!(fixture.catch_up().is_empty());

    fixture.skipped.forget(b"/a");
    fixture.scheduler.clear_timer(Timer::SkippedFiles);
    assert_eq!(fixture.catch_up(), ["SetOverLimit(Files, false)"]);
    assert_eq!(fixture.scheduler.deadlines().earliest(), None);
}

#[test]
fn files_that_were_too_many_to_remember_are_listed_again_when_the_others_are_done() {
    let limit = queue_limit(config().session_limit);
    let mut fixture = Fixture::default();
    for number in 0..=limit {
        fixture.skip(&format!("/{number}"), Quota::Shown);
    }
    assert_eq!(fixture.catch_up(), ["LogKept", "SetOverLimit(Files, true)"]);
    assert_eq!(fixture.skipped.take(Quota::Shown, usize::MAX).len(), limit);
    assert_eq!(
        fixture.catch_up(),
        ["ListFilesAgain", "Query(1, RecordsDelivered)", "SetOverLimit(Files, false)"]
    );
}

#[test]
fn a_queue_has_room_for_four_files_of_each_session() {
    assert_eq!(queue_limit(10), 4096);
    assert_eq!(queue_limit(20_000), 80_000);
}

#[test]
fn listings_get_rarer_in_a_flood_and_start_afresh_after_a_quiet_minute() {
    let mut fixture = Fixture::default();
    assert_eq!(fixture.listings_in_a_flood(0..91), [0, 2, 6, 14, 30, 60, 90]);
    assert_eq!(fixture.listings_in_a_flood(149..180), [149, 179]);
    assert_eq!(fixture.listings_in_a_flood(239..246), [239, 241, 245]);
}

#[test]
fn a_new_configuration_clears_everything() {
    let mut fixture = Fixture::default();
    fixture.skipped.note_lost_news(&mut fixture.scheduler);
    assert!(fixture.skipped.may_have_records() && !fixture.skipped.is_empty());
    fixture.skip("/a", Quota::Shown);
    fixture.skipped.clear(&mut fixture.scheduler);
    assert!(fixture.skipped.is_empty());
    assert_eq!(fixture.catch_up().last().unwrap(), "SetOverLimit(Files, false)");
}
