//! A client for sock_diag(7), the netlink interface through which `ss` lists sockets. It sees only the
//! UNIX sockets of our own network namespace.
//!
//! The monitor uses it to learn which socket is bound to a file, whether a socket still exists, what
//! it is connected to, and which connections wait for a listener to accept them. A socket is named by
//! its own inode number, as in `socket:[N]` in /proc/PID/fd, which is not the inode number of its file.

use std::os::fd::OwnedFd;

use rustix::{
    io::{Errno, Result},
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
// These flags say what a request asks for. They are the kernel's `UDIAG_SHOW_*`.
const SHOW_NAME: u32 = 1;
const SHOW_FILE: u32 = 2;
const SHOW_PEER: u32 = 4;
const SHOW_WAITING: u32 = 8;
const SHOW_LENGTHS: u32 = 16;
// These are the types of the attributes in a reply. They are the kernel's `UNIX_DIAG_*`.
const ATTRIBUTE_NAME: u16 = 0;
const ATTRIBUTE_FILE: u16 = 1;
const ATTRIBUTE_PEER: u16 = 2;
const ATTRIBUTE_WAITING: u16 = 3;
const ATTRIBUTE_LENGTHS: u16 = 4;
// These are a socket's states, for which UNIX sockets use TCP's numbers.
const ESTABLISHED: u8 = 1;
const LISTENING: u8 = 10;

/// The kernel's `nlmsghdr`.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct NetlinkHeader {
    length: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// A header, and then the kernel's `unix_diag_req`.
#[repr(C)]
#[derive(IntoBytes, Immutable)]
struct DiagRequest {
    header: NetlinkHeader,
    family: [u8; 4],
    states: u32,
    inode: u32,
    show: u32,
    cookie: [u32; 2],
}

/// The kernel's `unix_diag_msg`, which the attributes follow.
#[repr(C)]
#[derive(FromBytes)]
struct DiagReply {
    _family: u8,
    kind: u8,
    state: u8,
    _padding: u8,
    inode: u32,
    _cookie: [u32; 2],
}

/// A socket that was bound to a file.
pub struct Bound {
    pub socket: u32,
    pub file_device: u64,
    /// The kernel gives only the low 32 bits of the file's inode number.
    pub file_inode: u32,
    /// The path as it was given to `bind`, which may be relative.
    pub name: Vec<u8>,
}

/// A socket's file, as its inode and device. An accepted connection reports its listener's.
pub type FileNumbers = [u32; 2];

/// A listening socket, and the connections that it has not accepted yet.
pub struct Listener {
    pub socket: u32,
    pub file: FileNumbers,
    /// How many connections are waiting.
    pub length: usize,
    /// How many connections can wait. Linux allows one more than the backlog given to `listen`.
    pub capacity: usize,
}

/// What the kernel says of one socket.
struct Entry<'a> {
    reply: DiagReply,
    /// The index is the attribute's type.
    attributes: [Option<&'a [u8]>; 5],
}

/// An open netlink socket for sock_diag requests.
pub struct Diag(OwnedFd);

impl Diag {
    pub fn open() -> Result<Self> {
        let protocol = Some(netlink::SOCK_DIAG);
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)
            .map(Self)
    }

    /// Calls `found` for each socket that is bound to a file. With `Some`, it asks about only that one.
    pub fn query(&self, socket: Option<u32>, mut found: impl FnMut(Bound)) -> Result<()> {
        self.ask(socket, u32::MAX, SHOW_NAME | SHOW_FILE, |entry| {
            if let Some(bound) = entry.bound() {
                found(bound);
            }
        })
    }

    /// Whether the socket still exists. This answer is certain, whereas a listing of all sockets can
    /// skip one while others close.
    pub fn exists(&self, socket: u32) -> Result<bool> {
        let ask = |socket| self.ask(Some(socket), u32::MAX, 0, |_| ());
        match ask(socket) {
            Err(Errno::NOENT) => {
                // A kernel without `unix_diag` says ENOENT of every socket. So the answer counts only
                // if the kernel does find a socket that we have just made.
                let flags = SocketFlags::CLOEXEC;
                let own = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
                ask(rustix::fs::fstat(&own)?.st_ino as u32)?;
                Ok(false)
            }
            Err(error) => Err(error),
            Ok(()) => Ok(true),
        }
    }

    /// Returns the socket at the other end of a connection, unless that end has been closed.
    pub fn peer(&self, socket: u32) -> Result<Option<u32>> {
        let mut peer = None;
        self.ask(Some(socket), u32::MAX, SHOW_PEER, |entry| {
            peer = entry.attribute(ATTRIBUTE_PEER).and_then(|it| u32::read_from_bytes(it).ok());
        })?;
        Ok(peer.filter(|peer| *peer != 0))
    }

    /// Calls `found` for each listening socket that is bound to a file.
    pub fn listeners(&self, mut found: impl FnMut(Listener)) -> Result<()> {
        self.ask(None, 1 << LISTENING, SHOW_FILE | SHOW_LENGTHS, |entry| {
            if let Some(listener) = entry.listener() {
                found(listener);
            }
        })
    }

    /// Calls `found` with the sockets of each listener's waiting clients, oldest first. With `Some`, it
    /// asks about only that listener. A client that has closed its socket shows as 0.
    ///
    /// A listing ends in silence at a queue of more than about 8,000, which does not fit one reply. The
    /// answer about a single listener fails for a queue of more than about 1,000.
    pub fn waiting(
        &self,
        listener: Option<u32>,
        mut found: impl FnMut(u32, Vec<u32>),
    ) -> Result<()> {
        if listener.is_none() {
            // The kernel sizes its replies by the buffer of our earlier reads, and a long queue does not
            // fit its default size. So we first send a request that is refused at once, and read that.
            let _ = self.ask(Some(0), 0, 0, |_| ());
        }
        self.ask(listener, 1 << LISTENING, SHOW_WAITING, |entry| {
            if let Some(clients) = entry.waiting() {
                found(entry.reply.inode, clients);
            }
        })
    }

    /// Calls `found` for each accepted connection, with its listener's file and the server's socket.
    pub fn accepted(&self, mut found: impl FnMut(FileNumbers, u32)) -> Result<()> {
        self.ask(None, 1 << ESTABLISHED, SHOW_FILE, |entry| {
            if let Some(file) = entry.file() {
                found(file, entry.reply.inode);
            }
        })
    }

    /// Sends one request, about one socket or about all, and calls `found` for each socket in the reply.
    /// `states` has a bit for each state that is wanted, and `show` has `SHOW_*` flags.
    fn ask(
        &self,
        socket: Option<u32>,
        states: u32,
        show: u32,
        mut found: impl FnMut(Entry),
    ) -> Result<()> {
        let dump = if socket.is_none() { libc::NLM_F_DUMP } else { 0 };
        let request = DiagRequest {
            header: NetlinkHeader {
                length: size_of::<DiagRequest>() as u32,
                kind: SOCK_DIAG_BY_FAMILY,
                flags: (libc::NLM_F_REQUEST | dump) as u16,
                sequence_and_port: [0; 2],
            },
            family: [libc::AF_UNIX as u8, 0, 0, 0],
            states,
            inode: socket.unwrap_or(0),
            show,
            cookie: [u32::MAX; 2],
        };
        net::send(&self.0, request.as_bytes(), SendFlags::empty())?;
        let mut buffer = vec![0; 32 * 1024];
        loop {
            let (received, _) = net::recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
            let is_last = read_reply(&buffer[..received], &mut found)?;
            // The reply about a single socket is one datagram, with no end marker.
            if is_last || socket.is_some() {
                return Ok(());
            }
        }
    }
}

