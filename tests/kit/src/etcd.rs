//! Starts the members of a private etcd, for the fleet's tests, its demo and the benchmark.
//!
//! It speaks to them through etcd's HTTP interface, and so shares no code with `presenced-fleet`.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    process::{Command, Stdio},
    time::Duration,
};

use serde_json::Value;

use crate::{
    Sandbox,
    actor::Process,
    network::{self, Network},
    wait_until,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Member {
    /// The host and port on which it serves clients.
    pub address: String,
    /// While its disk is stalled, this has the `strace` that does it, and the write that is stuck. It
    /// must be dropped before `process`, which cannot finish dying while `strace` holds it.
    stall: Option<(Process, TcpStream)>,
    pub process: Option<Process>,
    command: Command,
}

/// Who leads etcd, as one member sees it.
pub struct Leadership {
    pub leader: String,
    pub term: u64,
    pub is_leader: bool,
}

impl Member {
    /// Starts one member. `command` must run `etcd`, and `url` is where it serves clients. `peers` has
    /// the addresses at which the members reach each other, with this one's at `index`.
    pub fn new(
        sandbox: &Sandbox,
        mut command: Command,
        url: &str,
        peers: &[String],
        index: usize,
    ) -> Self {
        let cluster: Vec<_> =
            peers.iter().enumerate().map(|(n, peer)| format!("m{n}=http://{peer}")).collect();
        let log = File::create(sandbox.path(format!("etcd{index}.log"))).unwrap();
        command
            .args(["--listen-client-urls", url, "--advertise-client-urls", url])
            .args(
                ["--listen-peer-urls", "--initial-advertise-peer-urls"]
                    .map(|flag| format!("{flag}=http://{}", peers[index])),
            )
            .args([format!("--name=m{index}"), format!("--initial-cluster={}", cluster.join(","))])
            .stderr(log);
        let address = url.split("//").last().unwrap().to_owned();
        Self { address, process: Some(Process::spawn(&mut command)), command, stall: None }
    }

    /// Starts member `index` of `size` on a node of its own, named `mINDEX`. The members must be the
    /// network's first nodes.
    pub fn on_network(
        sandbox: &Sandbox,
        network: &mut Network,
        (index, size): (usize, usize),
        scheme: &str,
        arguments: &[&str],
    ) -> Self {
        let mut command = sandbox.program("env");
        command.args(network.add_node(sandbox, &format!("m{index}"))).arg("etcd").args(arguments);
        let peers: Vec<_> = (0..size).map(|node| network::address(node) + ":2380").collect();
        let url = format!("{scheme}://{}:2379", network::address(index));
        Self::new(sandbox, command, &url, &peers, index)
    }

    /// Starts a cluster on the loopback interface, and waits until every member is healthy.
    pub fn cluster(sandbox: &Sandbox, size: usize) -> Vec<Self> {
        let ports: Vec<_> =
            (0..2 * size).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
        let addresses: Vec<_> =
            ports.into_iter().map(|port| port.local_addr().unwrap().to_string()).collect();
        let (clients, peers) = addresses.split_at(size);
        let mut members = Vec::new();
        for (index, client) in clients.iter().enumerate() {
            let url = format!("http://{client}");
            members.push(Self::new(sandbox, sandbox.program("etcd"), &url, peers, index));
        }
        wait_until("etcd", || members.iter().all(Self::is_healthy));
        members
    }

    /// Returns the members' URLs in the form that `--etcd` takes.
    pub fn urls(members: &[Self]) -> String {
        members.iter().map(Self::url).collect::<Vec<_>>().join(",")
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn restart(&mut self) {
        self.process = None;
        self.process = Some(Process::spawn(&mut self.command));
    }

    /// Makes each of its `fdatasync` calls hang, and sends it a write so that it makes one.
    pub fn stall_disk(&mut self) {
        // A member that has just been restarted would refuse the write below.
        wait_until("the member to listen", || TcpStream::connect(&self.address).is_ok());
        let pid = self.process.as_ref().unwrap().pid;
        let mut strace = Command::new("strace");
        strace.args(["-f", "-p", &pid.to_string(), "-e", "trace=fdatasync"]);
        strace.args(["-e", "inject=fdatasync:delay_enter=600000000"]).stderr(Stdio::null());
        let strace = Process::spawn(&mut strace);
        let is_traced = |thread: fs::DirEntry| {
            let status = fs::read_to_string(thread.path().join("status")).unwrap_or_default();
            !status.contains("TracerPid:\t0")
        };
        wait_until("strace to attach", || {
            fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().all(is_traced)
        });
        // The key is "stall", in base64.
        let write =
            self.send("POST", "/v3/kv/put", r#"{"key":"c3RhbGw="}"#, REQUEST_TIMEOUT).unwrap();
        self.stall = Some((strace, write));
    }

    pub fn resume_disk(&mut self) {
        self.stall = None;
    }

    fn send(
        &self,
        method: &str,
        route: &str,
        body: &str,
        timeout: Duration,
    ) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect_timeout(&self.address.parse().unwrap(), timeout)?;
        stream.set_read_timeout(Some(timeout))?;
        let head = format!("{method} {route} HTTP/1.0\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
        Ok(stream)
    }

    fn request(&self, method: &str, route: &str, body: &str) -> io::Result<String> {
        read_body(self.send(method, route, body, REQUEST_TIMEOUT)?)
    }

    /// Sends a request to etcd's JSON gateway. Returns null if there is no answer.
    pub fn post(&self, route: &str, body: &Value) -> Value {
        let reply = self.request("POST", &format!("/v3/{route}"), &body.to_string());
        reply.ok().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }

    /// Whether the member passes etcd's health check.
    pub fn is_healthy(&self) -> bool {
        self.request("GET", "/health", "").is_ok_and(|reply| reply.contains("\"true\""))
    }

    /// Returns who it takes for the leader. It is `None` if there is none, or no answer within a second.
    pub fn leadership(&self) -> Option<Leadership> {
        let request = self.send("POST", "/v3/maintenance/status", "{}", Duration::from_secs(1));
        let status: Value = serde_json::from_str(&request.and_then(read_body).ok()?).ok()?;
        Some(Leadership {
            leader: status["leader"].as_str()?.to_owned(),
            term: status["raftTerm"].as_str()?.parse().ok()?,
            is_leader: status["leader"] == status["header"]["member_id"],
        })
    }

    pub fn is_leader(&self) -> bool {
        self.leadership().is_some_and(|view| view.is_leader)
    }

    /// Returns the sum of the metric's series that have `label` in their line.
    pub fn metric(&self, name: &str, label: &str) -> u64 {
        let metrics = self.request("GET", "/metrics", "").unwrap();
        let lines = metrics.lines().filter(|line| line.starts_with(name) && line.contains(label));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64).sum()
    }

    /// Returns how many keep-alives it has received, and how many other requests.
    pub fn requests(&self) -> (u64, u64) {
        let metrics = self.request("GET", "/metrics", "").unwrap();
        let mut keep_alives = 0;
        let mut others = 0;
        for line in metrics.lines() {
            if !line.starts_with("grpc_server_msg_received_total") {
                continue;
            }
            let count = line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64;
            if line.contains("\"LeaseKeepAlive\"") {
                keep_alives += count;
            } else {
                others += count;
            }
        }
        (keep_alives, others)
    }
}

fn read_body(mut stream: TcpStream) -> io::Result<String> {
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    Ok(reply.split_once("\r\n\r\n").map_or("", |(_, body)| body).to_owned())
}
