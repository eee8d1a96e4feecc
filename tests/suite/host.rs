//! Gives a test a private view of the host, in which /tmp, /run, /var and the homes are empty.
//!
//! Real programs and `presenced discover` can then use their default paths without touching this
//! machine's files. It is made of mount and network namespaces, which only the test's thread and
//! its children are in.

use std::{
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, symlink},
    },
    path::{Path, PathBuf},
    process::Command,
};

use presenced_testkit::{actor::Process, mounts};
use rustix::mount::mount_bind_recursive;

use crate::world::*;

/// These arguments run Chromium with no display. With no port to debug on, it would exit at once.
pub const HEADLESS: [&str; 4] =
    ["--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-port=0"];

/// Programs and `discover` use these directories by default, so each is covered with an empty
/// tmpfs.
const EMPTIED: [&str; 4] = ["/tmp", "/run", "/var", "/dev/shm"];

/// Moves this thread to a private host. That has no network but loopback, and its homes are in the
/// test's temporary directory: `home` for root, and `alice`.
pub fn private_host(world: World) -> World {
    private_host_with_user(world, "alice", ALICE)
}

/// Does the same with another user in place of `alice`, whose home has that user's name.
pub fn private_host_with_user(mut world: World, name: &str, uid: u32) -> World {
    let ip = need_program("ip");
    world.unshare_mounts();
    mounts::leave_network().unwrap_or_else(|error| skip("namespaces", error));
    Ran::of(world.program(ip).args(["link", "set", "lo", "up"])).says(0, &[]);
    let passwd = format!(
        "root:*:0:0::{}:/bin/sh\n{name}:*:{uid}:{uid}::{}:/bin/sh\nsshd:*:99:99::/nonexistent:\n",
        world.path("home").display(),
        world.shared_dir(name).display()
    );
    for (file, text) in [("passwd", &*passwd), ("shadow", ""), ("nsswitch.conf", "passwd: files")] {
        overwrite(&mut world, &Path::new("/etc").join(file), text);
    }
    // The test's directory and the build directory may be under those that are emptied. They are
    // opened first, so that they can be mounted back at their old paths.
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap().to_owned();
    let kept = [world.path(""), built].map(|dir| (File::open(&dir), dir));
    for dir in EMPTIED.map(Path::new).into_iter().filter(|dir| dir.exists()) {
        world.mount("tmpfs", "tmpfs", dir, c"mode=1777");
    }
    for (handle, dir) in kept {
        if let Ok(handle) = handle
            && !dir.exists()
        {
            fs::create_dir_all(&dir).unwrap();
            mount_bind_recursive(format!("/proc/self/fd/{}", handle.as_raw_fd()), &dir).unwrap();
            world.mounted(&dir);
        }
    }
    symlink("/run", "/var/run").and_then(|()| fs::create_dir("/run/user")).unwrap();
    fs::DirBuilder::new().mode(0o700).create("/run/user/0").unwrap();
    world
}

/// Gives a file other content, in this thread's mount namespace.
pub fn overwrite(world: &mut World, file: &Path, text: &str) {
    if file.exists() {
        let copy = world.shared_dir("overwritten").join(file.file_name().unwrap());
        fs::write(&copy, text).unwrap();
        mount_bind_recursive(&copy, file).unwrap();
        world.mounted(file);
    }
}

/// Returns a command with the environment that root would have after logging in.
pub fn logged_in(world: &World, program: &Path) -> Command {
    let mut command = world.program(program);
    let variables = std::env::vars_os().filter(|(name, _)| name == "PATH");
    command.env_clear().envs(variables).env("HOME", world.path("home"));
    command.env("XDG_RUNTIME_DIR", "/run/user/0").env("SHELL", "/bin/sh");
    command
}

/// Returns the files under /tmp and /run that have one of `parts` in their names, hidden or not.
/// The test's own directory is normally under /tmp.
pub fn files_named(parts: &[&str]) -> Vec<PathBuf> {
    let mut dirs = vec![PathBuf::from("/tmp"), "/run".into()];
    let mut found = Vec::new();
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            let path = entry.path();
            let name = entry.file_name().to_string_lossy().into_owned();
            if parts.iter().any(|part| name.contains(part)) {
                found.push(path.clone());
            }
            let is_skipped = path == built || matches!(&*name, ".cache" | "state" | "pg");
            if entry.file_type().is_ok_and(|it| it.is_dir()) && !is_skipped {
                dirs.push(path);
            }
        }
    }
    found.sort();
    found
}

/// Returns all the descendants of a process. Each is killed when it is dropped.
pub fn descendants(process: &Process) -> Vec<Process> {
    let threads =
        fs::read_dir(format!("/proc/{}/task", process.pid)).into_iter().flatten().flatten();
    let pids: String =
        threads.flat_map(|it| fs::read_to_string(it.path().join("children"))).collect();
    let children = pids.split_whitespace().flat_map(|pid| Process::try_adopt(pid.parse().unwrap()));
    children.flat_map(|child| descendants(&child).into_iter().chain([child])).collect()
}
