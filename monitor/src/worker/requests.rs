//! What the API and the monitor ask of a worker.

use std::sync::Arc;

use presenced_core::{Input, Objection, Withdrawal};

use super::{Handle, Stage, Stalled, Worker, agenda::Job};
use crate::{
    events::{Actor, View},
    sources::Key,
    survey::locks::LockTable,
};

/// How often a request waits for a survey. One answer can raise the next question.
const ROUNDS: u8 = 4;

pub enum Refusal {
    NotFound,
    Held(Box<View>),
    NoSuchProcess,
    OtherUsersProcess,
    TooMany(usize),
    /// The sequence number cannot be stored, so a generation would be no fencing token.
    NoFence,
    NotReaped(Objection),
    Failed(rustix::io::Errno),
}

pub type Granted<T> = Result<Result<T, Refusal>, Stalled>;

impl Handle {
    /// Returns once the journal has this id's state as of now.
    pub async fn check(&self, id: Arc<str>, uid: Option<u32>) -> Result<(), Stalled> {
        self.ask_afresh(move |worker| worker.sessions.with_id(&id, uid), |_| ()).await
    }

    /// Succeeds if the id has a session that is not alive, and all such have lost their own file.
    pub async fn reap(&self, id: Arc<str>, uid: u32, by: Actor) -> Granted<()> {
        let locks = tokio::task::spawn_blocking(LockTable::read).await.or(Err(Stalled))?;
        let select = move |worker: &mut Worker| worker.sessions.with_id(&id, Some(uid));
        self.ask_afresh(select.clone(), move |worker| {
            let mut objections = Vec::new();
            for key in select(worker) {
                if let Some(file) = worker.sessions.get(key).and_then(|tracked| tracked.file) {
                    worker.drive(key, Some(Input::Locks(locks.report(file))), None);
                }
                objections.push(worker.advance(key, None, Some(&by)));
            }
            Objection::overall(&objections).map_or(Ok(()), |why| Err(Refusal::NotReaped(why)))
        })
        .await
    }

    /// With `unwatch`, its sessions are withdrawn. Otherwise the next start takes them up.
    pub fn stop(&self, unwatch: bool) {
        self.tell(move |worker| {
            worker.enter(Stage::Stopping);
            for key in worker.sessions.keys().into_iter().filter(|_| unwatch) {
                worker.tell(key, Input::Withdraw(Withdrawal::Unwatched));
            }
        });
    }

    /// Has the sessions that `select` gives checked now, surveys included, and then asks.
    pub(super) async fn ask_afresh<T: Send + 'static>(
        &self,
        select: impl Fn(&mut Worker) -> Vec<Key> + Send + 'static,
        question: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Result<T, Stalled> {
        self.exchange(|worker, reply| {
            select(worker).into_iter().for_each(|key| worker.tell(key, Input::Recheck));
            worker.when_settled(select, ROUNDS, |worker| drop(reply.send(question(worker))));
        })
        .await
    }
}

impl Worker {
    fn when_settled(
        &mut self,
        select: impl Fn(&mut Self) -> Vec<Key> + Send + 'static,
        rounds: u8,
        work: impl FnOnce(&mut Self) + Send + 'static,
    ) {
        let keys = select(self);
        let mut sessions = keys.into_iter().filter_map(|key| self.sessions.get(key));
        if rounds == 0 || !sessions.any(|tracked| tracked.session.is_waiting()) {
            return work(self);
        }
        let again = move |worker: &mut Self| worker.when_settled(select, rounds - 1, work);
        self.surveys.then(Job::Request(Box::new(again)), &mut self.agenda);
    }
}
