//! Moves a test's thread into private namespaces, and mounts a filesystem that hangs.
//!
//! Only that thread and the processes that it starts see the mounts, the network or the host name.

use std::{ffi::CString, fs, io, os::fd::AsRawFd, path::Path};

use rustix::{
    mount::{self, MountFlags, MountPropagationFlags, UnmountFlags},
    thread::UnshareFlags,
};

fn enter_new_namespace(namespace: UnshareFlags) -> io::Result<()> {
    #[expect(unsafe_code, reason = "unshare is unsafe only for the descriptor table")]
    // SAFETY: the descriptor table stays shared.
    unsafe { rustix::thread::unshare_unsafe(namespace) }.map_err(Into::into)
}

/// Enters a new network namespace, in which even the loopback interface is down.
pub fn leave_network() -> io::Result<()> {
    enter_new_namespace(UnshareFlags::NEWNET)
}

/// Enters a new UTS namespace, and sets the host name there.
pub fn rename_host(name: &str) -> io::Result<()> {
    enter_new_namespace(UnshareFlags::NEWUTS)?;
    Ok(rustix::system::sethostname(name.as_bytes())?)
}

/// Enters a new mount namespace, from which no mount propagates to the host.
pub fn unshare() -> io::Result<()> {
    enter_new_namespace(UnshareFlags::NEWNS)?;
    Ok(mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

/// Runs `work` on a thread that has a mount namespace of its own.
pub fn in_private_namespace<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let run = || unshare().map(|()| work());
    std::thread::scope(|threads| threads.spawn(run).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// A FUSE filesystem whose server never answers, so every access hangs until this is dropped.
pub struct HungMount {
    point: Box<Path>,
    _device: fs::File,
}

impl HungMount {
    /// Mounts it at `point`, as the filesystem of `uid`. Call [`unshare`] first.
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
