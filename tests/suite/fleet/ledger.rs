//! Records what each host's subscriber and each claim's holder were told, and judges it against the truth.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use presenced_testkit::{
    Actor,
    http::{self, Response},
    wait_for, wait_until,
};
use serde_json::{Value, json};

use super::lab::Machine;

const RETRY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Ledger(Arc<Shared>);

#[derive(Default)]
struct Shared {
    book: Mutex<Book>,
    is_closed: AtomicBool,
}

#[derive(Default)]
pub struct Book {
    /// By the host that served them.
    pub histories: BTreeMap<String, Vec<Value>>,
    /// The hosts that answered a subscriber with 410.
    pub gaps: BTreeSet<String>,
    killed: HashMap<u64, Instant>,
    /// In the order in which they were granted.
    pub terms: Vec<Term>,
}

/// One holder's time with the claim `fleet/job`.
#[derive(Debug)]
pub struct Term {
    pub pid: u64,
    token: u64,
    granted: Instant,
    pub told: Option<Instant>,
}

fn open(socket: &Path, method: &str, route: &str, body: &str) -> Option<Response> {
    http::send(socket, method, route, body).and_then(Response::read).ok()
}

/// Runs `step` again and again on a thread, until it returns false or the ledger is closed.
fn repeat(shared: Weak<Shared>, mut step: impl FnMut(&Mutex<Book>) -> bool + Send + 'static) {
    let is_open = |shared: &Arc<Shared>| !shared.is_closed.load(Relaxed);
    thread::spawn(move || {
        while shared.upgrade().filter(is_open).is_some_and(|shared| step(&shared.book)) {
            thread::sleep(RETRY);
        }
    });
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Relaxed);
    }
}

impl Ledger {
    pub fn of(hosts: &[&Machine]) -> Self {
        let ledger = Self::default();
        hosts.iter().for_each(|host| ledger.subscribe(host.name.clone(), host.fleet_socket()));
        ledger
    }

    pub fn book(&self) -> MutexGuard<'_, Book> {
        self.0.book.lock().unwrap()
    }

    /// As the manual says to: resume from the last `seq`, and on 410 start again from a listing.
    fn subscribe(&self, host: String, socket: PathBuf) {
        let mut since = 0;
        self.book().histories.insert(host.clone(), Vec::new());
        repeat(Arc::downgrade(&self.0), move |book| {
            match open(&socket, "GET", &format!("/v1/events?follow=true&since={since}"), "") {
                Some(stream) if stream.status == 200 => stream.for_each(|event| {
                    since = event["seq"].as_u64().unwrap();
                    book.lock().unwrap().histories.get_mut(&host).unwrap().push(event);
                }),
                Some(refusal) if refusal.status == 410 => {
                    let listing = open(&socket, "GET", "/v1/sessions", "").map(Response::json);
                    since =
                        listing.and_then(|(_, listing)| listing["seq"].as_u64()).unwrap_or(since);
                    book.lock().unwrap().gaps.insert(host.clone());
                }
                _ => {}
            }
            true
        });
    }

    /// A process that takes `fleet/job` whenever it can, and waits to be told that it has lost it.
    pub fn contender(&self, host: &Machine) -> Actor {
        let (actor, socket, mut held) = (host.actor(), host.fleet_socket(), None);
        let pid = u64::from(actor.pid);
        repeat(Arc::downgrade(&self.0), move |book| {
            let ask = |method, query: &str, body: &str| {
                let route = format!("/v1/sessions/fleet/job{query}");
                open(&socket, method, &route, body).map(Response::json).unwrap_or_default().1
            };
            if let Some((index, token)) = held {
                let reply = ask("GET", &format!("?generation={token}&wait=ended&timeout=1s"), "");
                if reply["state"] == "dead" || reply["error"] == "unknown-session" {
                    let terms: &mut Vec<Term> = &mut book.lock().unwrap().terms;
                    let term: &mut Term = &mut terms[index];
                    (term.told, held) = (Some(Instant::now()), None);
                }
            } else if let Some(token) =
                ask("PUT", "", &json!({ "pid": pid }).to_string())["generation"].as_u64()
            {
                let terms = &mut book.lock().unwrap().terms;
                held = Some((terms.len(), token));
                terms.push(Term { pid, token, granted: Instant::now(), told: None });
            }
            !book.lock().unwrap().killed.contains_key(&pid)
        });
        actor
    }

    /// Waits for the term with this index, and returns its holder.
    #[track_caller]
    pub fn holder(&self, index: usize) -> u32 {
        wait_for("the claim to be granted", || Some(self.book().terms.get(index)?.pid as u32))
    }

    pub fn kill(&self, actor: &Actor) {
        self.book().killed.insert(actor.pid.into(), Instant::now());
        actor.kill();
    }

    /// Waits until every subscriber has all that `well` has, and judges.
    #[track_caller]
    pub fn judge(&self, well: &[&Machine]) {
        let marker = well[0].announce("marker");
        for host in well {
            host.expect_state("marker", "alive");
            wait_until(&format!("the subscriber on {}", host.name), || {
                // A subscriber that has had a 410 may have passed over the first.
                let book = self.book();
                book.gaps.contains(&host.name)
                    || book.histories[&host.name].iter().any(|e| e["id"] == "marker")
            });
        }
        let book = self.book();
        book.histories.iter().for_each(|(host, history)| book.judge_history(host, history));
        let whole = well.iter().filter(|host| !book.gaps.contains(&host.name));
        let stories: Vec<_> = whole.map(|host| story(&book.histories[&host.name])).collect();
        assert!(stories.windows(2).all(|pair| pair[0] == pair[1]), "hosts differ: {stories:#?}");
        for pair in book.terms.windows(2) {
            let (old, new) = (&pair[0], &pair[1]);
            let ended = [old.told, book.killed.get(&old.pid).copied()].into_iter().flatten().min();
            assert!(old.token < new.token, "a token fell: {pair:?}");
            assert!(ended.is_some_and(|ended| ended <= new.granted), "two holders: {pair:?}");
        }
        drop(marker);
    }
}

