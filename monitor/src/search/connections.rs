//! Finds out at which addresses a process listens, and whose connections it has accepted.
//!
//! /proc/PID/fd names each socket by its inode number, and the tables in /proc/PID/net say what each one
//! is. Reading those is slow, so one [`SocketTables`] serves many processes.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
};

use presenced_core::Sockets;
use procfs::{
    FromReadSI,
    net::{TcpNetEntries, TcpNetEntry, TcpState},
};
use rustix::io::{Errno, Result};

use super::netns;
use crate::{
    evidence::process::{self, Descriptors},
    sys::diag::Diag,
};

/// Linux gives outgoing connections this port or a higher one, unless it is set up otherwise.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

#[derive(Default)]
pub struct SocketTables {
    /// The network namespaces that have been read.
    namespaces: HashSet<u64>,
    /// The address of each listening socket.
    listeners: HashMap<u64, String>,
    /// For each accepted TCP connection that still has a client, that client's socket if it is local.
    tcp_clients: HashMap<u64, Option<u64>>,
    accepted_unix: HashSet<u64>,
}

impl SocketTables {
    /// Returns a thread's sockets, and the addresses of those that listen.
    pub fn sockets_of(&mut self, thread: u32) -> Result<(Sockets, Vec<String>)> {
        let open: Vec<u64> =
            Descriptors::list(thread)?.sockets()?.into_iter().map(u64::from).collect();
        if !open.is_empty() {
            self.read_namespace_of(thread)?;
            // A sandboxed process may have inherited a socket from outside its namespace.
            self.read_namespace_of(std::process::id())?;
        }
        let mut listening = Vec::new();
        let mut clients = Vec::new();
        for socket in &open {
            listening.extend(self.listeners.get(socket).cloned());
            clients.extend(self.tcp_clients.get(socket));
            if self.accepted_unix.contains(socket) {
                match Diag::open().and_then(|diag| diag.peer(*socket as u32)) {
                    Ok(Some(client)) => clients.push(Some(client.into())),
                    Ok(None) => {}
                    // sock_diag sees only our own network namespace.
                    Err(_) => clients.push(None),
                }
            }
        }
        listening.sort();
        listening.dedup();
        Ok((Sockets { open, clients }, listening))
    }

    fn read_namespace_of(&mut self, thread: u32) -> Result<()> {
        let namespace = netns::namespace_of(thread)?;
        if !self.namespaces.contains(&namespace) {
            self.add_unix(netns::entries_twice(thread)?);
            // A socket that closes during a reading can make it skip another, so two are joined.
            self.add_tcp(&[tcp_entries(thread)?, tcp_entries(thread)?].concat());
            self.namespaces.insert(namespace);
        }
        Ok(())
    }

    fn add_unix(&mut self, entries: Vec<netns::ListedSocket>) {
        let listeners = entries.iter().filter(|entry| entry.listening);
        let listening_names: HashSet<&[u8]> = listeners.map(|entry| &*entry.name).collect();
        for entry in &entries {
            if entry.listening {
                let address = format!("unix:{}", String::from_utf8_lossy(&entry.name));
                self.listeners.insert(entry.socket.into(), address);
            }
            // An accepted connection has its listener's name. A client may have an abstract one of its own.
            let is_path = entry.name.first().is_some_and(|first| *first != b'@');
            if entry.connected && (is_path || listening_names.contains(&*entry.name)) {
                self.accepted_unix.insert(entry.socket.into());
            }
        }
    }

    fn add_tcp(&mut self, entries: &[TcpNetEntry]) {
        let mut listening_ports = HashSet::new();
        let mut by_addresses = HashMap::new();
        for entry in entries {
            if entry.state == TcpState::Listen {
                listening_ports.insert(entry.local_address.port());
                self.listeners.insert(entry.inode, format!("tcp:{}", entry.local_address));
            } else {
                by_addresses
                    .insert((plain(entry.local_address), plain(entry.remote_address)), entry);
            }
        }
        for ((local, remote), entry) in &by_addresses {
            let other_end = by_addresses.get(&(*remote, *local));
            // The kernel does not say which end has accepted. Where the listener has been closed since,
            // any end that may be a server's counts.
            let is_accepted = listening_ports.contains(&local.port())
                || local.port() < FIRST_EPHEMERAL_PORT
                || (other_end.is_some() && !listening_ports.contains(&remote.port()));
            if !is_accepted {
                continue;
            }
            match other_end {
                // A socket that its process has closed has no inode.
                Some(client) if client.inode == 0 => {}
                Some(client) => {
                    self.tcp_clients.insert(entry.inode, Some(client.inode));
                }
                None if entry.state == TcpState::Established => {
                    self.tcp_clients.insert(entry.inode, None);
                }
                None => {}
            }
        }
    }
}

fn tcp_entries(thread: u32) -> Result<Vec<TcpNetEntry>> {
    let mut text = vec![process::read(thread, "net/tcp")?];
    match process::read(thread, "net/tcp6") {
        // A kernel without IPv6 has no such file. A process that has gone has neither.
        Err(Errno::SRCH) => drop(netns::namespace_of(thread)?),
        read => text.push(read?),
    }
    let mut entries = Vec::new();
    for text in text {
        let table = TcpNetEntries::from_read(&text[..], procfs::current_system_info());
        entries.extend(table.or(Err(Errno::BADMSG))?.0);
    }
    Ok(entries)
}

/// An IPv6 socket shows an IPv4 address in another form than the socket at its other end does.
fn plain(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
