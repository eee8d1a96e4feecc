//! Tries the package as an operator would, under real systemd. The steps are in `guest/operate.sh`.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    deb,
    vm::{self, Guest, Limit, Series},
};

const SUITE: &str = "bookworm";
const PACKAGES: &str = "systemd,systemd-sysv,dbus,libpam-systemd,kmod,jq,procps,python3";

#[derive(clap::Args)]
pub struct Args {
    /// The kernel to boot
    #[arg(long, default_value = "6.1")]
    kernel: Series,

    #[command(flatten)]
    limit: Limit,
}

pub fn test(sh: &Shell, args: Args) -> Result<()> {
    let debian = debian(sh)?;
    let (tree, packages) = (deb::Tree::stage(sh)?, tempfile::tempdir()?);
    let guest = Guest::new(sh, args.kernel)?;
    for (name, version) in [("old", deb::version()), ("new", deb::version() + "+1")] {
        guest.add_file(tree.pack(&version, packages.path())?, format!("/guest/{name}.deb"))?;
    }
    guest.add_file("xtask/guest/operate.sh", "/guest/job")?;
    guest.add_file("xtask/guest/session.pl", "/guest/session")?;
    guest.add_file("xtask/guest/job.service", "/etc/systemd/system/job.service")?;
    guest
        .write("/etc/systemd/system/multi-user.target.d/job.conf", "[Unit]\nWants=job.service\n")?;
    guest.write("/etc/hostname", "guest\n")?;
    guest.boot(Some(&debian), args.limit.into())
}

/// A minimal Debian, as an initramfs archive.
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
