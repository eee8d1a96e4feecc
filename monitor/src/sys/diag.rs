//! sock_diag(7): which UNIX socket is bound to which file, in our own network namespace.

use std::os::fd::OwnedFd;

use rustix::{
    io::{Errno, Result},
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SHOW_NAME_AND_VFS: u32 = 1 | 2;
const ATTRIBUTE_NAME: u16 = 0;
const ATTRIBUTE_VFS: u16 = 1;
const ESTABLISHED: u8 = 1;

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

pub struct Diag(OwnedFd);

impl Diag {
    pub fn open() -> Result<Self> {
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
        net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol).map(Self)
    }

    /// Asks about one socket, or with `None` about all.
    pub fn query(&self, socket: Option<u32>, mut found: impl FnMut(Bound)) -> Result<()> {
        let dump = if socket.is_none() { libc::NLM_F_DUMP } else { 0 };
        let request = DiagRequest {
            header: NetlinkHeader {
                length: size_of::<DiagRequest>() as u32,
                kind: SOCK_DIAG_BY_FAMILY,
                flags: (libc::NLM_F_REQUEST | dump) as u16,
                sequence_and_port: [0; 2],
            },
            family: [libc::AF_UNIX as u8, 0, 0, 0],
            states: u32::MAX,
            inode: socket.unwrap_or(0),
            show: SHOW_NAME_AND_VFS,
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
fn read_reply(mut reply: &[u8], found: &mut impl FnMut(Bound)) -> Result<bool> {
    while let Ok((header, _)) = NetlinkHeader::read_from_prefix(reply) {
        let body = take(&mut reply, size_of::<NetlinkHeader>(), header.length as usize);
        let body = body.ok_or(Errno::BADMSG)?;
        if header.kind != SOCK_DIAG_BY_FAMILY {
            return match i32::read_from_prefix(body) {
                Ok((code @ -4095..0, _)) => Err(Errno::from_raw_os_error(-code)),
                _ => Ok(true),
            };
        }
        parse(body).map(&mut *found);
    }
    Ok(false)
}

/// Splits off one aligned netlink item, and returns what follows its header.
fn take<'a>(bytes: &mut &'a [u8], header: usize, length: usize) -> Option<&'a [u8]> {
    let body = bytes.get(header..length)?;
    *bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some(body)
}

fn parse(body: &[u8]) -> Option<Bound> {
    let (reply, mut attributes) = DiagReply::read_from_prefix(body).ok()?;
    // An accepted connection reports its listener's file.
    if reply.state == ESTABLISHED && i32::from(reply.kind) != libc::SOCK_DGRAM {
        return None;
    }
    let (mut name, mut file) = (None, None);
    while let Ok(([length, kind], _)) = <[u16; 2]>::read_from_prefix(attributes) {
        let value = take(&mut attributes, 4, length.into())?;
        match kind {
            ATTRIBUTE_NAME => name = value.split(|byte| *byte == 0).next(),
            ATTRIBUTE_VFS => file = <[u32; 2]>::read_from_bytes(value).ok(),
            _ => {}
        }
    }
    let [file_inode, device] = file?;
    let file_device = rustix::fs::makedev(device >> 20, device & 0xF_FFFF);
    Some(Bound { socket: reply.inode, file_device, file_inode, name: name?.to_vec() })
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
        (read_reply(reply, &mut |bound| found.push(bound)), found)
    }

    #[test]
    fn any_reply_gives_sockets_or_an_error() {
        let listener = [[1, 1, 10, 0].as_slice(), [7_u32, 0, 0].as_bytes()].concat();
        let name = [[7, ATTRIBUTE_NAME].as_bytes(), b"/a\0\0"].concat();
        let file = [[12, ATTRIBUTE_VFS].as_bytes(), [9_u32, 1].as_bytes()].concat();
        let socket = message(SOCK_DIAG_BY_FAMILY, &[listener, name, file].concat());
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
