//! Tests of the event store on a real directory. They pass the time in, and run the writer on the
//! test's own thread, so they can also show what happens after minutes or behind a stuck disk.

use std::{
    fs,
    path::Path,
    sync::mpsc,
    time::{Duration, Instant},
};

use presenced_api::{Event, KEPT_AFTER_ENDING, State, Time};
use presenced_core::Kind;
use serde_json::{Value, json};

use super::{
    ClaimTerms, EventStore, Row, Table, WriterHandle,
    disk_job::DiskJob,
    log::Log,
    queue::{Entry, QUEUE_BYTES},
    session_file::{SessionFile, write_snapshot},
    upkeep::Upkeep,
};
use crate::config::Limits;

fn open(dir: &Path) -> EventStore {
    // The log must not rotate away what a test has put into the queue.
    let limits = Limits { log_bytes: 8 * QUEUE_BYTES as u64, ..Limits::default() };
    EventStore::open(dir, limits).unwrap()
}

/// Does what the writer's thread would have done by `now`.
fn write(store: &EventStore, now: Instant) {
    let WriterHandle::NotStarted(writer) = &mut *store.writer.lock() else { unreachable!() };
    writer.catch_up(now);
}

/// Records a new living session. The store does not care which event reports it.
fn begin(store: &EventStore, id: &str) -> Row {
    let row = json!({
        "session": {
            "registry": "reg", "id": id, "generation": 0, "state": "alive", "uid": 0,
            "since": Time::now(),
        },
        "memory": {
            "kind": "record", "path": format!("/reg/{id}.json"), "seen_bound": false, "stamp": 1,
            "began": 0, "stuck": false,
        },
    });
    let row = serde_json::from_str(&row.to_string()).unwrap();
    Row::clone(&store.lock().record(row, |_| Event::Responsive {}))
}

fn logged(dir: &Path) -> Vec<Value> {
    let text: Vec<u8> = Log::open(dir).unwrap().history(0).flat_map(Result::unwrap).collect();
    serde_json::Deserializer::from_slice(&text).into_iter().map(Result::unwrap).collect()
}

fn session_file_size(dir: &Path) -> u64 {
    fs::metadata(dir.join("sessions.jsonl")).unwrap().len()
}

fn ask_when_written(store: &EventStore) -> mpsc::Receiver<bool> {
    let (done, answer) = mpsc::channel();
    store.when_written(move |is_written| done.send(is_written).unwrap());
    answer
}

#[test]
fn when_written_answers_only_after_the_write() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    begin(&store, "a");
    let answer = ask_when_written(&store);
    assert!(answer.try_recv().is_err());
    assert_eq!(logged(dir.path()).len(), 0);
    write(&store, Instant::now());
    assert_eq!(answer.try_recv(), Ok(true));
    assert_eq!(logged(dir.path())[0]["id"], "a");
    store.close();
    assert_eq!(ask_when_written(&store).try_recv(), Ok(false));
}

#[test]
fn when_written_says_no_if_the_write_went_to_a_deleted_file() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    fs::remove_file(dir.path().join("sessions.jsonl")).unwrap();
    begin(&store, "a");
    let answer = ask_when_written(&store);
    write(&store, Instant::now());
    assert_eq!(answer.try_recv(), Ok(false));
}

#[test]
fn when_written_answers_at_once_without_a_state_directory() {
    let store = EventStore::in_memory(Limits::default());
    begin(&store, "a");
    assert_eq!(ask_when_written(&store).try_recv(), Ok(true));
    assert_eq!(store.lock().take_events().len(), 1);
}

#[test]
fn a_crash_between_the_two_writes_loses_no_event_of_the_batch() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let rows: Vec<_> = (0..100).map(|n| begin(&store, &n.to_string())).collect();
    write(&store, Instant::now());
    let log_before = fs::read(dir.path().join("events.jsonl")).unwrap();
    for row in &rows {
        store.lock().abandon(row);
    }
    write(&store, Instant::now());
    let expected = logged(dir.path());
    assert_eq!(expected.len(), 200);
    drop(store);
    fs::write(dir.path().join("events.jsonl"), log_before).unwrap();
    drop(open(dir.path()));
    assert_eq!(logged(dir.path()), expected);
}

#[test]
fn a_snapshot_is_not_used_before_its_events_are_written() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let row = begin(&store, "a");
    write(&store, Instant::now());
    store.lock().abandon(&row);
    let mut job = DiskJob::new(store.shared.clone());
    job.compact_into = Some(dir.path().join("sessions.new"));
    job.run();
    // The monitor crashes now. Nobody was told of the ending, so the next run must still report it.
    drop(store);
    let store = open(dir.path());
    assert!(store.lock().table.get(&row.session).unwrap().session.state == State::Alive);
}

#[test]
fn a_full_queue_drops_events_and_the_log_and_subscribers_get_a_gap() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let mut feed = store.shared.subscribers.subscribe(0).unwrap().feed;
    let row = begin(&store, "a");
    let large = Event::Stuck { reason: Some("x".repeat(100_000).into()), since: Time::now() };
    while store.lock().lost == 0 {
        store.lock().note(None, &large);
        assert!(store.lock().queue.bytes() < QUEUE_BYTES + 200_000);
    }
    store.lock().abandon(&row);
    assert!(!store.lock().can_store());
    let recorded = store.lock().seq;

    write(&store, Instant::now());
    assert!(store.lock().can_store());
    begin(&store, "b");
    write(&store, Instant::now());
    let events = logged(dir.path());
    let [.., last_kept, gap, next] = &events[..] else { unreachable!() };
    assert_eq!(events.len() as u64, recorded);
    assert_eq!(last_kept["seq"], recorded - 2);
    assert_eq!(gap["seq"], recorded + 1);
    assert_eq!(gap["lost"], 2);
    assert_eq!(next["id"], "b");
    let told: Vec<_> = std::iter::from_fn(|| feed.try_recv().ok()).collect();
    let first_after_loss: Value = serde_json::from_slice(&told[events.len() - 2]).unwrap();
    assert_eq!(first_after_loss, *gap);

    // The ending was dropped from the queue, but the rewrite has stored it, so it cannot repeat.
    drop(store);
    let store = open(dir.path());
    assert!(store.lock().table.get(&row.session).unwrap().session.state == State::Dead);
}

