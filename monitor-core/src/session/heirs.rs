//! An inherited claim, which lasts for as long as its command runs or any process has its baton.

use super::{Session, Step};
use crate::{
    Action, Baton, Descriptor, Doubt, Evidence, HeirSearch, Inheritance, Liveness, Observation,
    Question, Senses, Verdict, time::Backoff,
};

#[derive(Clone, Debug)]
pub struct Heirs {
    pub inheritance: Inheritance,
    /// Where the heir that is the owner has the baton.
    descriptor: Option<Descriptor>,
    /// A search that found no heir. Unless that was final, it lasts until the next recheck.
    miss: Option<HeirSearch>,
    /// How many searches in a row have missed.
    misses: u8,
}

impl Heirs {
    pub fn new(inheritance: Inheritance) -> Self {
        Self { inheritance, descriptor: None, miss: None, misses: 0 }
    }

    /// Whether the owner is an heir that is not known to have the baton still.
    pub fn has_let_go(&self, senses: &mut impl Senses) -> bool {
        let Inheritance { baton, has_passed } = self.inheritance;
        has_passed && self.descriptor.is_none_or(|at| senses.socket_at(at) != Some(baton.socket))
    }

    pub fn recheck(&mut self) {
        self.miss = self.miss.filter(|miss| *miss == HeirSearch::Closed);
    }
}

impl Session {
    /// The first baton stands, since descendants may have it already.
    pub(super) fn inherit(&mut self, baton: Baton, step: &mut Step) {
        let inheritance = Inheritance { baton, has_passed: false };
        self.heirs.get_or_insert_with(|| Heirs::new(inheritance).into());
        step.push(Action::Remember);
    }

    /// An heir can close the baton with no event to say so.
    pub(super) fn has_passed_to_heir(&self) -> bool {
        self.heirs.as_ref().is_some_and(|heirs| heirs.inheritance.has_passed)
    }

    /// `None` until a search has answered.
    pub(super) fn claim_verdict(
        &mut self,
        seen: &Observation,
        evidence: Evidence,
        step: &mut Step,
    ) -> Option<Verdict> {
        let Some(heirs) = &self.heirs else {
            // A plain claim is its owner's alone, whatever has become of the endpoint.
            return Some(if seen.owner_has_ended() { Verdict::Dead } else { evidence.verdict() });
        };
        let Heirs { inheritance: Inheritance { baton, .. }, miss, misses, .. } = **heirs;
        Some(match miss {
            // It has the baton until its exit is over.
            _ if seen.owner.is_some_and(Liveness::is_in_mid_exit) => Verdict::LookAgain,
            _ if seen.owner != Some(Liveness::Gone) && !seen.heir_let_go => {
                match evidence.verdict() {
                    Verdict::Dead => Verdict::Indeterminate(Doubt::EndpointUnbound),
                    verdict => verdict,
                }
            }
            Some(HeirSearch::Closed) => Verdict::Dead,
            // An heir can slip through one search by forking or exiting at the right moment.
            Some(_) if misses == 1 && self.look_again(Backoff::DOUBT, step) => return None,
            Some(HeirSearch::Failed(doubt)) => Verdict::Indeterminate(doubt),
            Some(_) => Verdict::Indeterminate(Doubt::OwnerUnknown),
            None => {
                let subject = self.subject(seen, step.now);
                let (owner, holder, overlay, name) = Default::default();
                self.ask(
                    Question { subject, owner, holder, overlay, name, heir: Some(baton) },
                    step,
                );
                return None;
            }
        })
    }

    pub(super) fn settle_heir(&mut self, search: HeirSearch, step: &mut Step) {
        let (owner, has_ended) = (self.owner(), self.has_ended());
        let Some(heirs) = self.heirs.as_mut().filter(|_| !has_ended) else { return };
        let HeirSearch::Found(descriptor) = search else {
            (heirs.miss, heirs.misses) = (Some(search), heirs.misses.saturating_add(1));
            return;
        };
        let inheritance = Inheritance { has_passed: true, ..heirs.inheritance };
        **heirs = Heirs { descriptor: Some(descriptor), ..Heirs::new(inheritance) };
        if owner != Some(descriptor.process) {
            self.waits.since = None;
            self.adopt(Some(descriptor.process), step);
        }
    }
}
