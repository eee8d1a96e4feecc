//! The order in which many sessions' sockets are quickest to probe.
//!
//! The kernel finds a bound socket by walking one of 256 lists, which it picks by the inode number of
//! the file. Probing the sockets of one list together keeps that list in the CPU's cache.

use super::table::SessionTable;
use crate::{Session, SessionKey, path};

/// Sockets in one directory also come together, so that a quick check opens the directory once.
pub(super) fn sort(keys: &mut [SessionKey], table: &SessionTable) {
    keys.sort_by_cached_key(|key| table.get(*key).and_then(position_of));
}

fn position_of(session: &Session) -> Option<(u64, u8)> {
    let directory = path::parent(session.info().endpoint.as_ref()?)?;
    Some((path::hash(directory), kernel_list_of(session.socket()?.inode)))
}

pub(super) fn kernel_list_of(inode: u64) -> u8 {
    inode as u8
}
