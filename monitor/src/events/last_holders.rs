//! How each claim's last holder ended, which its successor is told.
//!
//! The table forgets a session ten minutes after its end, and a job may run only once a night. So this
//! much of it is kept for longer.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use presenced_api::{LastHolder, Outcome, State, Time};
use presenced_core::{Kind, ids_above};
use serde::{Deserialize, Serialize};

use super::{Row, row::WITHDRAWN};

/// At least this many are kept for each user, and at most twice as many.
const KEPT: usize = 2048;

/// The field names are part of the stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct EndedClaim {
    uid: u32,
    slot: u16,
    is_path: bool,
    ended: Time,
    holder: LastHolder,
}

impl EndedClaim {
    /// Returns `None` unless the row is that of a claim which was used and has ended.
    pub fn of(row: &Row) -> Option<Self> {
        let Row { session: view, memory } = row;
        let terms = memory.terms.as_deref();
        if memory.kind != Kind::Claim
            || view.state != State::Dead
            || terms.is_some_and(|terms| terms.was_unused)
        {
            return None;
        }
        // How a process exits after it has given the claim up says nothing of the work under it.
        let has_died = view.reason.as_deref() != Some(WITHDRAWN);
        Some(Self {
            uid: view.uid,
            slot: view.slot.unwrap_or(0),
            is_path: memory.exclusion().is_path,
            ended: view.since,
            holder: LastHolder {
                id: view.id.clone(),
                generation: view.generation,
                reason: view.reason.clone(),
                outcome: if has_died { view.outcome } else { None },
                meta: view.meta.clone(),
            },
        })
    }

    fn may_have_left_work(&self) -> bool {
        self.holder.reason.as_deref() != Some(WITHDRAWN)
            && self.holder.outcome != Some(Outcome::Clean)
    }
}

/// One user's, by id and slot.
type OfUser = BTreeMap<(Arc<str>, u16), Arc<EndedClaim>>;

#[derive(Default)]
pub struct LastHolders(HashMap<u32, OfUser>);

impl LastHolders {
    pub(super) fn add(&mut self, claim: Arc<EndedClaim>) {
        let claims = self.0.entry(claim.uid).or_default();
        let key = (claim.holder.id.clone(), claim.slot);
        if claims.get(&key).is_none_or(|last| last.holder.generation <= claim.holder.generation) {
            claims.insert(key, claim);
        }
        if claims.len() > 2 * KEPT {
            let age = |claim: &EndedClaim| (claim.ended, claim.holder.generation);
            let mut ages: Vec<_> = claims.values().map(|claim| age(claim)).collect();
            let (_, oldest_kept, _) = ages.select_nth_unstable(claims.len() - KEPT);
            claims.retain(|_, claim| age(claim) >= *oldest_kept);
        }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<EndedClaim>> {
        self.0.values().flat_map(BTreeMap::values)
    }

    pub(super) fn len(&self) -> usize {
        self.0.values().map(BTreeMap::len).sum()
    }

    pub(super) fn of_slot(&self, uid: u32, id: &Arc<str>, slot: u16) -> Option<&LastHolder> {
        Some(&self.0.get(&uid)?.get(&(id.clone(), slot))?.holder)
    }

    /// Returns the holder that this claim has come after.
    ///
    /// For a path, that is whoever last held all of it, or one that has held a part of it since. Of
    /// those, one that may have left work unfinished goes first, and then the latest.
    pub fn before(&self, row: &Row) -> Option<&LastHolder> {
        let view = &row.session;
        let claims = self.0.get(&view.uid)?;
        let is_earlier = |claim: &&Arc<EndedClaim>| claim.holder.generation < view.generation;
        let same = claims.get(&(view.id.clone(), view.slot.unwrap_or(0))).filter(is_earlier);
        if !row.memory.exclusion().is_path {
            return Some(&same?.holder);
        }

        let is_earlier_path = |claim: &&Arc<EndedClaim>| claim.is_path && is_earlier(claim);
        let above = ids_above(&view.id).filter_map(|id| claims.get(&(id.into(), 0)));
        let whole = above.filter(is_earlier_path).chain(same).max_by_key(|claim| claim.ended);

        let prefix: Arc<str> = format!("{}/", view.id.trim_end_matches('/')).into();
        let below = claims.range((prefix.clone(), 0)..).map(|(_, claim)| claim);
        let parts = below
            .take_while(|claim| claim.holder.id.starts_with(&*prefix))
            .filter(is_earlier_path)
            .filter(|claim| whole.is_none_or(|whole| claim.ended > whole.ended));
        let last = parts.chain(whole).max_by_key(|claim| (claim.may_have_left_work(), claim.ended));
        Some(&last?.holder)
    }
}
