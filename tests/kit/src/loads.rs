//! Heavy loads that one unprivileged user can put on the monitor, within every stated limit.
//!
//! The tests check that another user is still served meanwhile, and the benchmark measures how fast.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::PathBuf,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};
use serde_json::{Value, json};

use crate::{Actor, Monitor, Op, Sandbox, as_user, http, mounts::HungMount, wait_until};

pub const CONFIG: &str = "[[registry]]\nname = 'reg'
    records = ['@/reg/*.json', '@/dirs/*/*.json']\nsockets = ['@/reg/*.sock']\n";
/// The user who makes the load.
pub const CULPRIT: u32 = 61_002;
/// No process has this pid. It is the highest that a kernel can be set to allow.
const NO_PID: u32 = (1 << 22) - 1;

#[derive(Clone, Copy)]
pub struct Load {
    pub name: &'static str,
    /// The path in the sandbox at which the load needs a hung filesystem of the culprit's, if any.
    pub hung_at: Option<&'static str>,
    /// How many idle processes the host has meanwhile.
    idle_processes: usize,
    /// Makes the load, with the culprit's rights. It must end by calling [`LoadContext::wait_for_end`]
    /// or [`LoadContext::repeat`].
    generate: fn(&LoadContext),
}

const fn load(name: &'static str, generate: fn(&LoadContext)) -> Load {
    Load { name, hung_at: None, idle_processes: 0, generate }
}

/// This load leaves many sessions `indeterminate`, which the loads' names call doubts.
pub const DOUBTS: Load =
    load("5,000 doubts, unreadable files and directories", indeterminate_sessions);

pub const LOADS: [Load; 17] = [
    Load { hung_at: Some("hung"), ..load("a record's endpoint hangs", hung_record) },
    Load { hung_at: Some("hung"), ..load("a claim's endpoint hangs", hung_claim) },
    Load {
        hung_at: Some("dirs/hung"),
        ..load("a glob's directory hangs", |context| context.wait_for_end())
    },
    Load { hung_at: Some("hung"), ..load("explain is given a path that hangs", hung_explain) },
    load("15,000 dead records", |context| dead_records(context, 15_000)),
    load("100,000 dead records", |context| dead_records(context, 100_000)),
    load("an endless flood of dead records", flood),
    load("200 records of 250 KB, rewritten each second", rewrites),
    Load {
        idle_processes: 10_000,
        ..load("200 connections poll two doubts, among 10,000 processes", polls)
    },
    load("5,000 claims of 4 KB, and 64 unread listings", unread_listings),
    load("5,000 claims of 4 KB, always updated", updates),
    load("a claim nested 125 deep", nested_claim),
    DOUBTS,
    load("two sockets touched in a loop", touches),
    load("10,000 records name one socket, which comes and goes", shared_endpoint),
    load("10,000 links to one directory, whose record comes and goes", links_to_one_directory),
    load("a storm of forks in a tree of 5,000 processes, always listed", fork_storm),
];

impl Load {
    /// Runs `meanwhile` once the load is under way. Every count is divided by `reduction`. A load
    /// that hangs needs this thread and the monitor to be in a private mount namespace.
    pub fn during<T>(
        &self,
        sandbox: &Sandbox,
        monitor: &Monitor,
        reduction: usize,
        meanwhile: impl FnOnce() -> T,
    ) -> T {
        sandbox.shared_dir("dirs");
        let mut owner = sandbox.actor();
        let mut idle_processes = sandbox.actor();
        owner.run(Op::User(CULPRIT));
        idle_processes.run(Op::Swarm {
            dir: PathBuf::new(),
            processes: self.idle_processes / reduction,
            each: 0,
        });
        let _hung = self.hung_at.map(|at| HungMount::new(&sandbox.path(at), CULPRIT).unwrap());
        let context = LoadContext {
            sandbox,
            monitor,
            pid: owner.pid,
            owner: Mutex::new(owner),
            reduction,
            is_under_way: AtomicBool::new(false),
            is_over: AtomicBool::new(false),
        };
        std::thread::scope(|threads| {
            let culprit = threads.spawn(|| as_user(CULPRIT, || (self.generate)(&context)));
            while !context.is_under_way.load(Relaxed) {
                assert!(!culprit.is_finished(), "the load failed to start");
                std::thread::sleep(Duration::from_millis(1));
            }
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meanwhile));
            context.is_over.store(true, Relaxed);
            result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

/// What a load's function works with.
struct LoadContext<'a> {
    sandbox: &'a Sandbox,
    monitor: &'a Monitor,
    /// The pid of `owner`.
    pid: u32,
    /// A running process of the culprit's, which owns the load's sessions.
    owner: Mutex<Actor>,
    reduction: usize,
    is_under_way: AtomicBool,
    is_over: AtomicBool,
}

impl LoadContext<'_> {
    /// Returns a range of `full` numbers, or fewer if the load is reduced.
    fn count(&self, full: usize) -> std::ops::Range<usize> {
        0..full.div_ceil(self.reduction)
    }

