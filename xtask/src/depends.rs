//! Works out a Debian package's `Depends` field, from the symbol versions that its programs use.
//!
//! dpkg-shlibdeps cannot do this for a cross build, where it names the cross toolchain's packages.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::arch::Arch;

/// Whether `library` is one of the shared libraries that every Rust program links to.
pub fn is_standard(library: &str) -> bool {
    ["ld-linux", "libc.so.", "libgcc_s.so.", "libm.so."].iter().any(|it| library.starts_with(it))
}

/// Returns the value of the `Depends` field for these programs.
pub fn of(sh: &Shell, programs: &[PathBuf], arch: Arch) -> Result<String> {
    let objdump = arch.tool("objdump");
    from_headers(&cmd!(sh, "{objdump} --private-headers {programs...}").env("LC_ALL", "C").read()?)
}

fn from_headers(headers: &str) -> Result<String> {
    let mut needed = BTreeMap::<_, Vec<u32>>::new();
    for line in headers.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        if let ["NEEDED", library] = words[..] {
            ensure!(is_standard(library), "{library} is from a package that we do not know");
        }
        let (package, version) = match words.last().and_then(|word| word.split_once('_')) {
            Some(("GLIBC", "ABI_DT_RELR")) => ("libc6", "2.36"),
            Some(("GLIBC", version)) => ("libc6", version),
            Some(("GCC", version)) => ("libgcc-s1", version),
            _ => continue,
        };
        let numbers: Result<_, _> = version.split('.').map(str::parse).collect();
        let version = numbers.with_context(|| format!("which {package} has {version}?"))?;
        let highest = needed.entry(package).or_default();
        if version > *highest {
            *highest = version;
        }
    }
    ensure!(!needed.is_empty(), "objdump shows no symbol versions");
    let entries = needed.iter().map(|(package, version)| {
        let version: Vec<_> = version.iter().map(u32::to_string).collect();
        format!("{package} (>= {})", version.join("."))
    });
    Ok(entries.collect::<Vec<_>>().join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ARM64: &str = "
Dynamic Section:
  NEEDED               libgcc_s.so.1
  NEEDED               libc.so.6
  INIT_ARRAY           0x00000000004d1b68

Version References:
  required from libgcc_s.so.1:
    0x09276060 0x00 08 GCC_4.2.0
    0x0b792650 0x00 04 GCC_3.0
  required from libc.so.6:
    0x069691b4 0x00 03 GLIBC_2.34
    0x0d696914 0x00 02 GLIBC_2.4
";

    #[test]
    fn it_names_the_targets_packages_at_the_highest_versions_used() {
        assert_eq!(from_headers(ARM64).unwrap(), "libc6 (>= 2.34), libgcc-s1 (>= 4.2.0)");
        let packed = from_headers(&format!("{ARM64}    0x00fd0e42 0x00 05 GLIBC_ABI_DT_RELR"));
        assert!(packed.unwrap().starts_with("libc6 (>= 2.36)"));
    }

    #[test]
    fn another_library_is_refused() {
        let error = from_headers(&format!("{ARM64}  NEEDED libz.so.1")).unwrap_err();
        assert!(error.to_string().contains("libz.so.1"));
    }
}
