//! Reads the table of mounts, /proc/PID/mountinfo, and tells which filesystem an open file is on.
//!
//! The monitor mostly needs to know whether a filesystem is local. On any other, a file's owner may be
//! running on another host, and any access may hang.

use std::{
    cell::RefCell,
    collections::HashMap,
    ffi::OsString,
    fs::File,
    io::Read,
    os::{fd::AsFd, unix::ffi::OsStringExt},
    path::{Path, PathBuf},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{self, AtFlags, StatxFlags},
    io::Result,
};

use super::errno;

/// These are the filesystems that only this kernel writes to. They are known by the type in the table of
/// mounts, because `statfs` on a 9p share gives the type of the filesystem behind it.
const LOCAL_TYPES: &[&str] = &[
    "bcachefs", "btrfs", "devtmpfs", "ecryptfs", "erofs", "exfat", "ext2", "ext3", "ext4", "f2fs",
    "hfsplus", "jffs2", "jfs", "nilfs2", "ntfs", "ntfs3", "overlay", "ramfs", "reiserfs", "rootfs",
    "squashfs", "tmpfs", "ubifs", "vfat", "xfs", "zfs",
];

/// The cache by unique id is emptied when it has this many mounts.
const CACHE_LIMIT: usize = 64;

#[derive(Clone, Copy, Default)]
pub struct Filesystem {
    /// The device number that the kernel uses inside. On btrfs and overlayfs, `stat` gives another.
    pub device: u64,
    pub is_local: bool,
    /// For a FUSE filesystem that a user other than root has mounted, this is that user. Their program
    /// serves it, so it can hang, and can lie about who owns a file.
    pub mounter: Option<u32>,
}

/// One line of the table of mounts.
pub struct Mount {
    pub id: u64,
    /// The id of the mount that this one is on top of.
    pub parent: u64,
    pub filesystem: Filesystem,
    /// A program serves it through FUSE, and may pass on the files of any other filesystem.
    pub may_show_any_file: bool,
    /// The directory of the filesystem that appears at the mount point.
    pub root: PathBuf,
    pub point: PathBuf,
    /// For an overlay, this is its upper directory.
    pub upper: Option<PathBuf>,
    /// For a cgroup hierarchy that can freeze processes, this is its version.
    pub freezer: Option<CgroupVersion>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum CgroupVersion {
    V1,
    V2,
}

/// A thread's copy of the table of mounts.
struct MountTable {
    /// The file is kept open, because polling it tells whether any mount has changed since.
    mountinfo: File,
    by_mount_id: HashMap<u64, Filesystem>,
}

thread_local! {
    static TABLE: RefCell<Option<MountTable>> = const { RefCell::new(None) };
    /// From Linux 6.8, a mount also has an id that is never reused. What is cached by that id cannot go
    /// stale, so it spares the check of `TABLE`.
    static BY_UNIQUE_ID: RefCell<HashMap<u64, Filesystem>> = RefCell::default();
}

/// Returns the filesystem that `file` is on. The filesystem itself is not asked, so this cannot hang.
/// A mount that the table lacks, as after a lazy unmount, does not count as local.
pub fn filesystem_of(file: impl AsFd) -> Result<Filesystem> {
    let statx =
        |wanted| fs::statx(&file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, wanted);
    let status = statx(StatxFlags::from_bits_retain(libc::STATX_MNT_ID_UNIQUE))?;
    let has_unique_id = status.stx_mask & libc::STATX_MNT_ID_UNIQUE != 0;
    if !has_unique_id {
        return look_up(status.stx_mnt_id);
    }
    let unique_id = status.stx_mnt_id;
    BY_UNIQUE_ID.with_borrow_mut(|cache| {
        if let Some(filesystem) = cache.get(&unique_id) {
            return Ok(*filesystem);
        }
        // The table has only the old kind of id, which takes a second call.
        let filesystem = look_up(statx(StatxFlags::empty())?.stx_mnt_id)?;
        if cache.len() == CACHE_LIMIT {
            cache.clear();
        }
        // "Not local" is not cached, since it may only mean that the table lacked the mount.
        if filesystem.is_local {
            cache.insert(unique_id, filesystem);
        }
        Ok(filesystem)
    })
}

fn look_up(mount_id: u64) -> Result<Filesystem> {
    TABLE.with_borrow_mut(|cached| {
        // A later mount can get an earlier one's id, so after any change the whole table is read again.
        let table = match cached.take() {
            Some(table) if table.is_current() => table,
            _ => MountTable::read().map_err(errno)?,
        };
        let filesystem = table.by_mount_id.get(&mount_id).copied().unwrap_or_default();
        *cached = Some(table);
        Ok(filesystem)
    })
}

impl MountTable {
    fn read() -> std::io::Result<Self> {
        let mut mountinfo = File::open("/proc/self/mountinfo")?;
        let mut text = Vec::new();
        mountinfo.read_to_end(&mut text)?;
        let mounts = parse(&text);
        let by_mount_id = mounts.into_iter().map(|mount| (mount.id, mount.filesystem)).collect();
        Ok(Self { mountinfo, by_mount_id })
    }

