//! Builds a fleet for a test. Each etcd member and each host gets a network namespace of its own,
//! and a bridge joins them, so that a test can cut any of them off.

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use presenced_testkit::{
    Actor, Op, Sandbox, cargo, etcd::Member, fleet::Host, network::Network, wait_for, wait_until,
};
use serde_json::{Value, json};

use crate::world::*;

/// The lease for a host that the test will cut off. A shorter one could expire by accident on a
/// busy machine.
pub const SHORT: &[&str] = &["--ttl", "4s"];
/// This lease is too long to expire during a test.
pub const LONG: &[&str] = &["--ttl", "60s"];

/// The path of `presenced-fleet`. It is built here, because it is not a default member of the
/// workspace.
static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let arguments = ["build", "--locked", "--package=presenced-fleet"];
    cargo::build(cargo::command().args(arguments), "presenced-fleet")
});

pub fn binary() -> &'static Path {
    need_program("protoc");
    &BINARY
}

/// An etcd cluster, and the private network that hosts are added to. `world` is the test's
/// temporary directory.
pub struct Lab {
    pub members: Vec<Member>,
    network: Network,
    pub world: World,
}

/// A host of the fleet, which prints its log if the test fails.
pub struct Machine {
    host: Host,
}

impl std::ops::Deref for Machine {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl std::ops::DerefMut for Machine {
    fn deref_mut(&mut self) -> &mut Host {
        &mut self.host
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("== {}\n{}", self.name, self.fleet_log());
        }
    }
}

impl Lab {
    /// Makes the network, with no etcd yet.
    pub fn bare(world: World) -> Self {
        need_root();
        for name in ["etcd", "etcdctl"] {
            need_program_for("etcd", name);
        }
        need_program("ip");
        binary();
        let network = Network::enter().unwrap_or_else(|error| skip("namespaces", error));
        Self { members: Vec::new(), network, world }
    }

    /// Makes the network, and starts an etcd with this many members.
    pub fn new(world: World, members: usize) -> Self {
        let mut lab = Self::bare(world);
        for _ in 0..members {
            lab.add_member(members, "http", &[]);
        }
        wait_until("etcd", || lab.members.iter().all(Member::is_healthy));
        lab
    }

    /// Starts the next member of a cluster that will have `of` members in all.
    pub fn add_member(&mut self, of: usize, scheme: &str, arguments: &[&str]) {
        let place = (self.members.len(), of);
        self.members.push(Member::on_network(
            &self.world,
            &mut self.network,
            place,
            scheme,
            arguments,
        ));
    }

    /// Makes a host whose monitor runs, and whose `presenced-fleet` is not started yet. It is given
    /// every etcd member, unless `arguments` has `--etcd`.
    pub fn unstarted(&mut self, name: &str, arguments: &[&str]) -> Machine {
        let urls = Member::urls(&self.members);
        let etcd = if arguments.contains(&"--etcd") { &[][..] } else { &["--etcd", &urls] };
        let entry = self.network.add_node(&self.world, name);
        let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_presenced"));
        let entry = entry.each_ref().map(String::as_str);
        Machine { host: Host::new(sandbox, binary(), &entry, name, &[etcd, arguments].concat()) }
    }

    /// Starts a host, and waits until it has joined the fleet.
    pub fn host(&mut self, name: &str, arguments: &[&str]) -> Machine {
        let mut host = self.unstarted(name, arguments);
        host.launch();
        host.await_joined();
        host
    }

    /// Cuts a node off. Its packets are dropped, and it gets no error.
    pub fn cut(&self, name: &str) {
        self.network.cut(name);
    }

    /// Connects a node that was cut off.
    pub fn heal(&self, name: &str) {
        self.network.heal(name);
    }

    /// Waits until etcd has a leader, and returns its index in `members`.
    pub fn leader(&self) -> usize {
        wait_for("a leader", || self.members.iter().position(Member::is_leader))
    }

