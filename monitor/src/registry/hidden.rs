//! The name that a file has in mid-removal. It says all that a later start needs to finish or undo.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
};

use presenced_core::{FileKind, Origin, Stamp};

use crate::config::Role;

const MARK: &str = ".presenced-";
/// The mark, a letter for the kind, the stamp and a nonce.
const SUFFIX: usize = MARK.len() + 1 + 16 + 8;
const NAME_MAX: usize = 255;
/// Where the original name does not fit, a label has it: a symbolic link, whose own name is the
/// hidden one with this added.
const LABEL: &str = "~";

/// `.<original>.presenced-<kind><stamp><nonce>`, which no tool takes for a record.
pub struct HiddenName<'a> {
    /// Empty if it did not fit.
    pub original: &'a OsStr,
    pub kind: FileKind,
    /// Told for a record only.
    pub origin: Origin,
    /// The version that was judged dead.
    pub stamp: Stamp,
}

impl<'a> HiddenName<'a> {
    pub fn parse(name: &'a OsStr) -> Option<Self> {
        let name = name.as_bytes().strip_prefix(b".")?;
        let (original, suffix) = name.split_at(name.len().checked_sub(SUFFIX)?);
        let suffix = str::from_utf8(suffix).ok()?.strip_prefix(MARK)?;
        let (kind, origin) = match suffix.get(..1)? {
            "r" => (FileKind::Record, Origin::Autonomous),
            "o" => (FileKind::Record, Origin::Operator),
            "s" => (FileKind::Socket, Origin::Autonomous),
            "c" => (FileKind::Companion, Origin::Autonomous),
            _ => return None,
        };
        let stamp = Stamp::from_str_radix(suffix.get(1..17)?, 16).ok()?;
        Some(Self { original: OsStr::from_bytes(original), kind, origin, stamp })
    }

    pub fn needs_label(&self) -> bool {
        1 + self.original.len() + SUFFIX > NAME_MAX
    }

    pub fn unique(&self) -> OsString {
        let original = if self.needs_label() { b"" } else { self.original.as_bytes() };
        let letter = match (self.kind, self.origin) {
            (FileKind::Record, Origin::Operator) => "o",
            (kind, _) => &<&str>::from(kind)[..1],
        };
        let suffix = format!("{MARK}{letter}{:016x}{:08x}", self.stamp, fastrand::u32(..));
        OsString::from_vec([b".", original, suffix.as_bytes()].concat())
    }

    /// Whether it is the business of a glob that `covers` files in this `role`.
    pub fn belongs_to(&self, role: Role, covers: impl Fn(&OsStr) -> bool) -> bool {
        // A detached file is hidden a second time when its own turn comes.
        if let Some(inner) = Self::parse(self.original) {
            return inner.belongs_to(role, covers);
        }
        match (self.kind, role) {
            (FileKind::Companion, Role::Record) => true,
            (FileKind::Record, Role::Record) | (FileKind::Socket, Role::Socket) => {
                self.original.is_empty() || covers(self.original)
            }
            _ => false,
        }
    }
}

pub fn label_of(hidden: &OsStr) -> OsString {
    OsString::from_vec([hidden.as_bytes(), LABEL.as_bytes()].concat())
}

/// The name of the hidden file that a label is for. Any other name comes back as it is.
pub fn unlabelled(name: &OsStr) -> &OsStr {
    let stripped = name.as_bytes().strip_suffix(LABEL.as_bytes()).map(OsStr::from_bytes);
    stripped
        .filter(|name| HiddenName::parse(name).is_some_and(|n| n.original.is_empty()))
        .unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_is_read_safely_and_survives_being_hidden() {
        let once = ".a.json.presenced-r0123456789abcdef01234567";
        let samples =
            [once, &format!(".{once}.presenced-o{:024}", 0), &format!(".{MARK}s{:024}~", 0)];
        presenced_testkit::fuzz::fuzz(&samples, 20_000, |name| {
            let original = OsStr::from_bytes(&name[..name.len().min(NAME_MAX)]);
            if let Some(hidden) = HiddenName::parse(unlabelled(original)) {
                assert!(
                    !hidden.belongs_to(Role::Record, |_| true)
                        || !hidden.belongs_to(Role::Socket, |_| true)
                );
            }
            let plan =
                HiddenName { original, kind: FileKind::Record, origin: Origin::Operator, stamp: 7 };
            let name = plan.unique();
            let read = HiddenName::parse(&name).filter(|_| name.len() <= NAME_MAX).unwrap();
            assert_eq!((read.kind, read.origin, read.stamp), (plan.kind, plan.origin, plan.stamp));
            assert_eq!(read.original, if plan.needs_label() { "".as_ref() } else { original });
        });
    }
}
