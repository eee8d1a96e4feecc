//! Lists the monitor's sessions, publishes the events up to that listing, and then corrects whatever
//! still differs from it. This is how a host catches up after it joins, and how a change that has no
//! event gets to etcd.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Result, anyhow, ensure};
use presenced_api::{Event, State, View};

use super::writer::Writer;
use crate::{
    backing::Releases, context::Context, guarantee::Guarantee, monitor::Listing,
    monitor_link::MonitorReply, replica::Replica,
};

pub struct Reconciling {
    step: Step,
    /// The sessions that have not ended. It is empty during the first step.
    living: Listing,
}

enum Step {
    Listing(MonitorReply<Listing>),
    EndingLostClaims,
    /// The stream is being opened at the cursor.
    Resuming(MonitorReply<bool>),
    /// The stream is being opened at the listing, as it cannot be at the cursor.
    Restarting(MonitorReply<bool>),
    Absorbing,
    /// The monitor is being asked how the `missing` sessions ended.
    ListingDead {
        reply: MonitorReply<Listing>,
        missing: Vec<View>,
    },
    Correcting(VecDeque<View>),
}

impl Reconciling {
    pub fn start(cx: &mut Context) -> Self {
        Self { step: Step::Listing(cx.monitor.list(None)), living: Listing::default() }
    }

    pub fn is_done(&self) -> bool {
        matches!(&self.step, Step::Correcting(sessions) if sessions.is_empty())
    }

    pub fn step(
        &mut self,
        writer: &mut Writer,
        replica: &Replica,
        guarantee: &Guarantee,
        releases: &mut Releases,
        cx: &mut Context,
    ) -> Result<bool> {
        let now = cx.clock.wall();
        self.step = match &mut self.step {
            Step::Listing(reply) => {
                let Some(result) = reply.take() else { return Ok(false) };
                self.living = result.map_err(|cause| anyhow!(cause))?;
                Step::EndingLostClaims
            }
            Step::EndingLostClaims => {
                // Another host gets a claim as soon as its end is published, so a holder that has just
                // been told of its loss must first have time to stop.
                if writer.host_keys.has_claim_missing_from(&self.living.sessions)
                    && !cx.clock.has_reached(guarantee.holders_stopped_at())
                {
                    return Ok(false);
                }
                for claim in writer.host_keys.claims_lost_early(replica) {
                    if writer.commit_if_full(cx) {
                        return Ok(true);
                    }
                    writer.host_keys.lose(&claim, now);
                }
                self.resume(writer, cx)
            }
            Step::Resuming(reply) => {
                let Some(result) = reply.take() else { return Ok(false) };
                if result.map_err(|cause| anyhow!(cause))? {
                    self.start_absorbing(writer)
                } else {
                    self.restart(cx)
                }
            }
            Step::Restarting(reply) => {
                let Some(result) = reply.take() else { return Ok(false) };
                let is_open = result.map_err(|cause| anyhow!(cause))?;
                ensure!(is_open, "the monitor has dropped the events that follow its own listing");
                // A host that has never published has no cursor, and has lost nothing.
                if writer.host_keys.host.cursor.replace(self.living.seq).is_some() {
                    writer.host_keys.add_host_event(Event::Gap { lost: None }, now);
                }
                self.start_absorbing(writer)
            }
            Step::Absorbing => {
                if !writer.has_absorbed(self.living.seq) {
                    return writer.absorb_until(self.living.seq, cx);
                }
                // A session that etcd has and the listing lacks has ended. The monitor may remember how.
                let missing = writer.host_keys.missing_from(&self.living.sessions, now);
                if missing.is_empty() {
                    Step::Correcting(std::mem::take(&mut self.living.sessions).into())
                } else {
                    Step::ListingDead { reply: cx.monitor.list(Some(State::Dead)), missing }
                }
            }
            Step::ListingDead { reply, missing } => {
                let Some(result) = reply.take() else { return Ok(false) };
                let dead = result.map_err(|cause| anyhow!(cause))?.sessions;
                let mut sessions = with_known_endings(std::mem::take(missing), dead);
                sessions.extend(std::mem::take(&mut self.living.sessions));
                Step::Correcting(sessions)
            }
            Step::Correcting(sessions) => {
                while !writer.commit_if_full(cx)
                    && let Some(session) = sessions.pop_front()
                {
                    let id = session.id.to_string();
                    let generation = session.generation;
                    // A backing claim that no fleet claim needs any more is released.
                    if !writer.host_keys.correct(session, now) {
                        releases.add(id, generation);
                    }
                }
                return Ok(true);
            }
        };
        Ok(true)
    }

    /// Opens the stream at the cursor. It is opened anew each time, which shows that the cursor and the
    /// listing belong to one log.
    fn resume(&self, writer: &mut Writer, cx: &mut Context) -> Step {
        writer.close_stream();
        let host = &writer.host_keys.host;
        match host.cursor {
            Some(cursor) if cursor <= self.living.seq => {
                Step::Resuming(cx.monitor.follow(cursor, host.log.clone()))
            }
            _ => self.restart(cx),
        }
    }

    fn restart(&self, cx: &mut Context) -> Step {
        Step::Restarting(cx.monitor.follow(self.living.seq, self.living.log.clone()))
    }

    fn start_absorbing(&self, writer: &mut Writer) -> Step {
        writer.note_stream_opened();
        writer.host_keys.host.log.clone_from(&self.living.log);
        Step::Absorbing
    }
}

/// Replaces each of the `missing` sessions with its entry in `dead`, if it has one.
fn with_known_endings(missing: Vec<View>, dead: Vec<View>) -> VecDeque<View> {
    let key = |view: &View| (view.generation, view.id.clone());
    let mut dead: BTreeMap<_, _> = dead.into_iter().map(|view| (key(&view), view)).collect();
    missing.into_iter().map(|view| dead.remove(&key(&view)).unwrap_or(view)).collect()
}