    /// Marks the load as under way, and sleeps until it is over.
    fn wait_for_end(&self) {
        self.repeat(|_| std::thread::sleep(Duration::from_millis(20)));
    }

    /// Marks the load as under way, and calls `step` with a rising number until it is over.
    fn repeat(&self, mut step: impl FnMut(usize)) {
        self.is_under_way.store(true, Relaxed);
        let mut round = 0;
        while !self.is_over.load(Relaxed) {
            step(round);
            round += 1;
        }
    }

    fn write(&self, id: impl std::fmt::Display, record: Value) {
        fs::write(self.sandbox.record(&format!("load{id}")), record.to_string()).unwrap();
    }

    fn send(&self, method: &str, route: &str, body: &str) -> UnixStream {
        http::send(&self.sandbox.api(), method, route, body).unwrap()
    }

    fn claim(&self, id: usize, meta: &str) {
        let body = format!(r#"{{"pid":{},"meta":{meta}}}"#, self.pid);
        let reply = self.monitor.open("PUT", &format!("/v1/sessions/local/load{id}"), &body);
        assert!(matches!(reply.status, 200 | 201), "{}", reply.text());
    }

    /// Waits until the monitor reports that its thread for the culprit is stuck in the hung
    /// filesystem.
    fn await_stall(&self, registry: &str) {
        let is_stalled =
            || self.monitor.get("/v1/status")["registries"][registry]["stalled"] == true;
        wait_until("the culprit's own stall", is_stalled);
    }

    /// Makes a socket file that nothing is bound to.
    fn dead_socket(&self, name: &str) -> PathBuf {
        let path = self.sandbox.socket(name);
        UnixListener::bind(&path).map(|_| path).unwrap()
    }
}

fn hung_record(context: &LoadContext) {
    context
        .write(0, json!({ "pid": context.pid, "endpoint": context.sandbox.path("hung/a/a.sock") }));
    context.await_stall("reg");
    context.wait_for_end();
}

fn hung_claim(context: &LoadContext) {
    let body = json!({ "pid": context.pid, "endpoint": context.sandbox.path("hung/a/a.sock") });
    let _asking = context.send("PUT", "/v1/sessions/local/load", &body.to_string());
    context.await_stall("local");
    context.wait_for_end();
}

fn hung_explain(context: &LoadContext) {
    let route = format!("/v1/explain?path={}", context.sandbox.path("hung/a/a.json").display());
    for asking in [(); 16].map(|()| context.send("GET", &route, "")) {
        assert_eq!(
            http::Response::read(asking).unwrap().json().1["stalled"],
            json!(["local", "reg"])
        );
    }
    context.wait_for_end();
}

fn dead_records(context: &LoadContext, count: usize) {
    context.repeat(|n| {
        if context.count(count).contains(&n) {
            context.write(n, json!({ "pid": NO_PID }));
        } else {
            std::thread::sleep(Duration::from_millis(20));
        }
    });
}

fn flood(context: &LoadContext) {
    context.repeat(|n| context.write(n % 200_000, json!({ "pid": NO_PID })));
}

fn rewrites(context: &LoadContext) {
    let filler = "x".repeat(250_000);
    context.repeat(|round| {
        let started = Instant::now();
        let record = format!(r#"{{"pid":{},"{round}":"{filler}"}}"#, context.pid);
        for n in context.count(200) {
            fs::write(context.sandbox.record(&format!("load{n}")), &record).unwrap();
        }
        std::thread::sleep(Duration::from_secs(1).saturating_sub(started.elapsed()));
    });
}

/// Makes two indeterminate sessions, and looks them up without pause over many connections.
fn polls(context: &LoadContext) {
    // Each record comes first, because the monitor removes a dead socket that no record names.
    for n in 0..2 {
        context.write(
            n,
            json!({ "pid": context.pid, "endpoint": context.sandbox.socket(&format!("load{n}")) }),
        );
        context.dead_socket(&format!("load{n}"));
    }
    let connect = |_| BufReader::new(UnixStream::connect(context.sandbox.api()).unwrap());
    let mut connections: Vec<_> = context.count(200).map(connect).collect();
    let ask = |n: usize, connection: &mut BufReader<UnixStream>| {
        let request = format!("GET /v1/sessions/reg/load{} HTTP/1.1\r\nHost: x\r\n\r\n", n % 2);
        connection.get_mut().write_all(request.as_bytes()).unwrap();
    };
    for (n, connection) in connections.iter_mut().enumerate() {
        ask(n, connection);
    }
    context.repeat(|turn| {
        let index = turn % connections.len();
        let mut lines = connections[index].by_ref().lines().map(Result::unwrap);
        assert!(lines.any(|line| line.starts_with('{')), "the monitor hung up");
        ask(index, &mut connections[index]);
    });
}

fn large_meta(version: usize) -> String {
    format!("\"{version:04000}\"")
}

fn unread_listings(context: &LoadContext) {
    for n in context.count(5000) {
        context.claim(n, &large_meta(0));
    }
    let _unread = [(); 64].map(|()| context.send("GET", "/v1/sessions", ""));
    context.wait_for_end();
}

fn updates(context: &LoadContext) {
    let claims = context.count(5000);
    for n in claims.clone() {
        context.claim(n, &large_meta(0));
    }
    context.repeat(|n| context.claim(n % claims.len(), &large_meta(n)));
}

fn nested_claim(context: &LoadContext) {
    context.claim(0, &("[".repeat(125) + &"]".repeat(125)));
    context.wait_for_end();
}

fn indeterminate_sessions(context: &LoadContext) {
    let dirs = context.sandbox.path("dirs");
    std::os::unix::fs::symlink("loop", dirs.join("loop")).unwrap();
    for n in context.count(5000) {
        context
            .write(n, json!({ "pid": context.pid, "endpoint": dirs.join(format!("{n}.missing")) }));
        let mut options = fs::File::options();
        let options = std::os::unix::fs::OpenOptionsExt::mode(options.write(true).create(true), 0);
        options.open(context.sandbox.record(&format!("unreadable{n}"))).unwrap();
        fs::create_dir(dirs.join(n.to_string())).unwrap();
    }
    let indeterminate =
        || context.monitor.get("/v1/status")["registries"]["reg"]["indeterminate"].take();
    wait_until("the sessions to be indeterminate", || indeterminate() == context.count(5000).len());
    context.wait_for_end();
}

fn touches(context: &LoadContext) {
    let paths = ["load0", "load1"].map(|name| context.sandbox.socket(name));
    let _listeners = paths.each_ref().map(|path| UnixListener::bind(path).unwrap());
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let times = Timestamps { last_access: now, last_modification: now };
    context
        .repeat(|n| rustix::fs::utimensat(CWD, &paths[n % 2], &times, AtFlags::empty()).unwrap());
}

fn shared_endpoint(context: &LoadContext) {
    let record = json!({ "pid": context.pid, "endpoint": context.sandbox.socket("load") });
    for n in context.count(10_000) {
        context.write(n, record.clone());
    }
    context.repeat(|_| drop(fs::remove_file(context.dead_socket("load"))));
}

fn links_to_one_directory(context: &LoadContext) {
    let dirs = context.sandbox.path("dirs");
    fs::create_dir(dirs.join("real")).unwrap();
    for n in context.count(10_000) {
        std::os::unix::fs::symlink("real", dirs.join(n.to_string())).unwrap();
    }
    let record = dirs.join("real/load.json");
    context.repeat(|_| fs::write(&record, "").and_then(|()| fs::remove_file(&record)).unwrap());
}

/// Has a claim's tree keep many processes, and fork without pause in four of them.
fn fork_storm(context: &LoadContext) {
    let mut owner = context.owner.lock().unwrap();
    let claim = json!({ "pid": owner.pid, "tree": true }).to_string();
    assert_eq!(context.monitor.call("PUT", "/v1/sessions/local/load", &claim).0, 201);
    owner.run(Op::Swarm { dir: PathBuf::new(), processes: context.count(5000).len(), each: 0 });
    let mut forkers = [(); 4].map(|()| owner.fork());
    for forker in &mut forkers {
        forker.tell(&Op::ForkUntilKilled);
    }
    context.repeat(|_| {
        let listing = context.monitor.open("GET", "/v1/processes", "");
        let (status, text) = (listing.status, listing.text());
        assert_eq!(status, 200, "{text}");
    });
}