    pub fn etcdctl(&self, words: &str) -> String {
        let mut command = self.world.program("etcdctl");
        command.arg(format!("--endpoints={}", self.members[0].url())).args(words.split(' '));
        Ran::of(&mut command).says(0, &[]).out
    }

    /// Returns etcd's reply for one of the fleet's keys.
    pub fn key(&self, name: &str) -> Value {
        serde_json::from_str(&self.etcdctl(&format!("get -w json /presenced/{name}"))).unwrap()
    }

    pub fn revoke_lease_of(&self, host: &str) {
        let lease = self.key(&format!("leases/{host}"))["kvs"][0]["lease"].as_u64().unwrap();
        self.etcdctl(&format!("lease revoke {lease:x}"));
    }

    /// Raises the alarm that makes etcd refuse writes, as it does when it is full.
    pub fn fill(&self) {
        let member = &self.members[0];
        let id = member.post("maintenance/status", &json!({}))["header"]["member_id"].take();
        let alarm = json!({ "action": "ACTIVATE", "alarm": "NOSPACE", "memberID": id });
        member.post("maintenance/alarm", &alarm);
    }

    /// Starts an etcd of one member again, from a file that `snapshot save` has made.
    pub fn restore(&mut self, backup: &str) {
        self.members[0].process = None;
        std::fs::remove_dir_all(self.world.path("m0.etcd")).unwrap();
        let peer = "http://10.0.0.1:2380";
        self.etcdctl(&format!(
            "snapshot restore {backup} --name m0 --initial-cluster m0={peer} \
             --initial-advertise-peer-urls {peer}"
        ));
        self.members[0].restart();
    }

    /// Makes etcd discard its history up to now.
    pub fn compact(&self) {
        self.etcdctl(&format!("compact --physical {}", self.key("format")["header"]["revision"]));
    }
}

impl Machine {
    /// Has this actor, which is a child process that obeys the test, write a record with its pid.
    pub fn announce_by(&self, mut actor: Actor, id: &str) -> Actor {
        actor.publish(&self.record(id), json!({ "pid": actor.pid, "task": id }));
        actor
    }

    pub fn announce(&self, id: &str) -> Actor {
        self.announce_by(self.actor(), id)
    }

    pub fn actor_of(&self, uid: u32) -> Actor {
        let mut actor = self.actor();
        actor.run(Op::User(uid));
        actor
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(&mut self.cli(arguments))
    }

    /// Waits until the session that this host shows under `name` has all the fields of `pattern`.
    #[track_caller]
    pub fn expect(&self, name: &str, pattern: Value) -> Value {
        wait_for(&format!("{} to show {name} as {pattern}", self.name), || {
            let (_, session) = self.call("GET", &format!("/v1/sessions/{name}"), "");
            if fits(&session, &pattern) { Some(session) } else { None }
        })
    }

    #[track_caller]
    pub fn expect_state(&self, id: &str, state: &str) -> Value {
        self.expect(&format!("reg/{id}"), json!({ "state": state }))
    }

    pub fn events(&self, query: &str) -> Vec<Value> {
        let reply = self.open("GET", &format!("/v1/events?{query}"), "").unwrap();
        assert!(reply.status == 200, "{}", reply.text());
        reply.collect()
    }

    pub fn claim(&self, id: &str, holder: &Actor) -> (u16, Value) {
        self.call(
            "PUT",
            &format!("/v1/sessions/fleet/{id}"),
            &json!({ "pid": holder.pid }).to_string(),
        )
    }

    #[track_caller]
    pub fn expect_logged(&self, phrase: &str) {
        wait_until(phrase, || self.fleet_log().contains(phrase));
    }

    /// Waits until this host answers that it cannot reach etcd.
    #[track_caller]
    pub fn await_cut_off(&self) {
        self.expect("reg/any", json!({ "error": "etcd-unreachable" }));
    }
}

/// Returns the `type` of each event.
pub fn types(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["type"].as_str().unwrap()).collect()
}
