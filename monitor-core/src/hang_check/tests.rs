//! Tests when an owner is reported as unresponsive, and how often it is examined to find that out.
//! The tests of `Backlog` and `AwakeClock`, which only the hang checks use, are here too.

use core::time::Duration;

use super::*;
use crate::{AwakeClock, Backlog, Queue, test_support::*};

const TEN_SECONDS: Thresholds =
    Thresholds { unresponsive_after: Duration::from_secs(10), heartbeat: Duration::ZERO };

fn at_second(second: u64) -> Moment {
    at_ms(1000 * second)
}

/// A pretend process, whose fields are its answers to a check's questions.
struct FakeOwner {
    cpu_time: u64,
    halt: Option<Halt>,
    waiting: Waiting,
    has_workers: bool,
    /// This counts the calls of `halt`, which is the costly question.
    examinations: u32,
}

impl HangObserver for FakeOwner {
    fn cpu_time(&mut self) -> Option<u64> {
        Some(self.cpu_time)
    }

    fn halt(&mut self) -> Option<Halt> {
        self.examinations += 1;
        self.halt
    }

    fn waiting(&mut self) -> Waiting {
        self.waiting
    }

    fn has_listener_to_itself(&mut self) -> bool {
        !self.has_workers
    }

    fn has_beaten(&mut self) -> bool {
        false
    }
}

/// A `Fixture` checks one idle owner against a threshold of ten seconds, starting at second 0.
struct Fixture {
    hang_check: HangCheck,
    owner: FakeOwner,
    second: u64,
}

impl Fixture {
    fn new() -> Self {
        let owner = FakeOwner {
            cpu_time: 0,
            halt: None,
            waiting: Waiting::Nobody,
            has_workers: false,
            examinations: 0,
        };
        Self { hang_check: HangCheck::begin(None, at_second(0)), owner, second: 0 }
    }

    /// Plays a monitor whose earlier run had reported this symptom.
    fn after_restart(symptom: Symptom) -> Self {
        Self { hang_check: HangCheck::begin(Some(symptom), at_second(0)), ..Self::new() }
    }

    fn check(&mut self) -> Option<Symptom> {
        self.check_against(TEN_SECONDS)
    }

    fn check_against(&mut self, thresholds: Thresholds) -> Option<Symptom> {
        self.hang_check.check(&mut self.owner, thresholds, false, at_second(self.second))
    }

    fn check_thoroughly(&mut self) -> Option<Symptom> {
        self.hang_check.check(&mut self.owner, TEN_SECONDS, true, at_second(self.second))
    }

    /// Checks once a second for up to a minute, and returns the first symptom with its second.
    /// `before_check` may change the owner, and is told which second it is.
    fn first_symptom(
        &mut self,
        mut before_check: impl FnMut(&mut FakeOwner, u64),
    ) -> Option<(u64, Symptom)> {
        for second in self.second..self.second + 60 {
            self.second = second;
            before_check(&mut self.owner, second);
            if let Some(symptom) = self.check() {
                return Some((second, symptom));
            }
        }
        None
    }
}

fn change_nothing(_: &mut FakeOwner, _: u64) {}

/// Returns a reading, taken at `second`, of a connection that has certainly waited since second 0.
fn proven_wait(second: u64) -> Waiting {
    let began = at_second(0);
    Waiting::Somebody(Wait {
        began,
        lasted: ms(1000 * second),
        proven_from: began,
        full_since: None,
    })
}

/// Returns the same reading for a queue that could also be an overloaded server's.
fn unproven_wait(second: u64) -> Waiting {
    let began = at_second(0);
    Waiting::Somebody(Wait {
        began,
        lasted: ms(1000 * second),
        proven_from: at_second(second),
        full_since: None,
    })
}

#[test]
fn an_owner_is_examined_once_each_time_that_it_goes_idle() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.first_symptom(change_nothing), None);
    assert_eq!(fixture.owner.examinations, 1);

    assert_eq!(fixture.first_symptom(|owner, _| owner.cpu_time += 1), None);
    assert_eq!(fixture.owner.examinations, 1);

    assert_eq!(fixture.first_symptom(change_nothing), None);
    assert_eq!(fixture.owner.examinations, 2);
}