#[test]
fn after_churn_and_rest_the_table_and_the_file_shrink_again() {
    const CHURN: u64 = 2000;
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let start = Instant::now();
    let living = begin(&store, "living");
    let mut last_generation = 0;
    for n in 0..CHURN {
        let row = begin(&store, &(n % 10).to_string());
        store.lock().abandon(&row);
        last_generation = row.session.generation;
    }
    // Deleting the file forces a snapshot while the table is at its largest.
    fs::remove_file(dir.path().join("sessions.jsonl")).unwrap();
    write(&store, start);
    let mut upkeep = Upkeep::default();
    assert!(!upkeep.forget_ended_sessions(&store.shared, start));
    assert!(session_file_size(dir.path()) > CHURN * 300);

    let later = Instant::now() + KEPT_AFTER_ENDING + Duration::from_secs(1);
    assert!(upkeep.forget_ended_sessions(&store.shared, later), "memory must be released");
    assert!(!upkeep.forget_ended_sessions(&store.shared, later), "but only once");
    write(&store, later);
    assert_eq!(store.lock().table.len(), 1);
    assert!(!store.lock().table.has_finished_sessions());
    assert!(session_file_size(dir.path()) < 2000, "{}", session_file_size(dir.path()));

    drop(store);
    let store = open(dir.path());
    assert!(store.lock().table.get(&living.session).is_some());
    assert_eq!(begin(&store, "9").session.predecessor.unwrap().get(), last_generation);
}

#[test]
fn at_rest_only_the_promised_number_of_ids_is_kept() {
    let mut table = Table::default();
    let forgotten_ids = (1..=90_000).map(|n| (n, n)).collect();
    table.restore(super::table::Snapshot { forgotten_ids, ..Default::default() });
    table.shrink();
    let kept = table.snapshot().forgotten_ids;
    assert_eq!(kept.len(), 50_000);
    assert!(kept.iter().all(|(_, generation)| *generation > 40_000));
}

/// Records a claim that has ended already, and returns its row.
fn ended_claim(store: &EventStore, id: &str, was_unused: bool) -> Row {
    let mut row = begin(store, id);
    row.memory.kind = Kind::Claim;
    row.memory.uncommon.get_or_insert_default().terms =
        Some(Box::new(ClaimTerms { was_unused, ..ClaimTerms::default() }));
    store.lock().abandon(&row);
    row
}

fn last_holder(store: &EventStore, id: &str) -> Option<u64> {
    let next = begin(store, id);
    Some(store.lock().table.last_holder(&next.session)?.generation)
}

#[test]
fn a_claim_that_nobody_was_told_of_hides_no_last_holder() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let used = ended_claim(&store, "a", false);
    ended_claim(&store, "a", true);
    store.close();
    drop(store);
    assert_eq!(last_holder(&open(dir.path()), "a"), Some(used.session.generation));
}

#[test]
fn only_the_oldest_last_holders_are_forgotten() {
    let store = EventStore::in_memory(Limits::default());
    for number in 0..5000 {
        ended_claim(&store, &number.to_string(), false);
    }
    assert!(store.lock().table.last_holders.len() <= 4096);
    assert!(last_holder(&store, "0").is_none());
    assert!((5000 - 2048..5000).all(|number| last_holder(&store, &number.to_string()).is_some()));
}

#[test]
fn waiters_that_come_and_go_during_a_rewrite_are_stored_as_they_end_up() {
    let waiter = |place: u64| {
        let row = json!({
            "uid": 0,
            "waiter": { "place": place, "id": "a", "exclusion": {}, "process": { "pid": 1, "start": 1 } },
            "view": { "pid_namespace": 1, "boottime_offset_ns": 0 },
            "shown": { "pid": 1, "since": Time::now() },
        });
        Some(serde_json::from_str(&row.to_string()).unwrap())
    };
    let dir = tempfile::tempdir().unwrap();
    let mut table = Table::default();
    let (mut file, _) = SessionFile::open(dir.path(), &mut table, 0).unwrap();
    table.set_waiter((0, 1), waiter(1));
    table.set_waiter((0, 2), waiter(2));
    let path = file.begin_rewrite_if_due(table.size(), Instant::now()).unwrap();
    let snapshot = write_snapshot(&path, table.snapshot());
    let changes = [((0, 1), None), ((0, 3), waiter(3))];
    let entries = changes.map(|change| Entry { waiter: Some(change), ..Entry::default() });
    // There is no file to append to until the rewrite is done.
    assert!(file.append(&entries, true, 0).is_err());
    file.finish_rewrite(snapshot, 0).unwrap();

    let store = open(dir.path());
    let places: Vec<_> = store.lock().table.waiters(None).map(|row| row.waiter.place).collect();
    assert_eq!(places, [2, 3]);
}
