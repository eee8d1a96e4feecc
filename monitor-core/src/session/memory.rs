//! What a session stores, so that the next run of the monitor knows it again.

use core::time::Duration;

use super::{
    Session,
    heirs::Heirs,
    state::{Ended, Lock, Owner, Phase, Record, Socket},
};
use crate::{
    Death, Ending, Inheritance, Kind, Legacy, Moment, Process, SocketId, Stamp, Statement,
    Withdrawal,
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Remembered {
    pub socket: Option<SocketId>,
    /// The session itself had bound that file, under the version of the record that `stamp` gives.
    pub own_socket: bool,
    /// The version of the record that the owner was found for. 0 once the record has gone.
    pub stamp: Stamp,
    /// A version whose pid several processes had.
    pub contested: Option<Stamp>,
    pub stuck: bool,
    /// The record's inode, if it was seen locked.
    pub lock_file: Option<u64>,
    pub inheritance: Option<Inheritance>,
}

/// What was last announced of a stored session.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Alive,
    /// For this long.
    Indeterminate(Duration),
    Dead,
    Withdrawn,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StoredOwner {
    None,
    OfThisBoot(Process),
    OfEarlierBoot,
}

impl Session {
    pub fn remembered(&self) -> Remembered {
        let record = self.record.as_ref();
        Remembered {
            socket: self.socket(),
            own_socket: self.socket.as_ref().is_some_and(|socket| socket.was_own),
            stamp: record.map_or(0, |record| record.attributed),
            contested: record.and_then(|record| record.contested),
            stuck: matches!(self.phase, Phase::Doubt { stuck: true, .. }),
            lock_file: record.and_then(|record| match record.lock {
                Lock::Seen(inode) | Lock::Reported(inode) => Some(inode),
                _ => None,
            }),
            inheritance: self.heirs.as_ref().map(|heirs| heirs.inheritance),
        }
    }

    pub fn restore(
        kind: Kind,
        statement: Statement,
        standing: Standing,
        owner: StoredOwner,
        stored: Remembered,
        now: Moment,
    ) -> Self {
        let ended = |ending| Phase::Ended(Ended::new(ending, now, 0).into());
        let mut session = Self::new(kind, statement, Legacy::default(), now);
        session.phase = match standing {
            Standing::Alive => Phase::Live,
            Standing::Indeterminate(age) => Phase::Doubt { since: now - age, stuck: stored.stuck },
            Standing::Dead => ended(Ending::Dead(Death::FoundDead)),
            Standing::Withdrawn => ended(Ending::Withdrawn(Withdrawal::Reaped)),
        };
        session.owner = match owner {
            StoredOwner::OfThisBoot(process) => Owner::known(process),
            StoredOwner::OfEarlierBoot => Owner::EarlierBoot,
            // It was found dead, and a process that has the pid by now is a stranger.
            StoredOwner::None if standing == Standing::Dead => Owner::Nobody,
            StoredOwner::None => Owner::Unsought,
        };
        session.socket = stored.socket.map(|id| Socket::new(id, stored.own_socket, now));
        // No baton outlasts a boot.
        let inheritance = stored.inheritance.filter(|_| owner != StoredOwner::OfEarlierBoot);
        session.heirs = inheritance.map(|inheritance| Heirs::new(inheritance).into());
        let had_parted = session.has_ended() && stored.stamp == 0;
        session.record = (kind.has_record() && !had_parted).then(|| Record {
            attributed: stored.stamp,
            // Nothing was proven of a withdrawn session, so a record at its path is judged anew.
            superseded: standing == Standing::Withdrawn,
            ..Record::new(stored.lock_file.map_or(Lock::Unchecked, Lock::Seen), stored.contested)
        });
        session
    }
}
