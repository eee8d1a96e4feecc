//! What the hosts' processes do: contenders ask for the claim and lead, and agents start and die.

use presenced_fleet_core::{Answer, Input, RequestId};

use super::World;
use crate::{
    contender::{Leadership, State},
    faults::Fault,
    judge::Judge,
};

impl World {
    /// Lets the contender act, and starts or kills an agent now and then.
    pub(super) fn run_processes(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        if self.is_busy && !host.monitor.is_down && self.rng.u8(..100) < self.setup.agent_churn {
            match self.rng.choice(host.agents()) {
                Some(pid) if self.rng.bool() || host.agents().len() > 3 => host.kill(pid),
                _ => _ = host.start_agent(self.now),
            }
            self.run_monitor(index);
        }
        if self.is_busy && self.rng.u8(..100) < self.setup.contender_churn {
            self.replace_contender(index);
        }
        let host = &mut self.hosts[index];
        let can_ask = host.engine.is_some() && !self.faults.contains(&Fault::FleetFrozen(index));
        match &host.contender.state {
            State::Leading(leadership) if leadership.ends_at() <= self.now => {
                // One that was told of its loss need not exit for the claim to pass on.
                if leadership.told_at.is_some() && self.rng.bool() {
                    host.contender.state = State::Idle;
                } else {
                    self.replace_contender(index);
                }
            }
            State::Leading(_) if can_ask => self.give(index, Input::Tick),
            State::Idle if can_ask && self.is_busy => {
                let id = RequestId(host.next_id().into());
                host.contender.state = State::Asking(id);
                let request = host.claim_request();
                self.give(index, Input::Request(id, request));
            }
            _ => {}
        }
    }

    pub(super) fn replace_contender(&mut self, host: usize) {
        if let Some(id) = self.hosts[host].replace_contender() {
            self.give(host, Input::Cancel(id));
        }
        self.run_monitor(host);
    }

    pub(super) fn take_answer(&mut self, index: usize, id: RequestId, answer: Answer) {
        let host = &mut self.hosts[index];
        if !matches!(host.contender.state, State::Asking(asked) if asked == id) {
            self.answers.insert(id, answer);
            return;
        }
        host.contender.state = State::Idle;
        match answer {
            Ok(grant) => {
                let grant = grant.unwrap();
                let leadership = Leadership {
                    key: grant.claim.row().key(),
                    promised_until: self.now + grant.held_for.div_f64(host.rate),
                    told_at: None,
                };
                Judge::check_grant(self, index, leadership.key.generation);
                self.hosts[index].contender.state = State::Leading(leadership);
            }
            Err(refusal) => host.contender.last_refusal = Some(refusal),
        }
    }
}
