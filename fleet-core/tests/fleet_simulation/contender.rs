//! A model of a process that takes the claim `fleet/job` whenever it can, and leads while it has it.
//!
//! It makes use of everything that it is promised: it leads until the last `held_for` runs out, or
//! until a quarter of a second after it is told of its loss.

use std::time::Duration;

use presenced_fleet_core::{Engine, Refusal, RequestId, RowKey};

pub const TIME_AFTER_LOSS: Duration = Duration::from_millis(250);

pub struct Contender {
    pub pid: u32,
    pub state: State,
    pub last_refusal: Option<Refusal>,
}

pub enum State {
    Idle,
    Asking(RequestId),
    Leading(Leadership),
}

/// Its times are the true ones, and not those of the host's clock.
pub struct Leadership {
    pub key: RowKey,
    pub promised_until: Duration,
    pub told_at: Option<Duration>,
}

impl Leadership {
    pub fn ends_at(&self) -> Duration {
        match self.told_at {
            Some(told_at) => self.promised_until.min(told_at + TIME_AFTER_LOSS),
            None => self.promised_until,
        }
    }

    /// Looks the claim up, on a host whose clock runs at this rate.
    pub fn look_up(&mut self, engine: &Engine, rate: f64, now: Duration) {
        if self.ends_at() <= now || self.told_at.is_some() {
            return;
        }
        let has_ended = match engine.replica().table.get(&self.key) {
            Some(row) => row.has_ended(),
            None => engine.is_in_contact(),
        };
        if has_ended {
            self.told_at = Some(now);
        } else if let Some(held_for) = engine.held_for(&self.key) {
            self.promised_until = now + held_for.div_f64(rate);
        }
    }
}

impl Contender {
    pub fn new(pid: u32) -> Self {
        Self { pid, state: State::Idle, last_refusal: None }
    }

    /// Returns its leadership, if it is acting as the leader.
    pub fn leadership(&self, now: Duration) -> Option<&Leadership> {
        match &self.state {
            State::Leading(leadership) if leadership.ends_at() > now => Some(leadership),
            _ => None,
        }
    }
}