#[test]
fn a_stop_counts_from_the_owners_last_work() {
    let stop_at_five = |owner: &mut FakeOwner, second| {
        if second == 5 {
            owner.cpu_time = 1;
            owner.halt = Some(Halt::Stopped);
        }
    };
    let mut fixture = Fixture::new();
    assert_eq!(fixture.first_symptom(stop_at_five), Some((15, Symptom::Stopped)));

    fixture.owner.cpu_time += 1;
    assert_eq!(fixture.check(), None);
}

#[test]
fn a_freeze_that_takes_no_cpu_time_counts_from_when_it_is_found() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.first_symptom(change_nothing), None);

    // The thorough check finds the freeze at second 59.
    fixture.owner.halt = Some(Halt::FrozenAsleep);
    assert_eq!(fixture.check_thoroughly(), None);
    assert_eq!(fixture.first_symptom(change_nothing), Some((69, Symptom::Frozen)));

    fixture.owner.halt = None;
    assert_eq!(fixture.check(), None);
}

#[test]
fn a_proven_wait_counts_even_while_the_owner_works() {
    let symptom = Fixture::new().first_symptom(|owner, second| {
        owner.cpu_time = second;
        owner.waiting = proven_wait(second);
    });
    assert_eq!(symptom, Some((10, Symptom::NotAccepting)));
}

#[test]
fn an_unproven_wait_counts_only_while_the_owner_is_idle() {
    let symptom_if_working_until = |last_second: u64| {
        Fixture::new().first_symptom(|owner, second| {
            owner.cpu_time = second.min(last_second);
            owner.waiting = unproven_wait(second);
        })
    };
    assert_eq!(symptom_if_working_until(99), None);
    assert_eq!(symptom_if_working_until(7), Some((17, Symptom::NotAccepting)));
}

#[test]
fn a_halt_that_an_earlier_run_reported_stands_unless_it_is_over() {
    for (symptom, halt) in [(Symptom::Stopped, Halt::Stopped), (Symptom::Frozen, Halt::Frozen)] {
        let mut running_again = Fixture::after_restart(symptom);
        assert_eq!(running_again.check(), None);

        let mut still_halted = Fixture::after_restart(symptom);
        still_halted.owner.halt = Some(halt);
        assert_eq!(still_halted.check(), Some(symptom));
    }
}

#[test]
fn a_wait_that_an_earlier_run_reported_stands_until_the_queue_is_empty() {
    let mut fixture = Fixture::after_restart(Symptom::NotAccepting);
    for waiting in [Waiting::NotRead, unproven_wait(0)] {
        fixture.owner.waiting = waiting;
        assert_eq!(fixture.check(), Some(Symptom::NotAccepting));
    }
    fixture.owner.waiting = Waiting::Nobody;
    assert_eq!(fixture.check(), None);
}

#[test]
fn a_silence_that_an_earlier_run_reported_stands_until_a_heartbeat() {
    let thresholds = Thresholds { heartbeat: ms(5000), ..Thresholds::default() };
    let mut fixture = Fixture::after_restart(Symptom::Silent);
    assert_eq!(fixture.check_against(thresholds), Some(Symptom::Silent));

    fixture.hang_check.beat(at_second(0));
    fixture.second = 4;
    assert_eq!(fixture.check_against(thresholds), None);
}

#[test]
fn checks_come_ten_times_in_the_shortest_threshold_and_never_when_all_is_off() {
    let period = |unresponsive_after, heartbeat| {
        Thresholds { unresponsive_after: ms(unresponsive_after), heartbeat: ms(heartbeat) }.period()
    };
    assert_eq!(period(0, 0), None);
    assert_eq!(period(5000, 3000), Some(ms(300)));
    // The period has a lower and an upper limit.
    assert_eq!(period(1, 0), Some(ms(20)));
    assert_eq!(period(0, 60_000), Some(ms(1000)));
}

/// Returns a reading of a queue that has room for four. A client of 0 has closed its socket.
fn queue(clients: &[u32], accepted: &[u32]) -> Queue {
    Queue { clients: clients.into(), capacity: 4, accepted: Some(accepted.into()) }
}

