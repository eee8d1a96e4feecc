//! Plays `kill-orphans` on the model, and checks each signal against the truth.

use std::{collections::BTreeSet, time::Duration};

use presenced_core::{
    Examined, Generation, KillPlan, KillSignal, KillStep, ListedOrphan, Process, Sockets, Tree,
    who_is_spared,
};

use super::Run;

/// Each process has one socket, with which it is a client of others.
fn socket_of(process: Process) -> u64 {
    process.start << 32 | u64::from(process.pid)
}

impl Run {
    pub(super) fn kill_orphans(&mut self, generation: Generation) {
        let is_forced = self.host.rng.u8(..4) == 0;
        let caller = self.host.pick();
        let self_and_ancestors: BTreeSet<_> =
            caller.iter().flat_map(|it| self.host.line_of(*it)).collect();
        let mut plan =
            KillPlan::new(is_forced, Duration::from_millis(300), self_and_ancestors.clone());
        loop {
            self.update(false);
            let Some(tree) = self.forest.trees(|it| it == generation).pop() else { return };
            let orphans = self.list_orphans(&tree);
            let signals = match plan.step(&orphans, self.now()) {
                KillStep::Continue(signals) => signals,
                KillStep::Done { survivors } => {
                    assert_eq!(survivors, [0; 0], "an orphan has survived");
                    assert!(!orphans.iter().any(|orphan| plan.is_target(orphan)));
                    self.counts.spared += orphans.len();
                    return;
                }
            };
            let targets: BTreeSet<_> =
                orphans.iter().filter(|it| plan.is_target(it)).map(|it| it.pid).collect();
            for (process, _) in &signals {
                assert!(
                    !self_and_ancestors.contains(process),
                    "the command's own ancestor is signalled"
                );
                self.judge_signal(*process, &tree, &targets, is_forced);
            }
            for (process, signal) in signals {
                self.counts.signals += 1;
                if signal == KillSignal::Kill || !self.host.all[&process].ignores_sigterm {
                    self.host.exit(process);
                }
            }
            self.host.tick += 10;
        }
    }

    fn list_orphans(&self, tree: &Tree) -> Vec<ListedOrphan> {
        let mut examined = Vec::new();
        for member in &tree.members {
            let process = member.lineage.process;
            let model = &self.host.all[&process];
            let client = model.client.filter(|client| self.host.all[client].runs);
            let clients = Vec::from_iter(client.map(|client| Some(socket_of(client))));
            examined.push(Examined {
                member: member.clone(),
                matches_spare: Some(model.is_shared_server),
                owns_living_session: Some(self.owns_living_session(process)),
                sockets: Some(Sockets { open: vec![socket_of(process)], clients }),
                namespace_members: Some(Vec::new()),
            });
        }
        let mut orphans = Vec::new();
        for (member, spared) in tree.members.iter().zip(who_is_spared(&examined)) {
            let Process { pid, start } = member.lineage.process;
            if member.is_orphan {
                orphans.push(ListedOrphan {
                    generation: tree.generation,
                    pid,
                    start: Some(start),
                    spared,
                });
            }
        }
        orphans
    }

    fn owns_living_session(&self, process: Process) -> bool {
        self.sessions.values().any(|session| session.owner == process && !session.has_ended)
    }

    fn owns_living_tree(&self, process: Process) -> bool {
        self.sessions.values().any(|it| it.owner == process && it.has_tree && !it.has_ended)
    }

    /// `targets` has the pids of all that are being killed together with this process.
    fn judge_signal(
        &self,
        process: Process,
        tree: &Tree,
        targets: &BTreeSet<u32>,
        is_forced: bool,
    ) {
        let session = &self.sessions[&tree.generation];
        assert!(session.has_ended && !self.host.all[&session.owner].runs, "its session lives");
        let line = self.host.line_of(process);
        let below_owner = line.iter().position(|ancestor| *ancestor == session.owner);
        let below_owner = &line[..below_owner.expect("a stranger is signalled")];
        let roots = self.all_roots();
        let innermost = below_owner.iter().find(|ancestor| roots.contains(ancestor));
        assert!(
            innermost.is_none_or(|root| !self.owns_living_tree(*root)),
            "a living tree is signalled"
        );
        // Where forks were missed, so may be the ancestors for whose sake it should be spared.
        let are_all_complete = self.forest.trees(|_| true).iter().all(|tree| tree.is_complete);
        let known = if are_all_complete { below_owner } else { &below_owner[..1] };
        for ancestor in known.iter().filter(|ancestor| self.host.all[ancestor].runs) {
            let model = &self.host.all[ancestor];
            assert!(!model.is_shared_server, "a shared server or its descendant is signalled");
            assert!(
                !self.owns_living_session(*ancestor),
                "a living session's process is signalled"
            );
            let client = model.client.filter(|client| self.host.all[client].runs);
            let is_serving = client.is_some_and(|client| !targets.contains(&{ client.pid }));
            // The command's own ancestors count as clients that go, since the monitor does not know them.
            let is_listed = |client| tree.members.iter().any(|it| it.lineage.process == client);
            assert!(
                is_forced || !is_serving || client.is_some_and(is_listed),
                "a server in use is signalled"
            );
        }
    }
}
