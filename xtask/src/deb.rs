//! `cargo xtask deb`: builds the Debian packages of the monitor and of `presenced-fleet`.
//!
//! It lays out each package's files in a temporary directory, and packs that with `dpkg-deb`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell::{Bash, Fish, Zsh};
use presenced::cli::Cli;
use xshell::{Shell, cmd};

use crate::{arch::Arch, cargo::Executables, depends, product};

// These files are included directly. Depending on their crates would make every task build their
// libraries, and need `protoc`.
#[path = "../../fleet/src/args.rs"]
mod fleet_args;
#[path = "../../mcp/src/args.rs"]
mod mcp_args;
#[path = "../../top/src/args.rs"]
mod top_args;

const OUTPUT: &str = "target/debian";
/// Nobody can be written to at a `.invalid` address.
const NO_ADDRESS: &str = "presenced@example.invalid";
const NO_ADDRESS_OVERRIDE: &str =
    "# It was built with no DEBEMAIL or EMAIL, so it has no maintainer to write to.
bogus-mail-host
bogus-mail-host-in-debian-changelog
";
const SCRIPTS: [&str; 3] = ["postinst", "prerm", "postrm"];

pub struct Package {
    /// The name of the package, and also of its service and that one's systemd unit.
    pub name: &'static str,
    /// The directory that holds its unit and its `debian/` directory.
    dir: &'static str,
    /// The command line of each of its programs. A program has the name of its crate.
    commands: &'static [fn() -> clap::Command],
    /// Its other files, each as a path relative to `dir` and the path at which it is installed.
    files: &'static [(&'static str, &'static str)],
}

pub const MONITOR: Package = Package {
    name: "presenced",
    dir: "packaging",
    commands: &[Cli::command, mcp_args::Args::command, top_args::Args::command],
    files: &[
        ("config.toml", "usr/share/presenced/config.toml"),
        ("user/presenced.service", "usr/lib/systemd/user/presenced.service"),
        ("alerts.yml", "usr/share/doc/presenced/examples/alerts.yml"),
        ("../examples/edit-guard.sh", "usr/share/doc/presenced/examples/edit-guard.sh"),
        ("../examples/release-task.py", "usr/share/doc/presenced/examples/release-task.py"),
        (
            "../examples/release-task@.service",
            "usr/share/doc/presenced/examples/release-task@.service",
        ),
    ],
};

pub const FLEET: Package = Package {
    name: "presenced-fleet",
    dir: "packaging/fleet",
    commands: &[fleet_args::Args::command],
    files: &[
        ("alerts.yml", "usr/share/doc/presenced-fleet/examples/alerts.yml"),
        ("default", "etc/default/presenced-fleet"),
        ("sysusers.conf", "usr/lib/sysusers.d/presenced-fleet.conf"),
    ],
};

impl Package {
    fn programs(&self) -> Vec<String> {
        self.commands.iter().map(|command| command().get_name().to_owned()).collect()
    }
}

pub fn build(sh: &Shell, arch: Arch) -> Result<()> {
    let mut packages = vec![&MONITOR];
    match product::can_build_fleet(sh) {
        Ok(()) => packages.push(&FLEET),
        Err(error) => eprintln!("Left out: {error}"),
    }
    let mut trees = Vec::new();
    for package in packages {
        trees.push(Tree::stage(sh, package, arch)?);
    }
    // An older package would also match `presenced_*.deb`.
    sh.remove_path(OUTPUT)?;
    for tree in trees {
        println!("{}", tree.pack(&version(), &sh.create_dir(OUTPUT)?)?.display());
    }
    Ok(())
}

/// Returns the workspace's version. A pre-release is written with `~`, which dpkg sorts first.
pub fn version() -> String {
    env!("CARGO_PKG_VERSION").replace('-', "~")
}

/// Returns the maintainer's name and address, from the variables that Debian's own tools read.
fn maintainer(sh: &Shell) -> String {
    let first = |names: [&str; 2]| {
        names.into_iter().filter_map(|name| sh.var(name).ok()).find(|value| !value.is_empty())
    };
    let address = first(["DEBEMAIL", "EMAIL"]).unwrap_or(NO_ADDRESS.to_owned());
    let name = first(["DEBFULLNAME", "NAME"]).unwrap_or("The presenced authors".to_owned());
    if address.ends_with('>') { address } else { format!("{name} <{address}>") }
}

/// A package's files, laid out as they are installed.
pub struct Tree<'a> {
    sh: &'a Shell,
    package: &'a Package,
    arch: Arch,
    root: tempfile::TempDir,
}

impl<'a> Tree<'a> {
    /// Builds the package's programs, and gathers all of its files.
    pub fn stage(sh: &'a Shell, package: &'a Package, arch: Arch) -> Result<Self> {
        let name = package.name;
        let dir = Path::new(package.dir);
        let tree = Self { sh, package, arch, root: tempfile::tempdir()? };
        let strip = arch.tool("strip");
        // Each is built by itself, so that the service gets no feature that only another one wants.
        for program in package.programs() {
            let installed = tree.root().join("usr/bin").join(&program);
            tree.copy(&Executables::release(sh, &program, arch)?, &installed)?;
            cmd!(sh, "{strip} --remove-section=.comment {installed}").quiet().run()?;
        }
        // Debian 12 keeps system units in /lib.
        tree.copy(
            &dir.join(format!("{name}.service")),
            format!("lib/systemd/system/{name}.service"),
        )?;
        for file in SCRIPTS {
            tree.copy(&dir.join("debian").join(file), format!("DEBIAN/{file}"))?;
        }
        let conffiles = dir.join("debian/conffiles");
        if sh.path_exists(&conffiles) {
            tree.copy(&conffiles, "DEBIAN/conffiles")?;
        }
        for (from, to) in package.files {
            tree.copy(&dir.join(from), to)?;
        }
        tree.add_command_line_help()?;
        tree.add_copyright()?;
        if maintainer(sh).contains(NO_ADDRESS) {
            sh.write_file(
                tree.root().join("usr/share/lintian/overrides").join(name),
                NO_ADDRESS_OVERRIDE,
            )?;
        }
        if name == MONITOR.name {
            tree.add_documents()?;
        }
        Ok(tree)
    }

