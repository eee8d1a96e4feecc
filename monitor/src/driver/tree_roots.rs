//! Tells `trees` which of one user's sessions have their owner's descendants followed.

use std::collections::BTreeMap;

use presenced_core::{Process, SessionKey, TreeTerms, may_be_root};

use super::{details::Details, tools::Tools};

/// This has what `trees` was last told of each session, so a session with no tree takes no room here.
#[derive(Default)]
pub struct TreeRoots(BTreeMap<SessionKey, TreeTerms>);

impl TreeRoots {
    /// Has the session's tree followed, if that is wanted and is news.
    pub fn update(
        &mut self,
        key: SessionKey,
        owner: Option<Process>,
        details: &Details,
        tools: &Tools,
    ) {
        let registry = tools.registry();
        let Some(row) = details.row() else { return };
        let is_wanted = registry.tree || row.memory.terms().is_some_and(|terms| terms.tree);
        if !is_wanted || tools.services.is_one_pass {
            self.0.remove(&key);
            return;
        }
        // A record can name another user's process, whose descendants are none of this user's business.
        let is_own = row.memory.owner.as_ref().is_some_and(|owner| !owner.foreign);
        if !is_own {
            return;
        }
        let Some(owner) = owner else { return };
        let terms =
            TreeTerms { uid: row.session.uid, owner, orphans_after: registry.orphans_after.0 };
        let comm = row.session.comm.as_deref().unwrap_or_default();
        if may_be_root(owner.pid, comm) && self.0.insert(key, terms) != Some(terms) {
            tools.services.trees.follow(&row.session, terms, registry.clone());
        }
    }

    /// Says that the session has ended, or that its owner has exited since.
    pub fn note_ending(&self, key: SessionKey, details: &Details, tools: &Tools) {
        if self.0.contains_key(&key) {
            let reported_exit = details.dying().and_then(|it| it.exit.reported_process());
            tools.services.trees.note_ending(reported_exit);
        }
    }

    pub fn forget(&mut self, key: SessionKey) {
        self.0.remove(&key);
    }
}
