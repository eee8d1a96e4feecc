//! Tests of the indexes that find sessions by path, by id, by companion and by socket.

use alloc::{sync::Arc, vec::Vec};

use super::session;
use crate::{
    EndpointIndex, Kind, Policy,
    engine::{companion_index::CompanionIndex, table::SessionTable},
    test_support::{UID, path},
};

#[test]
fn a_session_is_found_by_its_id_its_path_and_the_directories_above_it() {
    let mut table = SessionTable::default();
    let first = table.add(session(Kind::Record, "/run/a/1.pid", "a"));
    let second = table.add(session(Kind::Record, "/run/ab/2.pid", "a"));
    let stray = table.add(session(Kind::Stray, "/run/a/3.sock", "a"));
    assert_eq!((table.len(), table.shown_count(), table.last_key()), (3, 2, stray));
    assert_eq!(table.with_id("a"), [first, second]);
    assert!(table.with_id("b").is_empty());
    assert_eq!(table.under(b"/run/a"), [first, stray]);
    assert_eq!(table.under(b"/run/ab/2.pid"), [second]);
    assert_eq!(table.under(b"/").len(), 3);
    assert_eq!(table.keys_after(first).collect::<Vec<_>>(), [second, stray]);

    table.remove(first);
    table.remove(stray);
    assert_eq!((table.len(), table.shown_count()), (1, 1));
    assert_eq!(table.at_path(b"/run/a/1.pid"), None);
    assert_eq!(table.with_id("a"), [second]);
}

#[test]
fn a_session_that_goes_does_not_take_the_path_from_its_successor() {
    let mut table = SessionTable::default();
    let first = table.add(session(Kind::Record, "/a.pid", "a"));
    table.release_path(first);
    let successor = table.add(session(Kind::Record, "/a.pid", "a"));
    table.remove(first);
    assert_eq!(table.at_path(b"/a.pid"), Some(successor));
}

#[test]
fn sessions_share_a_policy_for_as_long_as_one_of_them_has_it() {
    let mut table = SessionTable::default();
    let protected = Policy { protected: true, ..Policy::default() };
    let in_use = table.share_policy(Policy::default());
    let dropped = Arc::downgrade(&table.share_policy(protected));
    table.share_policy(Policy { reap_missing: true, ..Policy::default() });
    assert!(Arc::ptr_eq(&table.share_policy(Policy::default()), &in_use));
    assert!(dropped.upgrade().is_none());
}

#[test]
fn a_companion_is_listed_until_its_last_session_lets_go() {
    let mut index = CompanionIndex::default();
    index.set(1, &[path("/shared"), path("/own")]);
    index.set(2, &[path("/shared")]);
    index.set(1, &[]);
    assert_eq!(index.sessions_with(b"/shared"), [2].into());
    assert!(index.sessions_with(b"/own").is_empty());
    index.remove(2);
    assert!(index.sessions_with(b"/shared").is_empty());
}

#[test]
fn a_socket_is_guarded_only_by_its_own_users_sessions_and_by_roots() {
    let other_user = UID + 1;
    let mut index = EndpointIndex::default();
    index.insert('a', (other_user, 1), true);
    index.insert('a', (UID, 2), false);
    assert!(!index.is_guarded('a', UID, None));

    for guard in [(UID, 3), (0, 4)] {
        index.insert('a', guard, true);
        assert!(index.is_guarded('a', UID, None));
        assert!(!index.is_guarded('a', UID, Some(guard)) && !index.is_guarded('b', UID, None));
        index.remove('a', guard);
    }
    assert_eq!(index.sessions_at('a'..='b'), [(UID, 2), (other_user, 1)]);
}

#[test]
fn paths_are_taken_apart_as_the_kernel_would() {
    assert_eq!(crate::path::parent(b"/a/b"), Some(&b"/a"[..]));
    assert_eq!(crate::path::parent(b"/a"), Some(&b"/"[..]));
    assert_eq!(crate::path::parent(b"/"), None);
    assert_eq!(crate::path::normalize(b"//a/./b"), path("/a/b"));
}