/// What all hosts number alike. Each tells of its own claims' loss in its own time.
fn story(history: &[Value]) -> Vec<String> {
    let shared = history
        .iter()
        .take_while(|event| event["id"] != "marker")
        .filter(|e| e["registry"] != "fleet");
    shared.map(|e| format!("{} {} {} {}", e["seq"], e["type"], e["host"], e["id"])).collect()
}

impl Book {
    fn judge_history(&self, host: &str, history: &[Value]) {
        let (mut ended, mut holder, mut token) = (BTreeSet::new(), None, 0);
        assert!(
            history.is_sorted_by(|a, b| a["seq"].as_u64() < b["seq"].as_u64()),
            "disorder on {host}"
        );
        for event in history.iter().filter(|event| event["generation"].is_u64()) {
            let session =
                format!("{} {} {}", event["host"], event["registry"], event["generation"]);
            let (kind, generation) =
                (event["type"].as_str().unwrap(), event["generation"].as_u64());
            let (is_ending, is_claim) =
                (matches!(kind, "dead" | "withdrawn"), event["registry"] == "fleet");
            let was_killed =
                event["pid"].as_u64().is_some_and(|pid| self.killed.contains_key(&pid));
            let is_excused = was_killed || (is_claim && kind == "withdrawn");
            assert!(!is_ending || is_excused, "{host} ended a living session: {event}");
            if is_ending || matches!(kind, "alive" | "indeterminate") {
                assert!(!ended.contains(&session), "{host} went on after an ending: {event}");
            }
            ended.extend(is_ending.then_some(session));
            match kind {
                "alive" if is_claim && holder != generation => {
                    assert!(
                        holder.is_none() || self.gaps.contains(host),
                        "{host} shows two holders: {event}"
                    );
                    assert!(generation > Some(token), "a token fell on {host}: {event}");
                    (holder, token) = (generation, generation.unwrap());
                }
                _ if is_claim && is_ending && holder == generation => holder = None,
                _ => {}
            }
        }
    }
}
