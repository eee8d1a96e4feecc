//! Notices when a registry's owners keep exiting just after they have written their records.
//!
//! That is how it looks when a short-lived helper takes a lock for its caller, and writes its own pid
//! into it. The lock is then removed while the caller still needs it. Nothing in the record shows
//! whether that is so, so this only leads to a warning.

use core::time::Duration;

/// What is known of a session with a record, once it has ended.
#[derive(Clone, Copy)]
pub struct EndedRecord {
    /// The monitor has known the session for this long.
    pub lifetime: Duration,
    /// The record was last written this long ago. It is `None` if its program has removed it.
    pub record_age: Option<Duration>,
    /// The owner is gone, and is not known to have been killed.
    pub has_exited: bool,
}

#[derive(Clone, Copy, Default)]
pub struct EarlyExits {
    in_a_row: u32,
}

impl EarlyExits {
    /// An exit within this time of the write is early. It allows for a monitor that only polls.
    pub const WITHIN: Duration = Duration::from_secs(2);
    const WARNING_AT: u32 = 3;

    /// Returns whether this ending is the one that brings the warning about.
    pub fn note(&mut self, ended: EndedRecord) -> bool {
        if ended.lifetime > Self::WITHIN {
            self.in_a_row = 0;
            return false;
        }
        if !ended.has_exited || ended.record_age.is_none_or(|age| age > Self::WITHIN) {
            return false;
        }
        self.in_a_row = self.in_a_row.saturating_add(1);
        self.in_a_row == Self::WARNING_AT
    }

    /// Returns how many owners in a row have exited early, if that is enough for a warning.
    pub fn count(self) -> Option<u32> {
        if self.in_a_row >= Self::WARNING_AT { Some(self.in_a_row) } else { None }
    }

    pub fn is_empty(self) -> bool {
        self.in_a_row == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::ms;

    #[test]
    fn the_third_early_exit_warns_once_and_a_long_life_ends_the_warning() {
        let early = EndedRecord { lifetime: ms(5), record_age: Some(ms(6)), has_exited: true };
        let mut exits = EarlyExits::default();
        for no_sign in [
            EndedRecord { has_exited: false, ..early },
            EndedRecord { record_age: None, ..early },
            EndedRecord { record_age: Some(ms(2001)), ..early },
        ] {
            assert!(!exits.note(no_sign) && exits.is_empty());
        }
        assert_eq!([(); 4].map(|()| exits.note(early)), [false, false, true, false]);
        assert_eq!(exits.count(), Some(4));
        assert!(!exits.note(EndedRecord { lifetime: ms(2001), ..early }));
        assert_eq!(exits.count(), None);
    }
}
