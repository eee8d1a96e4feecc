//! Tests of the files that the globs match, and that cannot be read as sessions.

use alloc::{string::String, vec::Vec};

use super::{config, take_actions};
use crate::{
    Config, Role, Unreadable,
    engine::{scheduler::Scheduler, unreadable::UnreadableFiles},
    test_support::{at_ms, path},
};

fn problem(may_be_temporary: bool) -> Unreadable {
    Unreadable { cause: "it is empty".into(), may_be_temporary }
}

/// Finds one file unreadable at each of these times, and returns those at which it was logged.
fn times_logged(config: &Config, milliseconds: &[u64]) -> Vec<u64> {
    let mut files = UnreadableFiles::default();
    let mut scheduler = Scheduler::default();
    let mut logged = Vec::new();
    for &now in milliseconds {
        scheduler.set_now(at_ms(now));
        files.note(&path("/a"), Role::Record, problem(false), None, config, &mut scheduler);
        if take_actions(&mut scheduler) == ["LogKept"] {
            logged.push(now);
        }
    }
    logged
}

#[test]
fn a_file_is_logged_once_it_has_been_unreadable_for_a_second() {
    assert_eq!(times_logged(&config(), &[0, 999, 1000, 2000]), [1000]);
}

#[test]
fn a_single_pass_logs_a_file_at_once() {
    assert_eq!(times_logged(&Config { is_one_pass: true, ..config() }, &[0, 1000]), [0]);
}

#[test]
fn the_files_whose_problem_may_pass_take_turns() {
    let mut files = UnreadableFiles::default();
    let scheduler = &mut Scheduler::default();
    for (name, may_be_temporary) in [("/d/a", true), ("/d/b", false), ("/e", true)] {
        let problem = problem(may_be_temporary);
        files.note(&path(name), Role::Record, problem, None, &config(), scheduler);
    }
    assert_eq!(files.len(), 3);
    assert_eq!(files.get(b"/e"), Some((Role::Record, &problem(true))));
    assert_eq!(files.under(b"/d"), [(path("/d/a"), Role::Record), (path("/d/b"), Role::Record)]);

    let mut turns = Vec::new();
    for _ in 0..3 {
        for (path, _) in files.next_to_retry(2) {
            turns.push(String::from_utf8_lossy(&path).into_owned());
        }
    }
    assert_eq!(turns, ["/d/a", "/e", "/d/a"]);
    files.remove(b"/e");
    assert_eq!(files.get(b"/e"), None);
}

#[test]
fn an_unreadable_record_keeps_its_companions_but_not_a_record_that_would_keep_it() {
    let keeps = |record: &str, companion: &[u8]| {
        let mut files = UnreadableFiles::default();
        let scheduler = &mut Scheduler::default();
        files.note(&path(record), Role::Record, problem(false), None, &config(), scheduler);
        files.with_companion(companion, &*config().rules).len() == 1
    };
    assert!(keeps("/a.pid", b"/a.lock"));
    assert!(!keeps("/a.pid", b"/b.lock"));
    assert!(!keeps("/a.pid", b"/a.oldpid"));
    assert!(!keeps("/a.pid.hidden", b"/a.lock"));
}
