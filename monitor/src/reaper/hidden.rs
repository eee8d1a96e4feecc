//! The name that a file has in mid-removal. It says all that a later start needs to finish or undo.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
};

use super::FileKind;
use crate::registry::{Role, record::Stamp};

const MARK: &str = ".presenced-";
/// The mark, a letter for the kind, the stamp and a nonce.
const SUFFIX: usize = MARK.len() + 1 + 16 + 8;
const NAME_MAX: usize = 255;

/// `.<original>.presenced-<kind><stamp><nonce>`, which no tool takes for a record.
pub struct HiddenName<'a> {
    /// Empty if it did not fit.
    pub original: &'a OsStr,
    pub kind: FileKind,
    /// The version that was judged dead.
    pub stamp: Stamp,
}

impl<'a> HiddenName<'a> {
    pub fn parse(name: &'a OsStr) -> Option<Self> {
        let name = name.as_bytes().strip_prefix(b".")?;
        let (original, suffix) = name.split_at(name.len().checked_sub(SUFFIX)?);
        let suffix = str::from_utf8(suffix).ok()?.strip_prefix(MARK)?;
        let kind = match suffix.get(..1)? {
            "r" => FileKind::Record,
            "s" => FileKind::Socket,
            "c" => FileKind::Companion,
            _ => return None,
        };
        let stamp = Stamp::from_str_radix(suffix.get(1..17)?, 16).ok()?;
        Some(Self { original: OsStr::from_bytes(original), kind, stamp })
    }

    pub(super) fn unique(&self) -> OsString {
        let fits = 1 + self.original.len() + SUFFIX <= NAME_MAX;
        let original = if fits { self.original.as_bytes() } else { b"" };
        let letter = &<&str>::from(self.kind)[..1];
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
