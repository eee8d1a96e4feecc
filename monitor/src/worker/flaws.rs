//! The files that a registry covers and that are no sessions: unreadable ones, and those past a limit.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Bound,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use presenced_core::Keep;

use super::{Worker, agenda::Timer};
use crate::{
    config::Role,
    events::About,
    registry::{record::Flaw, tree::Relist},
};

/// A file that is being written looks flawed for a moment. It is reported if it stays so this long.
const PATIENCE: Duration = Duration::from_secs(1);
/// Between two listings of the files that were passed over, at first and at most.
const RELISTING: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];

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
    last_retried: Option<Arc<Path>>,
    /// Users who have files that were passed over, because of a limit.
    pub refused: HashSet<u32>,
    /// Of those, the ones who have been told.
    told: HashSet<u32>,
    /// When their files were last listed again, and the pause that follows.
    relisted: Option<(Instant, Duration)>,
}

impl Flaws {
    pub fn clear(&mut self, path: &Path) {
        if let Some(flawed) = self.files.remove(path) {
            self.per_user.entry(flawed.uid).and_modify(|count| *count -= 1);
        }
    }

    /// The next few of those that may become readable with no event to say so.
    pub fn retries(&mut self, count: usize) -> Vec<(Arc<Path>, Role)> {
        let start = self.last_retried.take().map_or(Bound::Unbounded, Bound::Excluded);
        let next: Vec<_> = self.files.range((start, Bound::Unbounded)).take(count).collect();
        self.last_retried = next.get(count - 1).map(|(path, _)| Arc::clone(path));
        let failed =
            next.into_iter().filter(|(_, flawed)| matches!(flawed.flaw, Flaw::Unreadable(_)));
        failed.map(|(path, flawed)| (path.clone(), flawed.role)).collect()
    }
}

impl Worker {
    pub(super) fn refuse(&mut self, path: &Arc<Path>, role: Role, uid: u32) {
        if self.flaws.told.insert(uid) {
            self.log_kept(&self.about_user(uid), path, role.into(), Keep::Limit, None);
        }
        self.pass_over(uid);
    }

    /// News of files was dropped.
    pub(super) fn fall_behind(&mut self) {
        self.users.clone().into_iter().for_each(|uid| self.pass_over(uid));
    }

    fn pass_over(&mut self, uid: u32) {
        if self.flaws.refused.insert(uid) {
            self.publish_health();
            let recent = self.flaws.relisted.filter(|(at, _)| at.elapsed() < 2 * RELISTING[1]);
            self.flaws.relisted = recent;
            self.after(recent.map_or(RELISTING[0], |(_, pause)| pause), Timer::Relist);
        }
    }

    /// Has the files that were passed over listed again, once there is room for them. For a user who
    /// keeps going past a limit, that happens ever more rarely.
    pub(super) fn relist(&mut self) {
        let Flaws { refused, per_user, told, relisted, .. } = &mut self.flaws;
        let used =
            |uid: &u32| self.sessions.count_of(*uid).max(per_user.get(uid).copied().unwrap_or(0));
        let is_calm = self.agenda.backlog() <= self.orders.backlog_limit() / 2;
        let has_room =
            |uid: &u32| is_calm && used(uid) < self.orders.settings.limits.sessions_per_user;
        for uid in refused.extract_if(has_room) {
            told.remove(&uid);
            self.crew.scout.tell(|notes| notes.relist = notes.relist.and(Relist::Of(uid)));
            let pause = relisted.map_or(RELISTING[0], |(_, pause)| pause);
            *relisted = Some((Instant::now(), (2 * pause).min(RELISTING[1])));
        }
        if !refused.is_empty() {
            self.after(RELISTING[0], Timer::Relist);
        }
        self.publish_health();
    }

    pub(super) fn note_flaw(&mut self, path: &Arc<Path>, role: Role, about: About, flaw: Flaw) {
        let uid = about.uid;
        if self.flaws.files.get(path).is_none_or(|known| known.uid != uid) {
            self.flaws.clear(path);
            let count = self.flaws.per_user.entry(uid).or_default();
            if *count >= self.orders.settings.limits.sessions_per_user {
                return self.refuse(path, role, uid);
            }
            *count += 1;
            let flawed =
                Flawed { uid, flaw: flaw.clone(), role, since: Instant::now(), reported: false };
            self.flaws.files.insert(path.clone(), flawed);
            self.after(PATIENCE, Timer::File(path.clone(), role));
        }
        let Some(flawed) = self.flaws.files.get_mut(path) else { return };
        let due =
            !flawed.reported && (self.crew.services.once || flawed.since.elapsed() >= PATIENCE);
        flawed.reported |= due;
        let detail = due.then(|| flaw.to_string());
        flawed.flaw = flaw;
        if due {
            self.log_kept(&about, path, role.into(), Keep::Unreadable, detail);
        }
    }
}
