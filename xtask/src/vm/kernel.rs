//! Debian's kernels, unpacked but never installed.

use std::{collections::BTreeMap, fmt, fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::CACHE;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Series {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

impl Series {
    /// The cloud kernels are smaller but have no 9p, so one guest boots the generic kernel.
    pub fn has_9p(self) -> bool {
        matches!(self, Self::V6_1)
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        })
    }
}

pub struct Kernel {
    /// As `uname -r` prints it.
    pub release: String,
    pub has_9p: bool,
    dir: PathBuf,
}

impl Kernel {
    /// The newest of the series that apt knows.
    pub fn fetch(sh: &Shell, series: Series) -> Result<Self> {
        let prefix = format!("linux-image-{series}.");
        let names = cmd!(sh, "apt-cache pkgnames {prefix}").read()?;
        let is_wanted = |name: &&str| match name.strip_suffix("-amd64-unsigned") {
            // The generic kernel has no flavour after its version.
            Some(stem) if series.has_9p() => stem.ends_with(|c: char| c.is_ascii_digit()),
            stem => stem.is_some_and(|stem| stem.ends_with("-cloud")),
        };
        let package = names
            .lines()
            .filter(is_wanted)
            .max_by_key(|name| numbers(name))
            .with_context(|| {
                format!("apt knows no {prefix}*: it needs Debian 12's sources and `apt-get update`")
            })?;
        let release = package.trim_start_matches("linux-image-").trim_end_matches("-unsigned");
        let cache = sh.create_dir(CACHE)?;
        let dir = cache.join(release);
        if !dir.exists() {
            let download = tempfile::tempdir_in(&cache)?;
            let _inside = sh.push_dir(download.path());
            cmd!(sh, "apt-get download -qq {package}").run()?;
            let deb = sh.read_dir(".")?;
            cmd!(sh, "dpkg-deb --extract {deb...} tree").quiet().run()?;
            fs::rename(download.path().join("tree"), &dir)?;
        }
        Ok(Self { release: release.to_owned(), has_9p: series.has_9p(), dir })
    }

    pub fn image(&self) -> PathBuf {
        self.dir.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// These modules and those they depend on, uncompressed. Built-in ones are left out.
    pub fn modules(&self, sh: &Shell, names: &[&str]) -> Result<BTreeMap<String, Vec<u8>>> {
        let dir = self.dir.join("lib/modules").join(&self.release);
        let loadable = sh.read_file(dir.join("modules.order"))?;
        let built_in = sh.read_file(dir.join("modules.builtin"))?;
        let mut wanted: Vec<_> = names.iter().map(ToString::to_string).collect();
        let mut modules = BTreeMap::new();
        while let Some(name) = wanted.pop() {
            let is_it = |line: &&str| line.ends_with(&format!("/{name}.ko"));
            let Some(path) = loadable.lines().find(is_it).map(|line| dir.join(line)) else {
                ensure!(built_in.lines().any(|line| is_it(&line)), "no module is named {name}");
                continue;
            };
            let compressed = path.with_added_extension("xz");
            let module = match compressed.exists() {
                true => cmd!(sh, "xz --decompress --stdout {compressed}").output()?.stdout,
                false => sh.read_binary_file(path)?,
            };
            wanted.extend(dependencies(&module));
            modules.insert(name, module);
        }
        Ok(modules)
    }
}

/// Orders `6.1.0-9` before `6.1.0-10`.
fn numbers(name: &str) -> Vec<u32> {
    name.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

/// The package has no modules.dep, but each module's `.modinfo` strings name what it needs.
fn dependencies(module: &[u8]) -> Vec<String> {
    let list = module.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends="));
    let list = String::from_utf8_lossy(list.unwrap_or_default());
    list.split_terminator(',').map(str::to_owned).collect()
}
