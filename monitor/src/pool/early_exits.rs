//! The warnings for a registry whose owners keep exiting just after they have written their records.
//! They are kept with the pool, because a user's worker ends when it has no files.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use presenced_api::text::Escaped;
use presenced_core::{EarlyExits, EndedRecord};

/// No other lock is taken while this one is held.
#[derive(Default)]
pub struct EarlyExitWarnings(Mutex<BTreeMap<u32, EarlyExits>>);

impl EarlyExitWarnings {
    pub fn note(&self, registry: &str, uid: u32, ended: EndedRecord) {
        let mut by_user = self.0.lock();
        let mut exits = by_user.remove(&uid).unwrap_or_default();
        let is_news = exits.note(ended);
        if !exits.is_empty() {
            by_user.insert(uid, exits);
        }
        drop(by_user);
        if is_news && let Some(warning) = warning(uid, exits) {
            log::warn!("in the registry `{}`, {warning}", Escaped(registry));
        }
    }

    /// Returns each warning with the uid that it concerns.
    pub fn all(&self) -> Vec<(u32, String)> {
        let by_user = self.0.lock();
        by_user.iter().filter_map(|(uid, exits)| Some((*uid, warning(*uid, *exits)?))).collect()
    }
}

fn warning(uid: u32, exits: EarlyExits) -> Option<String> {
    Some(format!(
        "the last {} owners of uid {uid} died just after they wrote their records. If a helper writes \
        its own pid for its caller, the record is taken for dead while the caller still needs it. \
        The record must then name the caller",
        exits.count()?
    ))
}