/// Parses one datagram of a reply, and returns whether it was the last.
fn read_reply(mut reply: &[u8], found: &mut impl FnMut(Entry)) -> Result<bool> {
    while let Ok((header, _)) = NetlinkHeader::read_from_prefix(reply) {
        let body = take(&mut reply, size_of::<NetlinkHeader>(), header.length as usize);
        let body = body.ok_or(Errno::BADMSG)?;
        if header.kind != SOCK_DIAG_BY_FAMILY {
            // This is the end marker or an error. Either begins with 0, or with a negated errno.
            return match i32::read_from_prefix(body) {
                Ok((code @ -4095..0, _)) => Err(Errno::from_raw_os_error(-code)),
                _ => Ok(true),
            };
        }
        if let Some(entry) = Entry::parse(body) {
            found(entry);
        }
    }
    Ok(false)
}

/// Takes one message or attribute of `length` bytes, and its padding, off the front of `bytes`. Returns
/// the part after its `header` bytes.
fn take<'a>(bytes: &mut &'a [u8], header: usize, length: usize) -> Option<&'a [u8]> {
    let body = bytes.get(header..length)?;
    *bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some(body)
}

impl<'a> Entry<'a> {
    fn parse(body: &'a [u8]) -> Option<Self> {
        let (reply, mut rest) = DiagReply::read_from_prefix(body).ok()?;
        let mut attributes = [None; 5];
        while let Ok(([length, kind], _)) = <[u16; 2]>::read_from_prefix(rest) {
            let value = take(&mut rest, 4, length.into())?;
            if let Some(slot) = attributes.get_mut(usize::from(kind)) {
                *slot = Some(value);
            }
        }
        Some(Self { reply, attributes })
    }

