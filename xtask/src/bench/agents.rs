//! Measures the memory of a monitor that has the preset `agents`, and no sessions.

use std::{
    fs::{self, File},
    os::fd::AsRawFd,
    path::Path,
    time::Duration,
};

use anyhow::Result;
use presenced_testkit::{Monitor, Sandbox, mounts};
use rustix::mount::{MountFlags, mount, mount_bind};

use super::{Scores, median, usage};

const ROUNDS: usize = 5;
/// No process has this uid, so the preset finds none of the host's own agents by name.
const USER: u32 = 3_999_999;
/// By then, every thread has done its routine work at least once.
const SETTLE: Duration = Duration::from_secs(11);

pub fn measure(binary: &Path, scores: &mut Scores) -> Result<()> {
    let mut sizes = Vec::new();
    for _ in 0..ROUNDS {
        sizes.push(mounts::in_private_namespace(|| resident_mb(binary))??);
    }
    scores.at_most("Resident memory with the preset `agents`", median(&sizes), " MB", 10.0);
    Ok(())
}

fn resident_mb(binary: &Path) -> Result<f64> {
    let sandbox = Sandbox::of(binary.to_owned());
    sandbox.configure(&format!("[[registry]]\npreset = 'agents'\nusers = [{USER}]"));
    let presenced = sandbox.program(sandbox.public_binary());
    hide_real_files(&sandbox)?;
    let monitor = Monitor::launch(&sandbox, presenced, &[]).ready();
    std::thread::sleep(SETTLE);
    usage::resident_mb(&monitor)
}

/// Makes the preset's default paths lead to nothing real, in this thread's mount namespace.
fn hide_real_files(sandbox: &Sandbox) -> Result<()> {
    let root_home = sandbox.path("home");
    let user_home = sandbox.shared_dir("dev");
    let passwd = format!(
        "root:*:0:0::{}:/bin/sh\ndev:*:{USER}:{USER}::{}:/bin/sh\n",
        root_home.display(),
        user_home.display()
    );
    for (name, text) in [("passwd", &*passwd), ("nsswitch.conf", "passwd: files")] {
        fs::write(sandbox.path(name), text)?;
        mount_bind(sandbox.path(name), Path::new("/etc").join(name))?;
    }
    // The sandbox is usually under /tmp, so it is opened first, and then mounted back.
    let sandbox_root = File::open(sandbox.path(""))?;
    for dir in ["/tmp", "/run"] {
        mount("tmpfs", dir, "tmpfs", MountFlags::empty(), c"mode=1777")?;
    }
    fs::create_dir_all(sandbox.path(""))?;
    Ok(mount_bind(format!("/proc/self/fd/{}", sandbox_root.as_raw_fd()), sandbox.path(""))?)
}
