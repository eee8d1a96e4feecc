//! The monitor's side of the probes that report a process which takes a wanted name.

use std::{
    collections::BTreeSet,
    os::fd::{AsFd, BorrowedFd},
};

use aya::maps::{LpmTrie, MapData, MapError, RingBuf, lpm_trie::Key};
use presenced_ebpf::Named;
use zerocopy::FromBytes;

type Prefixes = LpmTrie<MapData, [u8; 16], u32>;

pub struct NameProbe {
    prefix_map: Prefixes,
    /// What that map has now.
    prefixes: BTreeSet<Vec<u8>>,
    reports: RingBuf<MapData>,
}

impl NameProbe {
    pub(super) fn new(prefix_map: Prefixes, reports: RingBuf<MapData>) -> Self {
        Self { prefix_map, prefixes: BTreeSet::new(), reports }
    }

    /// Has the kernel report the names that begin with any of these, which are at most 16 bytes long.
    pub fn set_prefixes(&mut self, wanted: &BTreeSet<Vec<u8>>) -> Result<(), MapError> {
        for prefix in &self.prefixes - wanted {
            self.prefix_map.remove(&key_for(&prefix))?;
            self.prefixes.remove(&prefix);
        }
        for prefix in wanted - &self.prefixes {
            self.prefix_map.insert(&key_for(&prefix), 0, 0)?;
            self.prefixes.insert(prefix);
        }
        Ok(())
    }

    /// Returns the reports that have come, but no more than `limit`.
    pub fn take_reports(&mut self, limit: usize) -> Vec<Named> {
        let mut reports = Vec::new();
        while reports.len() < limit
            && let Some(message) = self.reports.next()
        {
            reports.extend(Named::read_from_bytes(&message).ok());
        }
        reports
    }
}

/// The descriptor is readable when there are reports.
impl AsFd for NameProbe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reports.as_fd()
    }
}

fn key_for(prefix: &[u8]) -> Key<[u8; 16]> {
    let mut name = [0; 16];
    name[..prefix.len()].copy_from_slice(prefix);
    Key::new(8 * prefix.len() as u32, name)
}