    fn attribute(&self, kind: u16) -> Option<&'a [u8]> {
        self.attributes[usize::from(kind)]
    }

    fn file(&self) -> Option<FileNumbers> {
        FileNumbers::read_from_bytes(self.attribute(ATTRIBUTE_FILE)?).ok()
    }

    fn bound(&self) -> Option<Bound> {
        let DiagReply { state, kind, inode: socket, .. } = self.reply;
        // An accepted connection reports its listener's file, but is not what is bound to it.
        if state == ESTABLISHED && i32::from(kind) != libc::SOCK_DGRAM {
            return None;
        }
        let [file_inode, device] = self.file()?;
        // Inside the kernel, a device's minor number is its low 20 bits.
        let file_device = rustix::fs::makedev(device >> 20, device & 0xF_FFFF);
        let name = self.attribute(ATTRIBUTE_NAME)?.split(|byte| *byte == 0).next()?.to_vec();
        Some(Bound { socket, file_device, file_inode, name })
    }

    fn waiting(&self) -> Option<Vec<u32>> {
        let (clients, _) = self.attribute(ATTRIBUTE_WAITING)?.as_chunks();
        Some(clients.iter().copied().map(u32::from_ne_bytes).collect())
    }

    fn listener(&self) -> Option<Listener> {
        let [length, backlog] =
            <[u32; 2]>::read_from_bytes(self.attribute(ATTRIBUTE_LENGTHS)?).ok()?;
        Some(Listener {
            socket: self.reply.inode,
            file: self.file()?,
            length: length as usize,
            capacity: (backlog as usize).saturating_add(1),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(kind: u16, body: &[u8]) -> Vec<u8> {
        let length = (size_of::<NetlinkHeader>() + body.len()) as u32;
        [NetlinkHeader { length, kind, flags: 0, sequence_and_port: [0; 2] }.as_bytes(), body]
            .concat()
    }

    fn read(reply: &[u8]) -> (Result<bool>, Vec<Bound>) {
        let mut found = Vec::new();
        let mut each = |entry: Entry| {
            assert!(entry.listener().is_none_or(|listener| listener.capacity > 0));
            assert!(entry.waiting().is_none_or(|clients| clients.len() < reply.len()));
            if let Some(bound) = entry.bound() {
                found.push(bound);
            }
        };
        (read_reply(reply, &mut each), found)
    }

    #[test]
    fn any_reply_gives_sockets_or_an_error() {
        let listener = [[1, 1, 10, 0].as_slice(), [7_u32, 0, 0].as_bytes()].concat();
        let name = [[7, ATTRIBUTE_NAME].as_bytes(), b"/a\0\0"].concat();
        let file = [[12, ATTRIBUTE_FILE].as_bytes(), [9_u32, 1].as_bytes()].concat();
        let waiting = [[12, ATTRIBUTE_WAITING].as_bytes(), [0_u32, 8].as_bytes()].concat();
        let lengths = [[12, ATTRIBUTE_LENGTHS].as_bytes(), [2_u32, 5].as_bytes()].concat();
        let socket =
            message(SOCK_DIAG_BY_FAMILY, &[listener, name, file, waiting, lengths].concat());
        let dump = [socket, message(libc::NLMSG_DONE as u16, &[0; 4])].concat();
        let refusal = message(libc::NLMSG_ERROR as u16, (-libc::ENOENT).as_bytes());
        let (is_last, found) = read(&dump);
        assert_eq!((is_last, found[0].socket, found[0].file_inode), (Ok(true), 7, 9));
        assert_eq!((&*found[0].name, read(&refusal).0), (&b"/a"[..], Err(Errno::NOENT)));
        presenced_testkit::fuzz::fuzz(&[dump, refusal], 20_000, |reply| {
            assert!(read(reply).1.iter().all(|bound| !bound.name.contains(&0)));
        });
    }
}
