//! Keeping the state directory small and whole, whatever other programs do to it.

use std::{io, sync::Arc, time::Duration};

use tokio::sync::broadcast;

use super::{Journal, OpenJournal, Sink, What};

const PERIOD: Duration = Duration::from_secs(1);

impl Journal {
    /// Starts the thread that does it.
    pub fn keep_up(self: &Arc<Self>) -> io::Result<()> {
        let journal = self.clone();
        let upkeep = move || {
            loop {
                std::thread::sleep(PERIOD);
                journal.maintain();
            }
        };
        std::thread::Builder::new().name("upkeep".into()).spawn(upkeep).map(drop)
    }

    /// Whatever is synced is synced without the journal's lock.
    pub(super) fn maintain(&self) {
        let _alone = self.upkeep.lock();
        let mut journal = self.lock();
        let per_user = journal.limits.sessions_per_user;
        journal.table.expire(per_user);
        let is_at_home = journal.inspect();
        let OpenJournal { output: Sink::Store(store), table, seq, .. } = &mut *journal else {
            return;
        };
        if !is_at_home {
            return;
        }
        let (snapshot, reservation, seq) =
            (store.state.snapshot(table), store.reservation.clone(), *seq);
        drop(journal);
        // `cover` tries again before any number is used that this would have reserved.
        let _ = reservation.extend(seq);
        let draft = snapshot.map(|snapshot| snapshot.write());

        let mut journal = self.lock();
        let OpenJournal { output: Sink::Store(store), table, .. } = &mut *journal else { return };
        let old = draft.map(|draft| store.state.replace(draft, table));
        journal.close_gap();
        drop(journal);
        drop(old);
    }

    /// Logs `stopped` and ends every stream.
    pub fn close(&self) {
        self.maintain();
        let (_alone, mut journal) = (self.upkeep.lock(), self.lock());
        if matches!(journal.output, Sink::Store(_)) {
            journal.note(None, &What::Stopped {});
        }
        journal.feed = broadcast::Sender::new(1);
        journal.endings.clear();
        journal.epilogues.clear();
        if let Sink::Store(store) = std::mem::replace(&mut journal.output, Sink::Closed)
            && let Err(error) = store.close(journal.seq, journal.gap.is_some())
        {
            log::error!("cannot store the final state: {error}");
        }
    }
}

impl OpenJournal {
    /// Makes up for what was done to the files. Returns whether there is a directory to write to.
    pub(super) fn inspect(&mut self) -> bool {
        let Sink::Store(store) = &mut self.output else { return false };
        match store.inspect() {
            Ok(is_log_whole) => {
                self.seq = self.seq.max(store.log.last_seq);
                if !is_log_whole && self.gap.is_none() {
                    log::warn!("another program has cut or moved the event log");
                    self.note(None, &What::Gap { lost: None });
                }
                true
            }
            Err(error) => {
                store.state.is_behind = true;
                if self.gap.is_none() {
                    log::error!("cannot store events: {error:#}");
                    self.open_gap(None);
                }
                false
            }
        }
    }

    fn close_gap(&mut self) {
        let Sink::Store(store) = &mut self.output else { return };
        let closed =
            self.gap.take_if(|gap| !store.state.is_behind && store.log(gap.seq, &gap.line).is_ok());
        if let Some(gap) = closed {
            log::warn!("events are being stored again");
            let _ = self.feed.send(gap.line.into());
            // A failure costs one needless `gap` after a crash.
            let _ = store.reservation.update(|stored| stored.gap = false);
        }
    }
}