/// Returns the wait after one reading at second 0 and another at second 1.
fn wait_after(first: Queue, second: Queue) -> Wait {
    Backlog::begin(first, at_second(0)).then(second, at_second(1)).wait()
}

#[test]
fn a_queue_has_moved_if_it_shrank_or_shifted_or_a_connection_was_accepted() {
    let has_moved = |first, second| wait_after(first, second).began == at_second(1);
    assert!(has_moved(queue(&[0, 0], &[]), queue(&[0], &[])));
    assert!(has_moved(queue(&[1, 2], &[]), queue(&[2, 3], &[])));
    assert!(has_moved(queue(&[0], &[7]), queue(&[0], &[8])));
    // One client gives up, another arrives, and an old connection is closed. None of that is an accept.
    assert!(!has_moved(queue(&[1, 2], &[7]), queue(&[0, 2, 3], &[])));
}

#[test]
fn a_queue_of_closed_clients_proves_nothing_while_it_grows_or_is_over_half_full() {
    let is_proven = |first, second| {
        wait_after(queue(first, &[]), queue(second, &[])).proven_from == at_second(0)
    };
    assert!(!is_proven(&[0], &[0, 0]));
    assert!(!is_proven(&[0, 0, 0], &[0, 0, 0]));
    assert!(is_proven(&[0, 0], &[0, 0]));
    // Here the first client was seen before it closed its socket.
    assert!(is_proven(&[1], &[0, 0, 0]));
}

#[test]
fn the_clock_stands_still_while_its_reader_is_late() {
    let mut clock = AwakeClock::default();
    clock.run_until(at_second(1));
    assert_eq!(clock.read(at_second(1)), at_second(1));
    assert_eq!(clock.read(at_second(3600)), at_second(1));

    clock.run_until(at_second(3602));
    assert_eq!(clock.read(at_second(3601)), at_second(2));
}

#[test]
fn a_pause_may_have_begun_as_soon_as_the_clock_was_last_read() {
    let mut clock = AwakeClock::default();
    clock.run_until(at_second(20));
    assert_eq!(clock.read(at_second(2)), at_second(2));
    assert_eq!(clock.read(at_second(60)), at_second(2));

    // A reader that is only a little late loses only that little.
    clock.run_until(at_second(80));
    assert_eq!(clock.read(at_second(80) + ms(100)), at_second(22));
}

#[test]
fn half_a_second_late_is_not_yet_a_pause() {
    let mut clock = AwakeClock::default();
    clock.run_until(at_second(20));
    assert_eq!(clock.read(at_second(20) + ms(500)), at_second(20));
}

#[test]
fn a_long_queue_is_over_half_full_by_its_own_capacity() {
    let four_of_seven = || Queue { capacity: 7, ..queue(&[0; 4], &[]) };
    assert_eq!(wait_after(four_of_seven(), four_of_seven()).proven_from, at_second(1));
}

#[test]
fn a_heartbeat_is_late_as_soon_as_its_time_is_over() {
    let mut fixture = Fixture { second: 5, ..Fixture::new() };
    fixture.check_against(Thresholds { heartbeat: ms(5000), ..Thresholds::default() });
    assert_eq!(fixture.hang_check.symptom(), Some(Symptom::Silent));
}

#[test]
fn an_owner_that_has_just_gone_idle_is_not_examined_yet() {
    let mut fixture = Fixture::new();
    for second in 0..=10 {
        fixture.second = second;
        fixture.owner.cpu_time = second.min(1);
        fixture.check();
    }
    assert_eq!(fixture.owner.examinations, 1);
}

#[test]
fn a_stop_that_only_a_thorough_check_finds_counts_from_then() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.first_symptom(change_nothing), None);
    fixture.owner.halt = Some(Halt::Stopped);
    assert_eq!(fixture.check_thoroughly(), None);
}

#[test]
fn an_owner_that_runs_again_has_the_whole_threshold_to_accept() {
    let symptom = Fixture::new().first_symptom(|owner, second| {
        owner.waiting = proven_wait(second);
        owner.cpu_time = second.max(4);
        owner.halt = if second < 5 { Some(Halt::Stopped) } else { None };
    });
    assert_eq!(symptom, Some((15, Symptom::NotAccepting)));
}

