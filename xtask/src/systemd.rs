//! `cargo xtask systemd-test`: tries the packages as an operator would, under systemd in a QEMU guest.
//!
//! This file prepares and boots the guest. The steps themselves are shell scripts in `xtask/guest`.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    arch::Arch,
    deb,
    vm::{self, Apt, Guest, Limit, SUITE, Series},
};

const SCRIPTS: [&str; 3] = ["operate", "upgrade", "fleet"];
/// The commits of the releases, from each of which the upgrade is tested.
const RELEASES: [&str; 2] = ["6d5b96f", "c2a8859"];
const PACKAGES: &str =
    "systemd,systemd-sysv,dbus,libpam-systemd,kmod,jq,procps,python3,adduser,pipexec";

#[derive(clap::Args)]
pub struct Args {
    /// The kernel to boot
    #[arg(long, default_value = "6.1")]
    kernel: Series,

    #[command(flatten)]
    limit: Limit,

    /// The scripts to run, in this order
    #[arg(default_values = SCRIPTS, value_parser = SCRIPTS)]
    scripts: Vec<String>,
}

pub fn test(sh: &Shell, args: Args) -> Result<()> {
    let debian = debian(sh)?;
    let guest = Guest::new(sh, args.kernel, Arch::NATIVE)?;
    let scratch = tempfile::tempdir()?;
    let runs = |script: &str| args.scripts.iter().any(|chosen| chosen == script);
    let mut packages = vec![&deb::MONITOR];
    if runs("fleet") {
        packages.push(&deb::FLEET);
    }
    for package in packages {
        let tree = deb::Tree::stage(sh, package, Arch::NATIVE)?;
        for (dir, version) in [("/guest", deb::version()), ("/guest/next", deb::version() + "+1")] {
            let packed = tree.pack(&version, scratch.path())?;
            guest.add_file(packed, format!("{dir}/{}.deb", package.name))?;
        }
    }
    if runs("fleet") {
        let etcd = Apt::new(sh, SUITE, Arch::NATIVE)?.download("etcd-server")?;
        guest.add_file(etcd, "/guest/etcd-server.deb")?;
    }
    if runs("upgrade") {
        for commit in RELEASES {
            guest
                .add_file(released_package(sh, commit)?, format!("/guest/released/{commit}.deb"))?;
        }
    }
    for script in args.scripts.iter().map(String::as_str).chain(["helpers"]) {
        guest.add_file(format!("xtask/guest/{script}.sh"), format!("/guest/{script}.sh"))?;
    }
    let job: Vec<_> = args.scripts.iter().map(|script| format!("sh /guest/{script}.sh")).collect();
    guest.write("/guest/job", &job.join(" && "))?;
    guest.add_file("xtask/guest/session.pl", "/guest/session")?;
    guest.add_file("xtask/guest/job.service", "/etc/systemd/system/job.service")?;
    guest
        .write("/etc/systemd/system/multi-user.target.d/job.conf", "[Unit]\nWants=job.service\n")?;
    guest.write("/etc/hostname", "guest\n")?;
    guest.write("/etc/hosts", "127.0.0.1 localhost guest\n")?;
    guest.boot(Some(&debian), args.limit.into())
}

/// Returns a release's package of the monitor, as that commit's own `cargo xtask deb` builds it.
fn released_package(sh: &Shell, commit: &str) -> Result<PathBuf> {
    let package = sh.create_dir(vm::CACHE)?.join(format!("presenced-{commit}.deb"));
    if !package.exists() {
        let source = tempfile::tempdir()?;
        let archive = cmd!(sh, "git archive {commit}").output()?.stdout;
        let _inside = sh.push_dir(source.path());
        cmd!(sh, "tar --extract").stdin(archive).quiet().run()?;
        let built = cmd!(sh, "cargo xtask deb").env_remove("CARGO_TARGET_DIR").read()?;
        let monitors = built.lines().find(|path| path.contains("/presenced_"));
        sh.copy_file(monitors.context("that release built no package")?, &package)?;
    }
    Ok(package)
}

/// Returns an initramfs archive of a minimal Debian, which it makes the first time.
fn debian(sh: &Shell) -> Result<PathBuf> {
    let cache = sh.create_dir(vm::CACHE)?;
    let contents = BuildHasherDefault::<DefaultHasher>::default().hash_one(PACKAGES);
    let archive = cache.join(format!("{SUITE}-{contents:x}.cpio"));
    if !archive.exists() {
        ensure!(rustix::process::geteuid().is_root(), "debootstrap needs root");
        let scratch = tempfile::tempdir_in(&cache)?;
        let root = scratch.path().join("root");
        cmd!(sh, "debootstrap --variant=minbase --include={PACKAGES} {SUITE} {root}").run()?;
        for unused in ["var/cache/apt", "var/lib/apt/lists", "usr/share/locale"] {
            sh.remove_path(root.join(unused))?;
        }
        vm::archive(sh, &root, &archive, &[])?;
    }
    Ok(archive)
}
