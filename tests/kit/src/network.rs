//! A private network for a fleet. Each node has a network namespace of its own, and a bridge joins
//! them, so that any node can be cut off.

use std::{io, process::Command};

use crate::{Actor, Op, Sandbox, mounts};

pub struct Network {
    /// Each node's name, and the process that keeps its namespace alive.
    nodes: Vec<(String, Actor)>,
}

/// Returns the address of the node that was added at this position.
pub fn address(node: usize) -> String {
    format!("10.0.0.{}", node + 1)
}

impl Network {
    /// Moves this thread into a new namespace, which has the bridge. It needs root, and `ip`.
    pub fn enter() -> io::Result<Self> {
        mounts::leave_network()?;
        ip(&[], "link add name hub up type bridge");
        ip(&[], "address add 10.0.0.254/24 dev hub");
        Ok(Self { nodes: Vec::new() })
    }

    /// Adds a node, and returns the `nsenter` command that enters it.
    pub fn add_node(&mut self, sandbox: &Sandbox, name: &str) -> [String; 2] {
        let node = self.nodes.len();
        let mut keeper = sandbox.actor();
        keeper.run(Op::Unshare(libc::CLONE_NEWNET));
        let entry = ["nsenter".to_owned(), format!("--net=/proc/{}/ns/net", keeper.pid)];
        let peer = format!("peer name eth0 netns {}", keeper.pid);
        ip(&[], &format!("link add name port{node} up master hub type veth {peer}"));
        ip(&entry, &format!("address add {}/24 dev eth0", address(node)));
        for link in ["eth0", "lo"] {
            ip(&entry, &format!("link set dev {link} up"));
        }
        self.nodes.push((name.to_owned(), keeper));
        entry
    }

    /// Cuts a node off. Its packets are dropped, and it gets no error.
    pub fn cut(&self, name: &str) {
        self.set_port(name, "nomaster");
    }

    /// Connects a node that was cut off.
    pub fn heal(&self, name: &str) {
        self.set_port(name, "master hub");
    }

    fn set_port(&self, name: &str, setting: &str) {
        let node = self.nodes.iter().position(|(node, _)| node == name).unwrap();
        ip(&[], &format!("link set dev port{node} {setting}"));
    }
}

/// Runs `ip` in the namespace that the command `entry` enters, or in the bridge's if that is empty.
fn ip(entry: &[String], words: &str) {
    let status = Command::new("env").args(entry).arg("ip").args(words.split(' ')).status();
    assert!(status.unwrap().success(), "ip {words} has failed");
}
