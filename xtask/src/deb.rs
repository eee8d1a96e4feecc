//! The Debian package.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell::{Bash, Fish, Zsh};
use presenced::cli::Cli;
use xshell::{Shell, cmd};

use crate::vm::Executables;

const OUTPUT: &str = "target/debian";
const DOC: &str = "usr/share/doc/presenced";

/// From packaging/ to the package. Debian 12 keeps system units in /lib.
const FILES: [(&str, &str); 10] = [
    ("config.toml", "etc/presenced/config.toml"),
    ("presenced.service", "lib/systemd/system/presenced.service"),
    ("user/presenced.service", "usr/lib/systemd/user/presenced.service"),
    ("alerts.yml", "usr/share/doc/presenced/examples/alerts.yml"),
    ("../examples/release-task.py", "usr/share/doc/presenced/examples/release-task.py"),
    ("../examples/release-task@.service", "usr/share/doc/presenced/examples/release-task@.service"),
    ("debian/conffiles", "DEBIAN/conffiles"),
    ("debian/postinst", "DEBIAN/postinst"),
    ("debian/prerm", "DEBIAN/prerm"),
    ("debian/postrm", "DEBIAN/postrm"),
];

pub fn build(sh: &Shell) -> Result<()> {
    let tree = Tree::stage(sh)?;
    // An older package would also match `presenced_*.deb`.
    sh.remove_path(OUTPUT)?;
    println!("{}", tree.pack(&version(), &sh.create_dir(OUTPUT)?)?.display());
    Ok(())
}

/// The workspace's version. To dpkg, it is `~` that sorts a pre-release first.
pub fn version() -> String {
    env!("CARGO_PKG_VERSION").replace('-', "~")
}

/// The package's files, laid out as they are installed.
pub struct Tree<'a> {
    sh: &'a Shell,
    scratch: tempfile::TempDir,
}

impl<'a> Tree<'a> {
    pub fn stage(sh: &'a Shell) -> Result<Self> {
        let built = Executables::build(sh, "build --package presenced")?;
        let tree = Self { sh, scratch: tempfile::tempdir()? };
        tree.copy(built.get("presenced")?, "usr/bin/presenced")?;
        for (from, to) in FILES {
            tree.copy(&Path::new("packaging").join(from), to)?;
        }
        tree.add_command_line_help()?;
        tree.add_documents()?;
        tree.add_copyright()?;
        Ok(tree)
    }

    fn root(&self) -> PathBuf {
        self.scratch.path().join("debian/presenced")
    }

    fn copy(&self, from: &Path, to: impl AsRef<Path>) -> Result<()> {
        let to = self.root().join(to);
        Ok(cmd!(self.sh, "install -D --mode=644 {from} {to}").quiet().run()?)
    }

    fn add_command_line_help(&self) -> Result<()> {
        let man = self.sh.create_dir(self.root().join("usr/share/man/man1"))?;
        clap_mangen::generate_to(Cli::command(), &man)?;
        cmd!(self.sh, "gzip --best --no-name --recursive {man}").quiet().run()?;
        for (shell, path) in [
            (Bash, "usr/share/bash-completion/completions/presenced"),
            (Zsh, "usr/share/zsh/vendor-completions/_presenced"),
            (Fish, "usr/share/fish/vendor_completions.d/presenced.fish"),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "presenced", &mut script);
            self.sh.write_file(self.root().join(path), script)?;
        }
        Ok(())
    }

    /// They keep their places, so that the links between them work.
    fn add_documents(&self) -> Result<()> {
        let pages = self.sh.read_dir("docs").unwrap_or_default();
        let pages = pages.iter().filter_map(|page| Some(Path::new("docs").join(page.file_name()?)));
        for page in pages.chain(["README.md".into()]) {
            if page.extension().is_some_and(|kind| kind == "md") && self.sh.path_exists(&page) {
                self.copy(&page, Path::new(DOC).join(&page))?;
            }
        }
        Ok(())
    }

    /// The binary is linked statically with its crates, so their licences are listed too.
    fn add_copyright(&self) -> Result<()> {
        let crates = cmd!(self.sh, "cargo tree --locked --package presenced --prefix none")
            .args(["--edges", "normal,no-proc-macro", "--no-dedupe", "--format", "  {p}: {l}"])
            .read()?;
        let mut crates: Vec<_> = crates.lines().filter(|l| !l.starts_with("  presenced")).collect();
        crates.sort_unstable();
        crates.dedup();
        let text = self
            .sh
            .read_file("packaging/debian/copyright")?
            .replace("@CRATES@", &crates.join("\n"))
            .replace("@MIT@", self.sh.read_file("LICENSE-MIT")?.trim_end());
        Ok(self.sh.write_file(self.root().join(DOC).join("copyright"), text)?)
    }

    /// Returns the path of the package, which it makes in `dir`.
    pub fn pack(&self, version: &str, dir: &Path) -> Result<PathBuf> {
        let (sh, root) = (self.sh, self.root());
        let architecture = cmd!(sh, "dpkg --print-architecture").read()?;
        let control = sh
            .read_file("packaging/debian/control")?
            .replace("@VERSION@", version)
            .replace("@ARCHITECTURE@", &architecture)
            .replace("@LIBRARIES@", &self.libraries()?);
        let _inside = sh.push_dir(&root);
        let size = cmd!(sh, "du --summarize --apparent-size -k --exclude=DEBIAN").read()?;
        sh.write_file("DEBIAN/control", control.replace("@SIZE@", size.trim_end_matches("\t.")))?;
        let sums = cmd!(sh, "find lib usr -type f -exec md5sum").args(["{}", "+"]).read()?;
        sh.write_file("DEBIAN/md5sums", sums + "\n")?;
        cmd!(sh, "chmod -R u=rwX,go=rX .").quiet().run()?;
        let programs = ["usr/bin/presenced", "DEBIAN/postinst", "DEBIAN/prerm", "DEBIAN/postrm"];
        cmd!(sh, "chmod 755 {programs...}").quiet().run()?;
        let package = dir.join(format!("presenced_{version}_{architecture}.deb"));
        cmd!(sh, "dpkg-deb --root-owner-group --build . {package}")
            .quiet()
            .ignore_stdout()
            .run()?;
        Ok(package)
    }

    /// The packages that hold the binary's shared libraries, with their least versions.
    fn libraries(&self) -> Result<String> {
        // dpkg-shlibdeps runs only in what looks like a source package.
        let _inside = self.sh.push_dir(self.scratch.path());
        self.sh.write_file("debian/control", "Source: presenced\n")?;
        let found = cmd!(self.sh, "dpkg-shlibdeps -O debian/presenced/usr/bin/presenced").read()?;
        let list = found.strip_prefix("shlibs:Depends=").context("dpkg-shlibdeps found nothing")?;
        Ok(list.to_owned())
    }
}
