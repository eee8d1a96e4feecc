//! The table of mounts, and which of them only this kernel writes to.

use std::{
    cell::RefCell,
    collections::HashMap,
    ffi::OsString,
    fs::File,
    io::Read,
    os::{fd::AsFd, unix::ffi::OsStringExt},
    path::PathBuf,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{self, AtFlags, StatxFlags},
    io::Result,
};

use super::errno;

/// By the mount's type, since `statfs` on a 9p share gives that of the host's filesystem.
const LOCAL_TYPES: &[&str] = &[
    "bcachefs", "btrfs", "devtmpfs", "ecryptfs", "erofs", "exfat", "ext2", "ext3", "ext4", "f2fs",
    "hfsplus", "jffs2", "jfs", "nilfs2", "ntfs", "ntfs3", "overlay", "ramfs", "reiserfs", "rootfs",
    "squashfs", "tmpfs", "ubifs", "vfat", "xfs", "zfs",
];

const KNOWN_LIMIT: usize = 64;

#[derive(Clone, Copy, Default)]
pub struct Filesystem {
    /// As the kernel knows it. On btrfs and overlayfs, `stat` gives another.
    pub device: u64,
    pub is_local: bool,
    /// The user, other than root, whose own program serves it. It can hang, and lie about owners.
    pub mounter: Option<u32>,
}

pub struct Mount {
    id: u64,
    pub filesystem: Filesystem,
    pub root: PathBuf,
    pub point: PathBuf,
    /// An overlay's upper directory.
    pub upper: Option<PathBuf>,
    pub freezer: Option<CgroupVersion>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum CgroupVersion {
    V1,
    V2,
}

thread_local! {
    static TABLE: RefCell<Option<(File, HashMap<u64, Filesystem>)>> = const { RefCell::new(None) };
    /// By the id that no later mount gets, which Linux has from 6.8.
    static KNOWN: RefCell<HashMap<u64, Filesystem>> = RefCell::default();
}

/// A mount that the table lacks, as after a lazy unmount, does not count as local. The
/// filesystem itself is not asked, so this cannot hang.
pub fn filesystem_of(file: impl AsFd) -> Result<Filesystem> {
    let ask = |wanted| fs::statx(&file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, wanted);
    let mount = ask(StatxFlags::from_bits_retain(libc::STATX_MNT_ID_UNIQUE))?;
    if mount.stx_mask & libc::STATX_MNT_ID_UNIQUE == 0 {
        return look_up(mount.stx_mnt_id);
    }
    KNOWN.with_borrow_mut(|known| {
        if let Some(filesystem) = known.get(&mount.stx_mnt_id) {
            return Ok(*filesystem);
        }
        let filesystem = look_up(ask(StatxFlags::empty())?.stx_mnt_id)?;
        if known.len() == KNOWN_LIMIT {
            known.clear();
        }
        known.extend(filesystem.is_local.then_some((mount.stx_mnt_id, filesystem)));
        Ok(filesystem)
    })
}

fn look_up(id: u64) -> Result<Filesystem> {
    TABLE.with_borrow_mut(|cache| {
        // A later mount can get an earlier one's id, so any change spoils the whole table.
        let is_current = |(file, _): &(File, _)| {
            poll(&mut [PollFd::new(file, PollFlags::PRI)], Some(&Timespec::default())) == Ok(0)
        };
        let table = match cache.take().filter(is_current) {
            Some(table) => table,
            None => read_table().map_err(errno)?,
        };
        Ok(cache.insert(table).1.get(&id).copied().unwrap_or_default())
    })
}

fn read_table() -> std::io::Result<(File, HashMap<u64, Filesystem>)> {
    let (mut file, mut text) = (File::open("/proc/self/mountinfo")?, Vec::new());
    file.read_to_end(&mut text)?;
    Ok((file, parse(&text).into_iter().map(|mount| (mount.id, mount.filesystem)).collect()))
}

pub fn parse(mountinfo: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let text = |index: usize| str::from_utf8(fields.get(index)?).ok();
        let (major, minor) = text(2)?.split_once(':')?;
        let separator = fields.iter().position(|field| *field == b"-")?;
        let options = fields.last()?.split(|byte| *byte == b',');
        let option = |name: &[u8]| options.clone().find_map(|option| option.strip_prefix(name));
        let kind = text(separator + 1).unwrap_or_default();
        let mounter = option(b"user_id=").and_then(|uid| str::from_utf8(uid).ok()?.parse().ok());
        Some(Mount {
            id: text(0)?.parse().ok()?,
            filesystem: Filesystem {
                device: fs::makedev(major.parse().ok()?, minor.parse().ok()?),
                is_local: LOCAL_TYPES.contains(&kind),
                mounter: mounter.filter(|uid| *uid != 0 && kind.starts_with("fuse")),
            },
            root: unescape(fields.get(3)?),
            point: unescape(fields.get(4)?),
            upper: option(b"upperdir=").map(unescape),
            freezer: match kind {
                "cgroup" => option(b"freezer").map(|_| CgroupVersion::V1),
                "cgroup2" => Some(CgroupVersion::V2),
                _ => None,
            },
        })
    };
    mountinfo.split(|byte| *byte == b'\n').filter_map(mount).collect()
}

/// mountinfo writes a space as `\040`, and so on.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        bytes.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_listed_types_are_local() {
        let is_local = |kind: &str| {
            let line = format!("36 25 0:32 / /mnt\\040a rw shared:1 - {kind} ext4 rw\n");
            super::parse(line.as_bytes())[0].filesystem.is_local
        };
        assert!(["ext4", "tmpfs", "overlay"].into_iter().all(is_local));
        assert!(!["9p", "nfs4", "fuse.ext4", "virtiofs", "wekafs"].into_iter().any(is_local));
    }

    #[test]
    fn any_table_gives_at_most_a_mount_for_each_line() {
        let table = "36 25 0:32 /r /mnt\\040a rw shared:1 - overlay o rw,upperdir=/u\\134\n\
            37 25 0:33 / /f rw - fuse.x x rw,user_id=1000\n";
        presenced_testkit::fuzz::fuzz(&[table], 5000, |table| {
            assert!(super::parse(table).len() <= table.split(|byte| *byte == b'\n').count());
        });
    }
}