    fn root(&self) -> &Path {
        self.root.path()
    }

    fn doc(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root().join("usr/share/doc").join(self.package.name).join(name)
    }

    fn template(&self, name: &str) -> Result<String> {
        Ok(self.sh.read_file(Path::new(self.package.dir).join("debian").join(name))?)
    }

    fn copy(&self, from: &Path, to: impl AsRef<Path>) -> Result<()> {
        let to = self.root().join(to);
        Ok(cmd!(self.sh, "install -D --mode=644 {from} {to}").quiet().run()?)
    }

    fn add_command_line_help(&self) -> Result<()> {
        let man = self.sh.create_dir(self.root().join("usr/share/man/man1"))?;
        for (name, command) in self.package.programs().iter().zip(self.package.commands) {
            clap_mangen::generate_to(command(), &man)?;
            for (shell, path) in [
                (Bash, format!("bash-completion/completions/{name}")),
                (Zsh, format!("zsh/vendor-completions/_{name}")),
                (Fish, format!("fish/vendor_completions.d/{name}.fish")),
            ] {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command(), name, &mut script);
                self.sh.write_file(self.root().join("usr/share").join(path), script)?;
            }
        }
        Ok(cmd!(self.sh, "gzip --best --no-name --recursive {man}").quiet().run()?)
    }

    /// The documents keep their relative paths, so that the links between them work.
    fn add_documents(&self) -> Result<()> {
        for page in self.sh.read_dir("docs")? {
            let page = Path::new("docs").join(page.file_name().unwrap_or_default());
            self.copy(&page, self.doc(&page))?;
        }
        for file in ["README.md", "CONTRIBUTING.md", "examples/peers.js", "examples/peers.py"] {
            self.copy(file.as_ref(), self.doc(file))?;
        }
        Ok(())
    }

    /// The programs are linked statically with their crates, so those licences are listed too.
    fn add_copyright(&self) -> Result<()> {
        let packages = self.package.programs().into_iter().map(|name| format!("--package={name}"));
        let crates = cmd!(self.sh, "cargo tree --locked {packages...} --prefix none")
            .args(["--edges", "normal,no-proc-macro", "--no-dedupe", "--format", "  {p}: {l}"])
            .read()?;
        let mut crates: Vec<_> = crates
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with("  presenced"))
            .collect();
        crates.sort_unstable();
        crates.dedup();
        let text = self
            .template("copyright")?
            .replace("@CRATES@", &crates.join("\n"))
            .replace("@MIT@", self.sh.read_file("LICENSE-MIT")?.trim_end());
        Ok(self.sh.write_file(self.doc("copyright"), text)?)
    }

    fn add_changelog(&self, version: &str) -> Result<()> {
        let sh = self.sh;
        let name = self.package.name;
        let path = self.doc("changelog");
        let when = sh.var("SOURCE_DATE_EPOCH").map(|seconds| format!("--date=@{seconds}")).ok();
        let date = cmd!(sh, "date --rfc-email --utc {when...}").read()?;
        let maintainer = maintainer(sh);
        let entry = "  * Built from source. The changes are in the project's git history.";
        let heading = format!("{name} ({version}) unstable; urgency=medium");
        sh.write_file(&path, format!("{heading}\n\n{entry}\n\n -- {maintainer}  {date}\n"))?;
        Ok(cmd!(sh, "gzip --best --no-name --force {path}").quiet().run()?)
    }

    /// Makes the package in `dir`, and returns its path.
    pub fn pack(&self, version: &str, dir: &Path) -> Result<PathBuf> {
        let sh = self.sh;
        let root = self.root();
        let name = self.package.name;
        let architecture = self.arch.to_string();
        self.add_changelog(version)?;
        let programs = sh.read_dir(root.join("usr/bin"))?;
        let control = self
            .template("control")?
            .replace("@VERSION@", version)
            .replace("@ARCHITECTURE@", &architecture)
            .replace("@MAINTAINER@", &maintainer(sh))
            .replace("@LIBRARIES@", &depends::of(sh, &programs, self.arch)?);
        let _inside = sh.push_dir(root);
        let size = cmd!(sh, "du --summarize --apparent-size -k --exclude=DEBIAN").read()?;
        sh.write_file("DEBIAN/control", control.replace("@SIZE@", size.trim_end_matches("\t.")))?;
        let sums = cmd!(sh, "find lib usr -type f -exec md5sum").args(["{}", "+"]).read()?;
        sh.write_file("DEBIAN/md5sums", sums + "\n")?;
        cmd!(sh, "chmod -R u=rwX,go=rX .").quiet().run()?;
        let scripts = SCRIPTS.map(|script| format!("DEBIAN/{script}"));
        let hooks = cmd!(sh, "find usr/share/doc -name *.sh").read()?;
        let hooks = hooks.lines();
        cmd!(sh, "chmod 755 {programs...} {scripts...} {hooks...}").quiet().run()?;
        let package = dir.join(format!("{name}_{version}_{architecture}.deb"));
        cmd!(sh, "dpkg-deb --root-owner-group --build . {package}")
            .quiet()
            .ignore_stdout()
            .run()?;
        Ok(package)
    }
}