    fn is_current(&self) -> bool {
        let mut changed = [PollFd::new(&self.mountinfo, PollFlags::PRI)];
        poll(&mut changed, Some(&Timespec::default())) == Ok(0)
    }
}

/// Parses the text of a mountinfo file. A line that makes no sense is left out.
pub fn parse(mountinfo: &[u8]) -> Vec<Mount> {
    mountinfo.split(|byte| *byte == b'\n').filter_map(parse_line).collect()
}

/// Returns the device of the filesystem that holds `path`, and the path within that filesystem. These
/// are the same through any bind mount. `path` must have no symbolic link in it.
pub fn locate(mounts: &[Mount], path: &Path) -> Option<(u64, PathBuf)> {
    let above = mounts.iter().filter(|mount| path.starts_with(&mount.point));
    let mount = above.max_by_key(|mount| mount.point.as_os_str().len())?;
    Some((mount.filesystem.device, mount.root.join(path.strip_prefix(&mount.point).ok()?)))
}

/// A line reads `ID PARENT MAJOR:MINOR ROOT POINT OPTIONS [TAG]... - TYPE SOURCE FS-OPTIONS`.
fn parse_line(line: &[u8]) -> Option<Mount> {
    let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
    let text = |index: usize| str::from_utf8(fields.get(index)?).ok();
    let (major, minor) = text(2)?.split_once(':')?;
    let separator = fields.iter().position(|field| *field == b"-")?;
    let kind = text(separator + 1).unwrap_or_default();
    let options = fields.last()?.split(|byte| *byte == b',');
    let option = |name: &[u8]| options.clone().find_map(|option| option.strip_prefix(name));
    let user_id = option(b"user_id=").and_then(|uid| str::from_utf8(uid).ok()?.parse().ok());
    let is_users_fuse = kind.starts_with("fuse") && user_id != Some(0);
    Some(Mount {
        id: text(0)?.parse().ok()?,
        parent: text(1)?.parse().ok()?,
        // lxcfs is in many containers, and serves only files of /proc and /sys.
        may_show_any_file: matches!(kind.split('.').next(), Some("fuse")) && kind != "fuse.lxcfs",
        filesystem: Filesystem {
            device: fs::makedev(major.parse().ok()?, minor.parse().ok()?),
            is_local: LOCAL_TYPES.contains(&kind),
            mounter: if is_users_fuse { user_id } else { None },
        },
        root: unescape(fields.get(3)?),
        point: unescape(fields.get(4)?),
        upper: option(b"upperdir=").map(unescape),
        freezer: match kind {
            "cgroup" if option(b"freezer").is_some() => Some(CgroupVersion::V1),
            "cgroup2" => Some(CgroupVersion::V2),
            _ => None,
        },
    })
}

/// Decodes a path in mountinfo, which writes a space as `\040`, and some other bytes likewise.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        if let Ok(byte) = u8::from_str_radix(&String::from_utf8_lossy(digits), 8) {
            bytes.push(byte);
        }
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
