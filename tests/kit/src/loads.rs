//! What one unprivileged user can do to the monitor, inside every stated limit.
//!
//! The tests check that another user is still served, and the benchmark measures how fast.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};
use serde_json::{Value, json};

use crate::{Monitor, Op, Sandbox, as_user, http, mounts::HungMount, wait_until};

pub const CONFIG: &str = "[[registry]]\nname = 'reg'
    records = ['@/reg/*.json', '@/dirs/*/*.json']\nsockets = ['@/reg/*.sock']\n";
pub const CULPRIT: u32 = 61_002;
/// Past any kernel's pids but the largest, and never reached there.
const NO_PID: u32 = (1 << 22) - 1;

#[derive(Clone, Copy)]
pub struct Load {
    pub name: &'static str,
    /// Where it needs a hung filesystem of the culprit's.
    pub hung_at: Option<&'static str>,
    /// How many idle processes the host has meanwhile.
    crowd: usize,
    /// Runs with the culprit's rights, and calls [`Scene::hold`] or [`Scene::repeat`].
    play: fn(&Scene),
}

const fn load(name: &'static str, play: fn(&Scene)) -> Load {
    Load { name, hung_at: None, crowd: 0, play }
}

pub const DOUBTS: Load = load("5,000 doubts, unreadable files and directories", doubts);

pub const LOADS: [Load; 16] = [
    Load { hung_at: Some("hung"), ..load("a record's endpoint hangs", hung_record) },
    Load { hung_at: Some("hung"), ..load("a claim's endpoint hangs", hung_claim) },
    Load { hung_at: Some("dirs/hung"), ..load("a glob's directory hangs", Scene::hold) },
    Load { hung_at: Some("hung"), ..load("explain is given a path that hangs", hung_explain) },
    load("15,000 dead records", |scene| dead_records(scene, 15_000)),
    load("100,000 dead records", |scene| dead_records(scene, 100_000)),
    load("an endless flood of dead records", flood),
    load("200 records of 250 KB, rewritten each second", rewrites),
    Load {
        crowd: 10_000,
        ..load("200 connections poll two doubts, among 10,000 processes", polls)
    },
    load("5,000 claims of 4 KB, and 64 unread listings", unread_listings),
    load("5,000 claims of 4 KB, always updated", updates),
    load("a claim nested 125 deep", nested_claim),
    DOUBTS,
    load("two sockets touched in a loop", touches),
    load("10,000 records name one socket, which comes and goes", shared_endpoint),
    load("10,000 links to one directory, whose record comes and goes", aliases),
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
        let (mut owner, mut crowd) = (sandbox.actor(), sandbox.actor());
        owner.run(Op::User(CULPRIT));
        crowd.run(Op::Swarm { dir: PathBuf::new(), processes: self.crowd / reduction, each: 0 });
        let _hung = self.hung_at.map(|at| HungMount::new(&sandbox.path(at), CULPRIT).unwrap());
        let (is_under_way, is_over) = Default::default();
        let scene = Scene { sandbox, monitor, pid: owner.pid, reduction, is_under_way, is_over };
        std::thread::scope(|threads| {
            let culprit = threads.spawn(|| as_user(CULPRIT, || (self.play)(&scene)));
            while !scene.is_under_way.load(Relaxed) {
                assert!(!culprit.is_finished(), "the load failed to start");
                std::thread::sleep(Duration::from_millis(1));
            }
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meanwhile));
            scene.is_over.store(true, Relaxed);
            result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

struct Scene<'a> {
    sandbox: &'a Sandbox,
    monitor: &'a Monitor,
    /// A running process of the culprit's.
    pid: u32,
    reduction: usize,
    is_under_way: AtomicBool,
    is_over: AtomicBool,
}

impl Scene<'_> {
    fn count(&self, full: usize) -> std::ops::Range<usize> {
        0..full.div_ceil(self.reduction)
    }

    fn hold(scene: &Scene) {
        scene.repeat(|_| std::thread::sleep(Duration::from_millis(20)));
    }

    fn repeat(&self, mut step: impl FnMut(usize)) {
        self.is_under_way.store(true, Relaxed);
        (0..).take_while(|_| !self.is_over.load(Relaxed)).for_each(&mut step);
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

    fn await_stall(&self, registry: &str) {
        let is_stalled =
            || self.monitor.get("/v1/status")["registries"][registry]["stalled"] == true;
        wait_until("the culprit's own stall", is_stalled);
    }

    /// A socket file that nothing is bound to.
    fn dead_socket(&self, name: &str) -> PathBuf {
        let path = self.sandbox.socket(name);
        UnixListener::bind(&path).map(|_| path).unwrap()
    }
}

fn hung_record(scene: &Scene) {
    scene.write(0, json!({ "pid": scene.pid, "endpoint": scene.sandbox.path("hung/a/a.sock") }));
    scene.await_stall("reg");
    Scene::hold(scene);
}

fn hung_claim(scene: &Scene) {
    let body = json!({ "pid": scene.pid, "endpoint": scene.sandbox.path("hung/a/a.sock") });
    let _asking = scene.send("PUT", "/v1/sessions/local/load", &body.to_string());
    scene.await_stall("local");
    Scene::hold(scene);
}

