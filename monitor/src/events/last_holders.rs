//! How each claim's last holder ended, which its successor is told.
//!
//! The table forgets a session ten minutes after its end, and a job may run only once a night. So this
//! much of it is kept for longer.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use arcstr::ArcStr;
use presenced_api::{LastHolder, State, Time};
use presenced_core::{Kind, ids_above, prefix_below};
use serde::{Deserialize, Serialize};

use super::Row;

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
        let terms = memory.terms();
        if memory.kind != Kind::Claim
            || view.state != State::Dead
            || terms.is_some_and(|terms| terms.was_unused)
        {
            return None;
        }
        Some(Self {
            uid: view.uid,
            slot: view.slot.unwrap_or(0),
            is_path: memory.exclusion().is_path,
            ended: view.since,
            holder: LastHolder::of(view),
        })
    }
}

/// One user's last holders, by the claim's id and slot.
type OfUser = BTreeMap<(ArcStr, u16), Arc<EndedClaim>>;

#[derive(Default)]
pub struct LastHolders(HashMap<u32, OfUser>);

impl LastHolders {
    pub(super) fn add(&mut self, claim: Arc<EndedClaim>) {
        let claims = self.0.entry(claim.uid).or_default();
        if claim.is_path {
            // This holder has had all of the paths below its own since these ended, so it replaces them.
            let covered = paths_below(claims, &claim.holder.id).filter(|it| it.ended < claim.ended);
            let ids: Vec<_> = covered.map(|part| part.holder.id.clone()).collect();
            for id in ids {
                claims.remove(&(id, 0));
            }
        }
        let key = (claim.holder.id.clone(), claim.slot);
        if claims.get(&key).is_none_or(|last| last.holder.generation <= claim.holder.generation) {
            claims.insert(key, claim);
        }
        if claims.len() > 2 * KEPT {
            let order = |claim: &EndedClaim| (claim.ended, claim.holder.generation);
            let mut endings: Vec<_> = claims.values().map(|claim| order(claim)).collect();
            let (_, oldest_kept, _) = endings.select_nth_unstable(claims.len() - KEPT);
            claims.retain(|_, claim| order(claim) >= *oldest_kept);
        }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<EndedClaim>> {
        self.0.values().flat_map(BTreeMap::values)
    }

    pub(super) fn len(&self) -> usize {
        self.0.values().map(BTreeMap::len).sum()
    }

    pub(super) fn of_slot(&self, uid: u32, id: &ArcStr, slot: u16) -> Option<&LastHolder> {
        Some(&self.0.get(&uid)?.get(&(id.clone(), slot))?.holder)
    }

    /// Returns the holder that this claim has come after, among those of `first_generation` or later.
    ///
    /// For a path, that is whoever last held all of it, or one that has held a part of it since. Of
    /// those, one that may have left work unfinished goes first, and then the latest.
    pub(super) fn before(&self, row: &Row, first_generation: u64) -> Option<&LastHolder> {
        let view = &row.session;
        let claims = self.0.get(&view.uid)?;
        let counts = |claim: &&Arc<EndedClaim>| {
            (first_generation..view.generation).contains(&claim.holder.generation)
        };
        let same = claims.get(&(view.id.clone(), view.slot.unwrap_or(0))).filter(counts);
        if !row.memory.exclusion().is_path {
            return Some(&same?.holder);
        }

        // `whole` is the last claim that covered all of the path, and `parts` are those below it.
        let above = ids_above(&view.id).filter_map(|id| claims.get(&(id.into(), 0)));
        let above = above.filter(|claim| claim.is_path).filter(counts);
        let whole = above.chain(same).max_by_key(|claim| claim.ended);
        let parts = paths_below(claims, &view.id).filter(counts);
        // `add` drops the older parts, but a late change to one's session adds it again.
        let parts = parts.filter(|part| whole.is_none_or(|whole| part.ended > whole.ended));
        let candidates = parts.chain(whole);
        let last = candidates.max_by_key(|claim| (claim.holder.may_have_left_work(), claim.ended));
        Some(&last?.holder)
    }
}

fn paths_below<'a>(
    claims: &'a OfUser,
    id: &str,
) -> impl Iterator<Item = &'a Arc<EndedClaim>> + use<'a> {
    let prefix: ArcStr = prefix_below(id).into();
    // The root's prefix is its own id. No slot is this high, so the range leaves the root out.
    let from_prefix = claims.range((prefix.clone(), u16::MAX)..).map(|(_, claim)| claim);
    from_prefix
        .take_while(move |claim| claim.holder.id.starts_with(&*prefix))
        .filter(|claim| claim.is_path)
}
