//! `Fleet` shares the engine among this program's tasks, which all run on one thread. A task gives it
//! inputs, reads its state, or waits for that to change.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use arcstr::ArcStr;
use parking_lot::Mutex;
use presenced_api::Time;
use presenced_fleet_core::{
    Action, Answer, Config, Engine, Input, Now, Refusal, Request, RequestId,
};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::{oneshot, watch};

/// The argument through which a route gets the `Fleet`.
pub type WithFleet = axum::extract::State<Arc<Fleet>>;

pub struct Fleet {
    /// This host's name in the fleet.
    pub host: ArcStr,
    pub started: Time,
    engine: watch::Sender<Engine>,
    clients: Mutex<Clients>,
    is_stopping: watch::Sender<bool>,
}

/// The clients that wait for the engine's answer.
#[derive(Default)]
struct Clients {
    last_id: RequestId,
    waiting: BTreeMap<RequestId, oneshot::Sender<Answer>>,
}

fn now() -> Now {
    let uptime = clock_gettime(ClockId::Boottime).try_into().unwrap_or_default();
    Now { uptime, wall: Time::now() }
}

impl Fleet {
    pub fn new(config: Config) -> Self {
        Self {
            host: config.host.clone(),
            started: Time::now(),
            engine: watch::Sender::new(Engine::new(config, now())),
            clients: Mutex::default(),
            is_stopping: watch::Sender::new(false),
        }
    }

    pub fn handle(&self, input: Input) {
        self.engine.send_modify(|engine| engine.handle(input, now()));
    }

    /// Returns a receiver that is woken by each input.
    pub fn subscribe(&self) -> watch::Receiver<Engine> {
        self.engine.subscribe()
    }

    pub fn next_action(&self) -> Option<Action> {
        let mut action = None;
        self.engine.send_if_modified(|engine| {
            action = engine.next_action();
            // Taking an action changes nothing that the other tasks read, so none is woken.
            false
        });
        action
    }

    pub fn time_to_next_deadline(&self) -> Option<Duration> {
        Some(self.engine.borrow().next_deadline()?.saturating_sub(now().uptime))
    }

    /// Returns the engine as of its last input. Keep the result only briefly: it blocks all inputs.
    pub fn engine(&self) -> watch::Ref<'_, Engine> {
        self.engine.borrow()
    }

    /// Returns the engine as of this moment, for an answer that depends on the time.
    pub fn engine_now(&self) -> watch::Ref<'_, Engine> {
        self.engine.send_if_modified(|engine| {
            let now = now();
            // The other tasks need waking only if a deadline has passed.
            let is_due = engine.next_deadline().is_some_and(|deadline| deadline <= now.uptime);
            engine.handle(Input::Tick, now);
            is_due
        });
        self.engine()
    }

    /// Returns once the engine meets the condition.
    pub async fn until(&self, condition: impl FnMut(&Engine) -> bool) {
        let _ = self.subscribe().wait_for(condition).await;
    }

    /// Gives the engine a client's request, and returns its answer. Dropping this cancels the request.
    pub async fn ask(&self, request: Request) -> Answer {
        let (sender, answer) = oneshot::channel();
        let id = {
            let mut clients = self.clients.lock();
            clients.last_id.0 += 1;
            let id = clients.last_id;
            clients.waiting.insert(id, sender);
            id
        };
        let _cancel = CancelOnDrop { fleet: self, id };
        self.handle(Input::Request(id, request));
        tokio::select! {
            biased;
            Ok(answer) = answer => answer,
            () = self.until_stopping() => {
                Err(Refusal::NoEtcd("presenced-fleet is stopping".to_owned()))
            }
        }
    }

    pub fn deliver(&self, id: RequestId, answer: Answer) {
        if let Some(sender) = self.clients.lock().waiting.remove(&id) {
            let _ = sender.send(answer);
        }
    }

    /// Ends all waits, because the driver has stopped.
    pub fn stop(&self) {
        self.is_stopping.send_replace(true);
    }

    pub async fn until_stopping(&self) {
        let _ = self.is_stopping.subscribe().wait_for(|is_stopping| *is_stopping).await;
    }
}

struct CancelOnDrop<'a> {
    fleet: &'a Fleet,
    id: RequestId,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        let was_waiting = self.fleet.clients.lock().waiting.remove(&self.id).is_some();
        if was_waiting {
            self.fleet.handle(Input::Cancel(self.id));
        }
    }
}
