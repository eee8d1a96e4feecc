//! The files that a registry covers and that are no sessions: unreadable ones, and those past a limit.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use presenced_core::Keep;

use super::{Worker, agenda::Timer};
use crate::{config::Role, events::About, registry::record::Flaw};

/// A file that is being written looks flawed for a moment. It is reported if it stays so this long.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Flawed {
    pub uid: u32,
    pub flaw: Flaw,
    pub role: Role,
    since: Instant,
    reported: bool,
}

#[derive(Default)]
pub struct Flaws {
    pub files: BTreeMap<Arc<Path>, Flawed>,
    per_user: HashMap<u32, usize>,
    /// Users who were told that they are past their limit.
    pub refused: HashSet<u32>,
}

impl Flaws {
    pub fn clear(&mut self, path: &Path) {
        if let Some(flawed) = self.files.remove(path) {
            self.per_user.entry(flawed.uid).and_modify(|count| *count -= 1);
        }
    }

    /// Those that may become readable with no event to say so.
    pub fn failed_reads(&self) -> Vec<(Arc<Path>, Role)> {
        let failed =
            self.files.iter().filter(|(_, flawed)| matches!(flawed.flaw, Flaw::Unreadable(_)));
        failed.map(|(path, flawed)| (path.clone(), flawed.role)).collect()
    }
}

impl Worker {
    pub(super) fn refuse(&mut self, path: &Arc<Path>, role: Role, uid: u32) {
        if self.flaws.refused.insert(uid) {
            self.log_kept(&self.about_user(uid), path, role.into(), Keep::Limit, None);
            self.publish_health();
        }
    }

    /// Returns whether a user who was past the limit has room again.
    pub(super) fn lift_refusals(&mut self) -> bool {
        let Flaws { refused, per_user, .. } = &mut self.flaws;
        let used =
            |uid: &u32| self.sessions.count_of(*uid).max(per_user.get(uid).copied().unwrap_or(0));
        refused.extract_if(|uid| used(uid) < self.settings.limits.sessions_per_user).count() > 0
    }

    pub(super) fn note_flaw(&mut self, path: &Arc<Path>, role: Role, about: About, flaw: Flaw) {
        let uid = about.uid;
        if self.flaws.files.get(path).is_none_or(|known| known.uid != uid) {
            self.flaws.clear(path);
            let count = self.flaws.per_user.entry(uid).or_default();
            if *count >= self.settings.limits.sessions_per_user {
                return self.refuse(path, role, uid);
            }
            *count += 1;
            let flawed =
                Flawed { uid, flaw: flaw.clone(), role, since: Instant::now(), reported: false };
            self.flaws.files.insert(path.clone(), flawed);
            self.after(PATIENCE, Timer::File(path.clone(), role));
        }
        let Some(flawed) = self.flaws.files.get_mut(path) else { return };
        let due = !flawed.reported && (self.services.once || flawed.since.elapsed() >= PATIENCE);
        flawed.reported |= due;
        let detail = due.then(|| flaw.to_string());
        flawed.flaw = flaw;
        if due {
            self.log_kept(&about, path, role.into(), Keep::Unreadable, detail);
        }
    }
}
