//! sock_diag(7): the UNIX sockets of our own network namespace, with their files and their queues.

use std::os::fd::OwnedFd;

use rustix::{
    io::{Errno, Result},
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SHOW_NAME: u32 = 1;
const SHOW_FILE: u32 = 2;
const SHOW_WAITING: u32 = 8;
const SHOW_LENGTHS: u32 = 16;
const ATTRIBUTE_NAME: u16 = 0;
const ATTRIBUTE_FILE: u16 = 1;
const ATTRIBUTE_WAITING: u16 = 3;
const ATTRIBUTE_LENGTHS: u16 = 4;
const ESTABLISHED: u8 = 1;
const LISTENING: u8 = 10;

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct NetlinkHeader {
    length: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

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
    /// The low 32 bits only.
    pub file_inode: u32,
    /// As it was given to `bind`.
    pub name: Vec<u8>,
}

/// A socket's file, as its inode and device. An accepted connection reports its listener's.
pub type FileNumbers = [u32; 2];

pub struct Listener {
    pub socket: u32,
    pub file: FileNumbers,
    /// The clients' sockets, oldest first. One that has been closed is 0.
    pub waiting: Vec<u32>,
    pub capacity: usize,
}

/// What the kernel says of one socket.
struct Entry<'a> {
    reply: DiagReply,
    /// By their type.
    attributes: [Option<&'a [u8]>; 5],
}

pub struct Diag(OwnedFd);

impl Diag {
    pub fn open() -> Result<Self> {
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
        net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol).map(Self)
    }

    /// Asks about one socket, or with `None` about all.
    pub fn query(&self, socket: Option<u32>, mut found: impl FnMut(Bound)) -> Result<()> {
        let each = |entry: Entry| entry.bound().into_iter().for_each(&mut found);
        self.ask(socket, u32::MAX, SHOW_NAME | SHOW_FILE, each)
    }

    /// Unlike a dump, which can skip a socket while others close, this is proof.
    pub fn exists(&self, socket: u32) -> Result<bool> {
        let ask = |socket| self.ask(Some(socket), u32::MAX, 0, |_| ());
        match ask(socket) {
            Err(Errno::NOENT) => {
                // A kernel without `unix_diag` says the same of every socket.
                let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
                let own = net::socket_with(family, SocketType::STREAM, flags, None)?;
                ask(rustix::fs::fstat(&own)?.st_ino as u32).map(|()| false)
            }
            other => other.map(|()| true),
        }
    }

    pub fn listeners(&self, mut found: impl FnMut(Listener)) -> Result<()> {
        // The kernel sizes its replies by earlier reads, and a full queue needs more than the
        // default. This is refused at once, which makes for such a read.
        let _ = self.ask(Some(0), 0, 0, |_| ());
        let each = |entry: Entry| entry.listener().into_iter().for_each(&mut found);
        self.ask(None, 1 << LISTENING, SHOW_FILE | SHOW_WAITING | SHOW_LENGTHS, each)
    }

    /// The server's end of each accepted connection.
    pub fn accepted(&self, mut found: impl FnMut(FileNumbers, u32)) -> Result<()> {
        self.ask(None, 1 << ESTABLISHED, SHOW_FILE, |entry| {
            entry.file().into_iter().for_each(|file| found(file, entry.reply.inode));
        })
    }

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
            if read_reply(&buffer[..received], &mut found)? || socket.is_some() {
                return Ok(());
            }
        }
    }
}

/// Returns whether it was the last.
fn read_reply(mut reply: &[u8], found: &mut impl FnMut(Entry)) -> Result<bool> {
    while let Ok((header, _)) = NetlinkHeader::read_from_prefix(reply) {
        let body = take(&mut reply, size_of::<NetlinkHeader>(), header.length as usize);
        let body = body.ok_or(Errno::BADMSG)?;
        if header.kind != SOCK_DIAG_BY_FAMILY {
            return match i32::read_from_prefix(body) {
                Ok((code @ -4095..0, _)) => Err(Errno::from_raw_os_error(-code)),
                _ => Ok(true),
            };
        }
        Entry::parse(body).map(&mut *found);
    }
    Ok(false)
}

/// Splits off one aligned netlink item, and returns what follows its header.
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
            attributes.get_mut(usize::from(kind)).into_iter().for_each(|slot| *slot = Some(value));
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
        if state == ESTABLISHED && i32::from(kind) != libc::SOCK_DGRAM {
            return None;
        }
        let [file_inode, device] = self.file()?;
        let file_device = rustix::fs::makedev(device >> 20, device & 0xF_FFFF);
        let name = self.attribute(ATTRIBUTE_NAME)?.split(|byte| *byte == 0).next()?.to_vec();
        Some(Bound { socket, file_device, file_inode, name })
    }

    fn listener(&self) -> Option<Listener> {
        let [_, backlog] = <[u32; 2]>::read_from_bytes(self.attribute(ATTRIBUTE_LENGTHS)?).ok()?;
        let (clients, _) = self.attribute(ATTRIBUTE_WAITING)?.as_chunks();
        Some(Listener {
            socket: self.reply.inode,
            file: self.file()?,
            waiting: clients.iter().copied().map(u32::from_ne_bytes).collect(),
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
            assert!(entry.listener().is_none_or(|listener| listener.waiting.len() < reply.len()));
            found.extend(entry.bound());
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