fn hung_explain(scene: &Scene) {
    let route = format!("/v1/explain?path={}", scene.sandbox.path("hung/a/a.json").display());
    for asking in [(); 16].map(|()| scene.send("GET", &route, "")) {
        assert_eq!(
            http::Response::read(asking).unwrap().json().1["stalled"],
            json!(["local", "reg"])
        );
    }
    Scene::hold(scene);
}

fn dead_records(scene: &Scene, count: usize) {
    scene.repeat(|n| match scene.count(count).contains(&n) {
        true => scene.write(n, json!({ "pid": NO_PID })),
        false => std::thread::sleep(Duration::from_millis(20)),
    });
}

fn flood(scene: &Scene) {
    scene.repeat(|n| scene.write(n % 200_000, json!({ "pid": NO_PID })));
}

fn rewrites(scene: &Scene) {
    let filler = "x".repeat(250_000);
    scene.repeat(|round| {
        let (started, record) =
            (Instant::now(), format!(r#"{{"pid":{},"{round}":"{filler}"}}"#, scene.pid));
        for n in scene.count(200) {
            fs::write(scene.sandbox.record(&format!("load{n}")), &record).unwrap();
        }
        std::thread::sleep(Duration::from_secs(1).saturating_sub(started.elapsed()));
    });
}

fn polls(scene: &Scene) {
    // The culprit's own `sockets` glob would take the socket for a stray, had it no record yet.
    for n in 0..2 {
        scene.write(
            n,
            json!({ "pid": scene.pid, "endpoint": scene.sandbox.socket(&format!("load{n}")) }),
        );
        scene.dead_socket(&format!("load{n}"));
    }
    let connect = |_| BufReader::new(UnixStream::connect(scene.sandbox.api()).unwrap());
    let mut connections: Vec<_> = scene.count(200).map(connect).collect();
    let ask = |(n, connection): (usize, &mut BufReader<UnixStream>)| {
        let request = format!("GET /v1/sessions/reg/load{} HTTP/1.1\r\nHost: x\r\n\r\n", n % 2);
        connection.get_mut().write_all(request.as_bytes()).unwrap();
    };
    connections.iter_mut().enumerate().for_each(ask);
    scene.repeat(|turn| {
        let index = turn % connections.len();
        let mut lines = connections[index].by_ref().lines().map(Result::unwrap);
        assert!(lines.any(|line| line.starts_with('{')), "the monitor hung up");
        ask((index, &mut connections[index]));
    });
}

fn large_meta(version: usize) -> String {
    format!("\"{version:04000}\"")
}

fn unread_listings(scene: &Scene) {
    scene.count(5000).for_each(|n| scene.claim(n, &large_meta(0)));
    let _unread = [(); 64].map(|()| scene.send("GET", "/v1/sessions", ""));
    Scene::hold(scene);
}

fn updates(scene: &Scene) {
    let claims = scene.count(5000);
    claims.clone().for_each(|n| scene.claim(n, &large_meta(0)));
    scene.repeat(|n| scene.claim(n % claims.len(), &large_meta(n)));
}

fn nested_claim(scene: &Scene) {
    scene.claim(0, &("[".repeat(125) + &"]".repeat(125)));
    Scene::hold(scene);
}

fn doubts(scene: &Scene) {
    let dirs = scene.sandbox.path("dirs");
    std::os::unix::fs::symlink("loop", dirs.join("loop")).unwrap();
    for n in scene.count(5000) {
        scene.write(n, json!({ "pid": scene.pid, "endpoint": dirs.join(format!("{n}.missing")) }));
        let mut options = fs::File::options();
        let options = std::os::unix::fs::OpenOptionsExt::mode(options.write(true).create(true), 0);
        options.open(scene.sandbox.record(&format!("unreadable{n}"))).unwrap();
        fs::create_dir(dirs.join(n.to_string())).unwrap();
    }
    let doubts = || scene.monitor.get("/v1/status")["registries"]["reg"]["indeterminate"].take();
    wait_until("the doubts", || doubts() == scene.count(5000).len());
    Scene::hold(scene);
}

fn touches(scene: &Scene) {
    let paths = ["load0", "load1"].map(|name| scene.sandbox.socket(name));
    let _listeners = paths.each_ref().map(|path| UnixListener::bind(path).unwrap());
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let times = Timestamps { last_access: now, last_modification: now };
    scene.repeat(|n| rustix::fs::utimensat(CWD, &paths[n % 2], &times, AtFlags::empty()).unwrap());
}

fn shared_endpoint(scene: &Scene) {
    let record = json!({ "pid": scene.pid, "endpoint": scene.sandbox.socket("load") });
    scene.count(10_000).for_each(|n| scene.write(n, record.clone()));
    scene.repeat(|_| drop(fs::remove_file(scene.dead_socket("load"))));
}

fn aliases(scene: &Scene) {
    let dirs = scene.sandbox.path("dirs");
    fs::create_dir(dirs.join("real")).unwrap();
    for n in scene.count(10_000) {
        std::os::unix::fs::symlink("real", dirs.join(n.to_string())).unwrap();
    }
    let record = dirs.join("real/load.json");
    scene.repeat(|_| fs::write(&record, "").and_then(|()| fs::remove_file(&record)).unwrap());
}
