//! Finds out whether a process in a container can reach a file that the monitor sees on the host.
//!
//! Only the tables of mounts are read, because a walk through the container's own paths could hang, and
//! the file may be mounted anywhere there. Whatever cannot be ruled out counts as within reach.

use std::path::{Path, PathBuf};

use rustix::io::{Errno, Result};

use crate::{
    evidence::process,
    sys::mounts::{self, Mount, locate},
};

pub struct Reach {
    our_mounts: Vec<Mount>,
    /// The filesystem that has the file, and the file's path within that filesystem.
    device: u64,
    path_on_device: PathBuf,
}

impl Reach {
    /// `file` must have no symbolic link in it.
    pub fn of(file: &Path) -> Result<Self> {
        let our_mounts = mounts::parse(&process::read("thread-self", "mountinfo")?);
        let (device, path_on_device) = locate(&our_mounts, file).ok_or(Errno::NODEV)?;
        Ok(Self { our_mounts, device, path_on_device })
    }

    pub fn includes(&self, pid: u32) -> Result<bool> {
        let read = |thread| match process::read(thread, "mountinfo") {
            // The thread has exited, and so is in no namespace.
            Err(Errno::INVAL) => Err(Errno::SRCH),
            text => text,
        };
        // A process that is in the middle of its exit may have reached the file until just now.
        let Some(text) = process::through_any_thread(pid, read)? else { return Ok(true) };
        Ok(self.is_shown_by(&mounts::parse(&text)))
    }

    fn is_shown_by(&self, mounts: &[Mount]) -> bool {
        // After a `chroot`, the table leaves out the mount that the new root is in.
        if !mounts.iter().any(|mount| mount.point == Path::new("/")) {
            return true;
        }
        mounts.iter().any(|mount| {
            mount.may_show_any_file || self.is_under_overlay(mount) || self.is_in(mount, mounts)
        })
    }

    /// Whether the file is below this mount's root, and no other mount covers it there.
    fn is_in(&self, mount: &Mount, all: &[Mount]) -> bool {
        if mount.filesystem.device != self.device {
            return false;
        }
        let Ok(below_root) = self.path_on_device.strip_prefix(&mount.root) else { return false };
        let path = mount.point.join(below_root);
        let mut on_top =
            all.iter().filter(|other| other.parent == mount.id && other.id != mount.id);
        !on_top.any(|other| path.starts_with(&other.point))
    }

    /// Whether this mount is an overlay that has the file in its upper directory.
    fn is_under_overlay(&self, mount: &Mount) -> bool {
        let Some(upper) = &mount.upper else { return false };
        match locate(&self.our_mounts, upper) {
            Some((device, upper)) => {
                device == self.device && self.path_on_device.starts_with(upper)
            }
            // It was mounted by a relative path, which may have begun anywhere.
            None => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_out_of_reach_only_if_no_mount_can_lead_to_it() {
        let our_mounts = mounts::parse(b"1 0 8:1 / / rw - ext4 sda rw");
        let reach = Reach {
            device: our_mounts[0].filesystem.device,
            path_on_device: "/volumes/a/app.pid".into(),
            our_mounts,
        };
        let image = "5 4 0:9 / / rw - overlay o rw,upperdir=/layers/b\n";
        let cases = [
            (image.to_owned(), false),
            (format!("{image}6 5 8:1 /volumes/a /data rw - ext4 sda rw"), true),
            (format!("{image}6 5 8:1 /volumes/a/app.pid /run/pid rw - ext4 sda rw"), true),
            (format!("{image}6 5 8:1 /volumes/ab /data rw - ext4 sda rw"), false),
            (format!("{image}6 5 8:2 /volumes/a /data rw - ext4 sdb rw"), false),
            (format!("{image}6 5 0:7 / /data rw - fuse.bindfs x rw"), true),
            (format!("{image}6 5 0:7 / /proc/stat rw - fuse.lxcfs x rw"), false),
            ("5 4 0:9 / / rw - overlay o rw,upperdir=/volumes".to_owned(), true),
            ("5 4 8:1 / / rw - ext4 sda rw\n6 5 0:7 / /volumes rw - tmpfs t rw".to_owned(), false),
            ("6 5 0:7 / /proc rw - proc proc rw".to_owned(), true),
        ];
        for (table, expected) in cases {
            assert_eq!(reach.is_shown_by(&mounts::parse(table.as_bytes())), expected, "{table}");
        }
    }
}
