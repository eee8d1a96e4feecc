//! Names the backing claims, and releases those that are no longer wanted.
//!
//! For each fleet claim that is held on this host, the engine takes a `local` claim on the monitor on
//! the holder's behalf, so that the monitor reports the holder's death.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use presenced_api::LOCAL;

use crate::{
    config::{Config, RETRY},
    context::Context,
    keys::Claim,
    monitor_link::MonitorReply,
};

/// The start of the id of every backing claim.
const BACKING_PREFIX: &str = "fleet:";
const REMEMBERED_TOKENS: usize = 4096;

/// Returns the id of the backing claim for a user's fleet claim.
pub fn backing_id(uid: u32, id: &str) -> String {
    format!("{BACKING_PREFIX}{uid}:{id}")
}

/// Returns whether one of the monitor's sessions is a backing claim of ours.
pub fn is_backing(uid: u32, registry: &str, id: &str, config: &Config) -> bool {
    registry == LOCAL && id.starts_with(BACKING_PREFIX) && uid == config.uid
}

impl Claim {
    pub(crate) fn backing_id(&self) -> String {
        backing_id(self.session.uid, &self.session.id)
    }
}

/// The backing claims that are to be released. Each is tried until the monitor has answered.
///
/// No claim may be granted while one is left. If the same process asked again, the monitor would renew
/// the old backing claim, and the late release would then end the new fleet claim under its holder.
#[derive(Default)]
pub struct Releases {
    /// The id and generation of each.
    queue: VecDeque<(String, u64)>,
    /// The tokens of the fleet claims that were released most recently. The replica can show one as held
    /// for a little longer, and it must not be granted in that time.
    released_tokens: BTreeSet<u64>,
    reply: Option<MonitorReply<()>>,
    paused_until: Duration,
}

impl Releases {
    pub fn add(&mut self, id: String, generation: u64) {
        let release = (id, generation);
        if !self.queue.contains(&release) {
            self.queue.push_back(release);
        }
    }

    pub fn add_for(&mut self, claim: &Claim) {
        self.add(claim.backing_id(), claim.backing);
        if self.released_tokens.len() == REMEMBERED_TOKENS {
            self.released_tokens.pop_first();
        }
        self.released_tokens.insert(claim.session.generation);
    }

    /// Returns whether this claim has been released lately, or is about to be.
    pub fn was_released(&self, claim: &Claim) -> bool {
        self.released_tokens.contains(&claim.session.generation)
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn is_pending_for(&self, claim: &Claim) -> bool {
        self.queue.contains(&(claim.backing_id(), claim.backing))
    }

    pub fn step(&mut self, cx: &mut Context) -> bool {
        let Some((id, generation)) = self.queue.front() else { return false };
        let Some(reply) = &mut self.reply else {
            if !cx.clock.has_reached(self.paused_until) {
                return false;
            }
            self.reply = Some(cx.monitor.release(id.clone(), *generation));
            return true;
        };
        let Some(result) = reply.take() else { return false };
        self.reply = None;
        match result {
            Ok(()) => {
                self.queue.pop_front();
            }
            Err(cause) => {
                cx.obstacle.raise(cause);
                self.paused_until = cx.after(RETRY);
            }
        }
        true
    }
}
