//! How a session is looked at, and how often.

use alloc::vec::Vec;

use super::{
    Session,
    state::{Owner, Phase},
};
use crate::{
    Content, Doubt, Endpoint, Keep, Kind, Liveness, Moment, NamedHost, Observation, Part, Probe,
    Reading, Senses,
};

impl Session {
    /// The record, the owner and the endpoint, in that order. An owner that runs after the record was
    /// read was there when it was written, and one that is gone before the probe cannot bind behind it.
    pub fn observe(&self, senses: &mut impl Senses) -> Observation {
        let record = self.record.as_ref().map(|record| senses.record(record.parsed));
        let mut owner = self.check_owner(senses);
        let mut probe = self.probe(owner, senses);
        // A socket that went between the two checks may have gone with its owner.
        if owner == Some(Liveness::Runs)
            && matches!(probe, Some(Probe::Missing | Probe::Socket { bound: false, .. }))
        {
            owner = self.check_owner(senses);
            if owner != Some(Liveness::Runs) {
                probe = self.probe(owner, senses);
            }
        }
        let holder = self.socket.as_ref().and_then(|socket| socket.holder);
        let holder_let_go = probe == Some(Probe::Missing)
            && holder.is_some_and(|holder| {
                holder.descriptor.is_some_and(|at| senses.socket_at(at) != Some(holder.socket))
            });
        let was_retracted = self.ended().is_some_and(|ended| ended.retraction.is_some());
        let is_unbound = matches!(probe, Some(Probe::Socket { bound: false, .. }));
        let mut companions =
            |of, may_go: bool| if may_go { senses.companions(of) } else { Vec::new() };
        Observation {
            companions: companions(Part::Record, was_retracted),
            socket_companions: companions(Part::Socket, is_unbound),
            elsewhere: self.elsewhere(record.as_ref(), senses),
            record,
            owner,
            probe,
            holder_let_go,
            heir_let_go: self.heirs.as_ref().is_some_and(|heirs| heirs.has_let_go(senses)),
            guarded: senses.is_guarded(),
            tick: senses.tick(),
        }
    }

    /// A record that names this host settles where its owner is, whoever shares the filesystem. A socket
    /// file names no host, and another's can take its place.
    fn elsewhere(&self, record: Option<&Reading>, senses: &impl Senses) -> Option<Doubt> {
        let host = match record {
            Some(Reading::File { content: Content::Says(statement), .. }) => statement.host,
            _ => self.statement.host,
        };
        let is_remote = senses.is_remote(Part::Socket)
            || (host != NamedHost::This && senses.is_remote(Part::Record));
        match host {
            NamedHost::Other => Some(Doubt::OtherHost),
            _ => is_remote.then_some(Doubt::NetworkFilesystem),
        }
    }

    fn check_owner(&self, senses: &mut impl Senses) -> Option<Liveness> {
        Some(match self.owner {
            Owner::Known { process, exited: false } => senses.process(process),
            // The first look after the kernel's report is the one that a retraction waits for.
            Owner::Known { .. } if self.waits.since.is_none() => Liveness::Exiting,
            Owner::Known { process, .. } => match senses.process(process) {
                Liveness::Gone => Liveness::Gone,
                _ => Liveness::Exiting,
            },
            Owner::EarlierBoot => Liveness::Gone,
            _ if !self.is_named() => return None,
            Owner::Nobody => Liveness::Gone,
            Owner::Unsure { doubt, .. } => Liveness::Unknown(doubt),
            Owner::Unsought => Liveness::Unknown(Doubt::OwnerUnknown),
        })
    }

    fn probe(&self, owner: Option<Liveness>, senses: &mut impl Senses) -> Option<Probe> {
        let path = self.statement.endpoint.as_ref()?;
        // While its owner exits, a doomed socket ends the session, bound or not. Taken as bound, its
        // own file cannot go.
        let is_exiting = owner == Some(Liveness::Exiting) && !self.has_ended();
        let doomed = self.socket.as_ref().filter(|s| s.was_bound && s.doomed && is_exiting);
        Some(match doomed.filter(|socket| senses.is_still(path, socket.id)) {
            Some(socket) => Probe::Socket { id: socket.id, bound: true },
            // The probe that first met the file waited for its `bind`.
            None => senses.endpoint(path, self.socket()),
        })
    }

    /// Whether it could change with no event to say so, given what its watches see.
    pub fn needs_polling(&self, sees_exit: bool, sees_close: bool) -> bool {
        let Some(evidence) = self.evidence.filter(|_| !self.is_waiting()) else { return false };
        match (self.ended(), evidence.endpoint) {
            (Some(_), Endpoint::Bound | Endpoint::Doomed | Endpoint::Unknown(_)) => true,
            _ if self.record.as_ref().is_some_and(|record| record.writer.is_some()) => true,
            // A successor may have written the record that could not be read.
            _ if matches!(evidence.distrust, Some(Doubt::CheckFailed(_))) => true,
            (Some(ended), _) => [ended.record_kept, ended.socket_kept].iter().any(|kept| {
                matches!(
                    kept,
                    Some(
                        Keep::Unverifiable
                            | Keep::RemoveFailed(_)
                            | Keep::OwnerRuns
                            | Keep::SharedDirectory
                    )
                ) || (*kept == Some(Keep::LockFile) && !self.is_lock_file())
            }),
            _ if !matches!(self.phase, Phase::Live) || self.has_passed_to_heir() => true,
            // A watch that was set in mid-exit may have come too late.
            _ if evidence.owner.is_some_and(Liveness::is_in_mid_exit) => true,
            (None, Endpoint::None) => !sees_exit,
            // It ends with its owner, though another process may keep its endpoint open.
            (None, _) if self.kind() == Kind::Claim => !(sees_exit && sees_close),
            (None, _) => !sees_close,
        }
    }

    /// Whether a quick check that its owner runs and its socket is bound may stand in for a look.
    pub fn allows_quick_check(&self, now: Moment) -> bool {
        let seeks_holder = self.socket.as_ref().is_some_and(|socket| socket.is_due_a_search(now));
        matches!(self.phase, Phase::Live)
            && self.waits.since.is_none()
            && !seeks_holder
            && !self.has_passed_to_heir()
    }
}
