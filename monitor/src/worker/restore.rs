//! Taking up the sessions of an earlier run, and a new configuration.

use std::{cmp::Reverse, os::unix::ffi::OsStrExt, sync::Arc, time::Duration};

use presenced_core::{
    Doubt, Input, Kind, Remembered, Session, Standing, Statement, StoredOwner, Withdrawal,
};

use super::{
    Worker,
    tracked::{BOOT, Tracked},
};
use crate::{
    config::{Registry, Settings},
    events::{KnownOwner, Row, State, Words},
    evidence::HOST,
    sources::Key,
    sys,
};

impl Worker {
    /// Also makes the first scan.
    pub(super) fn restore(&mut self) {
        let mut rows: Vec<_> = self.services.journal.lock().table.rows().cloned().collect();
        rows.retain(|row| {
            row.session.registry == self.registry.name && row.memory.finished.is_none()
        });
        // Of two sessions at one path, the later has it.
        rows.sort_by_key(|row| Reverse(row.session.generation));
        let endpoint = |row: &Arc<Row>| Some((row.session.uid, row.memory.endpoint.clone()?.0));
        self.resume_sockets(rows.iter().filter_map(endpoint).collect());
        rows.into_iter().for_each(|row| _ = self.sessions.add(restored(row)));
        self.adopt_configuration();
    }

    pub(super) fn reconfigure(&mut self, registry: Arc<Registry>, settings: Settings) {
        self.tree.reconfigure(registry.clone(), settings.limits.sessions_per_user);
        (self.registry, self.settings) = (registry, settings);
        self.flaws.refused.clear();
        self.schedule_sweep();
        self.adopt_configuration();
    }

    /// Drops the sessions that the globs no longer cover, and looks at all the rest afresh.
    fn adopt_configuration(&mut self) {
        let changes = self.tree.scan(true);
        for key in self.sessions.keys() {
            self.link.pulse.beat();
            let is_covered = |tracked: &Tracked| {
                let kind = self.tree.role_of(&tracked.path).map(|role| self.kind_for(role));
                !tracked.session.holds_path() || kind == Some(tracked.session.kind())
            };
            match self.sessions.get(key).is_some_and(is_covered) {
                true => self.configure(key),
                false => self.tell(key, Input::Withdraw(Withdrawal::Unwatched)),
            }
        }
        for path in self.flaws.files.keys().cloned().collect::<Vec<_>>() {
            match self.tree.role_of(&path) {
                Some(role) => self.queue_file(path, role),
                None => self.flaws.clear(&path),
            }
        }
        self.apply(changes);
        self.publish_health();
    }

    fn configure(&mut self, key: Key) {
        if let Some(policy) = self.sessions.get(key).map(|tracked| self.policy(tracked.id())) {
            let policy = self.sessions.share(policy);
            self.tell_in_turn(key, Input::Configure(policy));
        }
    }
}

fn restored(row: Arc<Row>) -> Tracked {
    let Row { session: view, memory } = &*row;
    let statement = Statement {
        id: view.id.clone(),
        pid: memory.named_pid,
        start_time: memory.named_start,
        endpoint: memory.endpoint.as_ref().map(|path| path.0.as_os_str().as_bytes().into()),
        starting: false,
    };
    let reason = view.reason.as_deref();
    let standing = match view.state {
        State::Alive => Standing::Alive,
        State::Indeterminate => Standing::Indeterminate(view.since.age()),
        State::Dead if reason == Some("withdrawn") => Standing::Withdrawn,
        State::Dead => Standing::Dead,
    };
    let is_in_sight = |o: &KnownOwner| (o.boot, o.pid_namespace) == (*BOOT, HOST.pid_namespace);
    // From another pid namespace, the owner may still run under a number that we must find anew.
    let is_lost = |o: &KnownOwner| o.boot == *BOOT && !is_in_sight(o) && memory.kind != Kind::Claim;
    let owner = memory.owner.clone().filter(|owner| !is_lost(owner));
    let remembered = Remembered {
        socket: memory.socket,
        own_socket: memory.seen_bound,
        stamp: memory.stamp,
        // The first release stored only the reason.
        contested: memory
            .contested
            .or((reason == Some(Doubt::PidAmbiguous.name())).then_some(memory.stamp)),
        stuck: memory.stuck,
        lock_file: memory.lock_file,
    };
    let process = match &owner {
        None => StoredOwner::None,
        Some(owner) if is_in_sight(owner) => StoredOwner::OfThisBoot(owner.process),
        Some(_) => StoredOwner::OfEarlierBoot,
    };
    let session =
        Session::restore(memory.kind, statement, standing, process, remembered, sys::now());
    Tracked {
        owner,
        comm: view.comm.clone(),
        meta: view.meta.clone(),
        began: Duration::from_millis(memory.began),
        row: Some(row.clone()),
        ..Tracked::new(session, view.uid, memory.path.0.clone())
    }
}
