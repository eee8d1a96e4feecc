//! Mounts, a network and a host name that only this thread, and all that it starts, can see.

use std::{ffi::CString, fs, io, os::fd::AsRawFd, path::Path};

use rustix::{
    mount::{self, MountFlags, MountPropagationFlags, UnmountFlags},
    thread::UnshareFlags,
};

fn leave(namespace: UnshareFlags) -> io::Result<()> {
    #[expect(unsafe_code, reason = "unshare is unsafe only for the descriptor table")]
    // SAFETY: the descriptor table stays shared.
    unsafe { rustix::thread::unshare_unsafe(namespace) }.map_err(Into::into)
}

pub fn leave_network() -> io::Result<()> {
    leave(UnshareFlags::NEWNET)
}

pub fn rename_host(name: &str) -> io::Result<()> {
    leave(UnshareFlags::NEWUTS)?;
    Ok(rustix::system::sethostname(name.as_bytes())?)
}

pub fn unshare() -> io::Result<()> {
    leave(UnshareFlags::NEWNS)?;
    Ok(mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

/// A FUSE filesystem whose server never says a word, until this is dropped.
pub struct HungMount {
    point: Box<Path>,
    _device: fs::File,
}

impl HungMount {
    /// Call [`unshare`] first.
    pub fn new(point: &Path, uid: u32) -> io::Result<Self> {
        let device = fs::File::options().read(true).write(true).open("/dev/fuse")?;
        let fd = device.as_raw_fd();
        let options = format!("fd={fd},rootmode=40000,user_id={uid},group_id={uid},allow_other");
        fs::create_dir_all(point)?;
        mount::mount("hung", point, "fuse", MountFlags::empty(), &*CString::new(options)?)?;
        Ok(Self { point: point.into(), _device: device })
    }
}

impl Drop for HungMount {
    fn drop(&mut self) {
        let _ = mount::unmount(&*self.point, UnmountFlags::DETACH);
    }
}