#[test]
fn a_wait_counts_only_if_the_readings_span_the_threshold_too() {
    assert_eq!(Fixture::new().first_symptom(|owner, _| owner.waiting = proven_wait(1)), None);
}

/// Returns a reading that makes the wait seem long, as after a pause of the monitor.
fn long_wait(began: u64, proven_from: u64) -> Waiting {
    let proven_from = at_second(proven_from);
    Waiting::Somebody(Wait {
        began: at_second(began),
        lasted: ms(100_000),
        proven_from,
        full_since: None,
    })
}

#[test]
fn another_connections_wait_counts_from_when_it_is_first_seen() {
    let symptom = Fixture::new().first_symptom(|owner, second| {
        owner.waiting = if second < 8 { long_wait(0, 0) } else { long_wait(8, 8) };
    });
    assert_eq!(symptom, Some((18, Symptom::NotAccepting)));
}

#[test]
fn a_working_owners_queue_must_stand_still_for_the_threshold_on_our_own_clock() {
    let symptom = Fixture::new().first_symptom(|owner, second| {
        owner.cpu_time = second;
        owner.waiting = if second < 8 { long_wait(0, 0) } else { long_wait(0, 8) };
    });
    assert_eq!(symptom, Some((18, Symptom::NotAccepting)));
}

#[test]
fn an_idle_owner_is_not_blamed_for_a_queue_that_its_workers_may_be_serving() {
    let mut fixture = Fixture::new();
    fixture.owner.has_workers = true;
    assert_eq!(fixture.first_symptom(|owner, second| owner.waiting = unproven_wait(second)), None);
}

/// Returns the readings of a busy server's queue, which moves each second and has these lengths.
fn moving_queue(length_at: impl Fn(u64) -> usize) -> impl FnMut(&mut FakeOwner, u64) {
    let mut backlog: Option<Backlog> = None;
    move |owner, second| {
        let queue = queue(&[second as u32 + 1; 4][..length_at(second)], &[]);
        let next = match backlog.take() {
            Some(earlier) => earlier.then(queue, at_second(second)),
            None => Backlog::begin(queue, at_second(second)),
        };
        owner.cpu_time += 1;
        owner.waiting = Waiting::Somebody(backlog.insert(next).wait());
    }
}

#[test]
fn a_queue_that_stays_full_is_reported_although_it_moves() {
    let has_room_at_4 = moving_queue(|second| if second == 4 { 3 } else { 4 });
    assert_eq!(Fixture::new().first_symptom(has_room_at_4), Some((15, Symptom::BacklogFull)));
    assert_eq!(Fixture::new().first_symptom(moving_queue(|_| 3)), None);
}

#[test]
fn a_full_queue_stays_reported_after_a_restart_until_it_has_room() {
    let mut fixture = Fixture::after_restart(Symptom::BacklogFull);
    fixture.owner.waiting = Waiting::NotRead;
    assert_eq!(fixture.check(), Some(Symptom::BacklogFull));
    assert_eq!(fixture.first_symptom(moving_queue(|_| 4)), Some((0, Symptom::BacklogFull)));
    moving_queue(|_| 3)(&mut fixture.owner, 0);
    assert_eq!(fixture.check(), None);
}

#[test]
fn a_stop_is_timed_from_the_check_after_its_signal() {
    let mut fixture = Fixture::new();
    fixture.check();
    // The owner has run until it was stopped, so only the signal makes the check examine it.
    fixture.owner.cpu_time += 1;
    fixture.owner.halt = Some(Halt::Stopped);
    fixture.second = 3;
    fixture.hang_check.note_signal();
    assert_eq!(fixture.check(), None);
    let time_left = fixture.hang_check.time_until_halt_is_reported(ms(10_000), at_second(3));
    assert_eq!(time_left, Some(ms(10_000)));
    fixture.second = 13;
    assert_eq!(fixture.check(), Some(Symptom::Stopped));

    fixture.owner.halt = None;
    fixture.hang_check.note_signal();
    assert_eq!(fixture.check(), None);
}
