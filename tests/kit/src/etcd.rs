//! A member of a private etcd.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    time::Duration,
};

use serde_json::Value;

use crate::{Sandbox, actor::Process, wait_until};

pub struct Member {
    /// For clients.
    pub address: String,
    pub process: Option<Process>,
    command: Command,
}

impl Member {
    /// `command` runs `etcd`. `peers` has each member's address for the others, and this one's at `index`.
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
        Self { address, process: Some(Process::spawn(&mut command)), command }
    }

    /// On the loopback interface, once every member answers.
    pub fn cluster(sandbox: &Sandbox, size: usize) -> Vec<Self> {
        let ports: Vec<_> =
            (0..2 * size).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
        let addresses: Vec<_> =
            ports.into_iter().map(|port| port.local_addr().unwrap().to_string()).collect();
        let (clients, peers) = addresses.split_at(size);
        let start = |(index, client)| {
            Self::new(sandbox, sandbox.program("etcd"), &format!("http://{client}"), peers, index)
        };
        let members: Vec<_> = clients.iter().enumerate().map(start).collect();
        wait_until("etcd", || members.iter().all(Self::is_well));
        members
    }

    /// As `--etcd` takes them.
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

    fn request(&self, method: &str, route: &str, body: &str) -> io::Result<String> {
        let patience = Duration::from_secs(10);
        let mut stream = TcpStream::connect_timeout(&self.address.parse().unwrap(), patience)?;
        stream.set_read_timeout(Some(patience))?;
        let head = format!("{method} {route} HTTP/1.0\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        Ok(reply.split_once("\r\n\r\n").map_or("", |(_, body)| body).to_owned())
    }

    /// Through etcd's JSON gateway. Null if there is no answer.
    pub fn post(&self, route: &str, body: &Value) -> Value {
        let reply = self.request("POST", &format!("/v3/{route}"), &body.to_string());
        reply.ok().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }

    pub fn is_well(&self) -> bool {
        self.request("GET", "/health", "").is_ok_and(|reply| reply.contains("\"true\""))
    }

    pub fn is_leader(&self) -> bool {
        let status = self.post("maintenance/status", &serde_json::json!({}));
        status["leader"].is_string() && status["leader"] == status["header"]["member_id"]
    }

    /// How many keep-alives it has received, and how many other requests.
    pub fn requests(&self) -> (u64, u64) {
        let (metrics, mut counts) = (self.request("GET", "/metrics", "").unwrap(), (0, 0));
        for line in
            metrics.lines().filter(|line| line.starts_with("grpc_server_msg_received_total"))
        {
            let count = line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64;
            *if line.contains("\"LeaseKeepAlive\"") { &mut counts.0 } else { &mut counts.1 } +=
                count;
        }
        counts
    }
}
