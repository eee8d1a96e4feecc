//! Finds whether a socket file lies in the upper directory of an overlay filesystem.
//!
//! If a socket was bound through the overlay, a connect probe through the upper directory, which
//! really holds its file, is refused although the socket lives. So before a socket that was never seen
//! bound is called dead, the search checks that it is in no such directory.

use std::{
    collections::HashSet,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use rustix::io::{Errno, Result};

use crate::{
    evidence::process,
    sys::{
        errno,
        identity::is_root,
        mounts::{Mount, locate, parse},
    },
};

/// The upper directories of the overlays in every mount namespace that we can see.
pub struct UpperDirs {
    our_mounts: Vec<Mount>,
    /// Each directory is paired with the user in whose namespace it was seen, or with root for our own.
    /// Anyone can mount an overlay and claim any path for its upper directory. So a directory counts
    /// only for that user's sockets, unless the user is root.
    dirs: Vec<(u32, PathBuf)>,
}

impl UpperDirs {
    pub fn find(progress: &dyn Fn()) -> Result<Self> {
        let ours = MountInfo::open(std::process::id())?;
        let our_namespace = ours.first_mount_id();
        let our_mounts = ours.read_mounts()?;
        let mut dirs = Vec::new();
        for mount in &our_mounts {
            if let Some(upper) = &mount.upper {
                dirs.push((0, upper.clone()));
            }
        }
        let mut visited = HashSet::new();
        for pid in process::numbers_in("/proc")? {
            progress();
            let mountinfo = match process::through_any_thread(pid, MountInfo::open) {
                Ok(Some(mountinfo)) => mountinfo,
                Ok(None) => continue,
                // Under `hidepid=1`, an unprivileged monitor is refused root's processes, and some of
                // its own user's, such as sshd. If those were failures, no socket that was found dead
                // could ever be removed there.
                Err(error) if process::is_refused(error) && !is_root() => continue,
                Err(error) => return Err(error),
            };
            let namespace = mountinfo.first_mount_id();
            if namespace != our_namespace
                && let Some(uid) = process::uid_of(pid)
                && visited.insert((namespace, uid))
            {
                for mount in mountinfo.read_mounts()? {
                    if let Some(upper) = mount.upper {
                        dirs.push((uid, upper));
                    }
                }
            }
        }
        Ok(Self { our_mounts, dirs })
    }

    /// Whether `dir` lies in an upper directory that counts for this user. `dir` must have no
    /// symbolic link in it.
    pub fn contain(&self, dir: &Path, uid: u32) -> bool {
        let located = locate(&self.our_mounts, dir);
        for (seen_by, upper) in &self.dirs {
            if *seen_by != 0 && *seen_by != uid {
                continue;
            }
            let is_inside = match (&located, locate(&self.our_mounts, upper)) {
                (Some((device, path_on_device)), Some((upper_device, upper_path))) => {
                    upper_device == *device && path_on_device.starts_with(upper_path)
                }
                _ => may_be_under_by_name(dir, upper),
            };
            if is_inside {
                return true;
            }
        }
        false
    }
}

/// A process's open /proc/PID/mountinfo, of which only the start has been read. It can be read to its
/// end even if the process exits.
struct MountInfo {
    file: File,
    text: Vec<u8>,
}

impl MountInfo {
    fn open(thread: u32) -> Result<Self> {
        let file = match File::open(format!("/proc/{thread}/mountinfo")).map_err(errno) {
            // The thread has exited, and so is in no namespace.
            Err(Errno::INVAL) => return Err(Errno::SRCH),
            opened => opened?,
        };
        let mut text = Vec::new();
        (&file).take(16).read_to_end(&mut text).map_err(errno)?;
        Ok(Self { file, text })
    }

    /// No two namespaces share a mount, so this id tells them apart. Unlike /proc/PID/ns/mnt, it can be
    /// read without the right to trace the process.
    fn first_mount_id(&self) -> Vec<u8> {
        self.text.iter().copied().take_while(u8::is_ascii_digit).collect()
    }

    fn read_mounts(mut self) -> Result<Vec<Mount>> {
        self.file.read_to_end(&mut self.text).map_err(errno)?;
        Ok(parse(&self.text))
    }
}

/// Decides by names alone, for a path that is under none of our mounts. That is so in a chroot, and for
/// an overlay that was mounted with a relative path, since nothing records where that path began. Any
/// directory whose path ends in those names may then be the upper directory.
fn may_be_under_by_name(dir: &Path, upper: &Path) -> bool {
    let names: PathBuf = upper.iter().skip_while(|name| *name == "." || *name == "..").collect();
    dir.ancestors().any(|ancestor| ancestor.ends_with(&names))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_under_none_of_our_mounts_is_compared_by_name() {
        let uppers = UpperDirs { our_mounts: Vec::new(), dirs: vec![(0, "/srv/upper".into())] };
        assert!(uppers.contain("/srv/upper/run".as_ref(), 1000));
        assert!(!uppers.contain("/srv/other/run".as_ref(), 1000));
    }
}
