//! Runs `examine.rs` on threads of its own, with one at a time for each user's trees. So a user whose
//! process hangs in the reading holds up one thread, and only the details of their own trees are missing.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use presenced_api::ListedProcess;
use tokio::sync::{Semaphore, oneshot};

use super::{SessionTree, examine, living_owners::LivingOwners};
use crate::{catch_up::unless_stalled, events::EventStore, pool::Progress};

/// A user can make each of many processes slow to read, and root's listing waits for every user.
const TIME_FOR_EACH_USER: Duration = Duration::from_secs(15);

/// No other lock is taken while this one is held.
#[derive(Default)]
pub struct Examiner(Mutex<HashMap<u32, Arc<UserSlot>>>);

struct UserSlot {
    /// The thread that examines this user's trees has the one permit.
    turn: Arc<Semaphore>,
    progress: Progress,
}

impl Examiner {
    /// Returns each tree with its members as they are now. The `unsure_users` may have sessions that the
    /// event store does not have yet.
    pub async fn examine(
        &self,
        trees: Vec<SessionTree>,
        event_store: &EventStore,
        unsure_users: impl IntoIterator<Item = u32>,
    ) -> Vec<(SessionTree, Vec<ListedProcess>)> {
        let mut owners = LivingOwners::default();
        if trees.iter().flat_map(|it| &it.tree.members).any(|member| member.is_orphan) {
            owners = LivingOwners::read(event_store, unsure_users);
        }
        let owners = Arc::new(owners);

        let mut by_user = BTreeMap::<u32, Vec<SessionTree>>::new();
        for tree in trees {
            by_user.entry(tree.session.uid).or_default().push(tree);
        }
        let examinations = by_user.into_iter().map(async |(uid, trees)| {
            let trees: Arc<[SessionTree]> = trees.into();
            let listings = match self.on_thread(uid, trees.clone(), owners.clone()).await {
                Some(listings) => listings,
                None => trees.iter().map(examine::unexamined).collect(),
            };
            Vec::from_iter(trees.iter().cloned().zip(listings))
        });
        join_all(examinations).await.into_iter().flatten().collect()
    }

    /// Returns `None` if the user's thread is stuck or too slow, or if none can be started.
    async fn on_thread(
        &self,
        uid: u32,
        trees: Arc<[SessionTree]>,
        owners: Arc<LivingOwners>,
    ) -> Option<Vec<Vec<ListedProcess>>> {
        let slot = self.slot_of(uid);
        let work = async {
            let permit = slot.turn.clone().acquire_owned().await.ok()?;
            let (sender, receiver) = oneshot::channel();
            let slot = slot.clone();
            let examine = move || {
                let listings = examine::examine(&trees, &owners, &slot.progress);
                slot.progress.begin_sleep();
                drop(permit);
                // This fails only if the caller has given up.
                let _ = sender.send(listings);
            };
            std::thread::Builder::new().name("examiner".into()).spawn(examine).ok()?;
            receiver.await.ok()
        };
        let work = unless_stalled(|| slot.progress.is_stalled(), work);
        tokio::time::timeout(TIME_FOR_EACH_USER, work).await.ok()?.ok()?
    }

    fn slot_of(&self, uid: u32) -> Arc<UserSlot> {
        let mut slots = self.0.lock();
        slots.retain(|_, slot| Arc::strong_count(slot) > 1);
        let new = || UserSlot { turn: Semaphore::new(1).into(), progress: Progress::default() };
        slots.entry(uid).or_insert_with(|| new().into()).clone()
    }
}
