//! The kinds of fault, and the choice of each one's victim.

use std::fmt;

use fastrand::Rng;

use super::stage::{NAMES, Stage};

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    DiskStalled,
    MemberCutOff,
    MemberKilled,
    MemberFrozen,
    HostCutOff,
    FleetKilled,
    FleetFrozen,
    MonitorKilled,
    MonitorFrozen,
    CommandKilled,
    OuterSupervisorKilled,
    InnerSupervisorKilled,
}

/// The faults of one round, which are dealt in random order.
pub const DECK: [Kind; 16] = [
    Kind::DiskStalled,
    Kind::DiskStalled,
    Kind::DiskStalled,
    Kind::DiskStalled,
    Kind::MemberCutOff,
    Kind::MemberKilled,
    Kind::MemberFrozen,
    Kind::HostCutOff,
    Kind::HostCutOff,
    Kind::FleetKilled,
    Kind::FleetFrozen,
    Kind::MonitorKilled,
    Kind::MonitorFrozen,
    Kind::CommandKilled,
    Kind::OuterSupervisorKilled,
    Kind::InnerSupervisorKilled,
];

/// What a fault makes unhealthy while it lasts.
#[derive(Clone, Copy, PartialEq)]
pub enum Victim {
    Member(usize),
    Host(usize),
    /// One process of the current leader is killed, which is over at once.
    Leader,
}

#[derive(Clone, Copy)]
pub struct Fault {
    pub kind: Kind,
    pub victim: Victim,
}

impl Fault {
    /// Picks a victim that has no fault yet. etcd's leader and the claim's holder are the likeliest.
    pub fn aim(kind: Kind, stage: &Stage, rng: &mut Rng) -> Self {
        let mut pick = |victim: fn(usize) -> Victim, favourite: Option<usize>| {
            let mut candidates = vec![0, 1, 2];
            if let Some(favourite) = favourite {
                candidates.extend([favourite; 3]);
            }
            candidates.retain(|index| !stage.has_fault(victim(*index)));
            victim(rng.choice(candidates).expect("a burst has at most three faults"))
        };
        let victim = match kind {
            Kind::DiskStalled | Kind::MemberCutOff | Kind::MemberKilled | Kind::MemberFrozen => {
                pick(Victim::Member, stage.etcd_leader().map(|(index, _)| index))
            }
            Kind::CommandKilled | Kind::OuterSupervisorKilled | Kind::InnerSupervisorKilled => {
                Victim::Leader
            }
            _ => pick(Victim::Host, stage.leader().map(|(host, _)| host)),
        };
        Self { kind, victim }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.kind.into())?;
        match self.victim {
            Victim::Member(index) => write!(f, " m{index}"),
            Victim::Host(index) => write!(f, " {}", NAMES[index]),
            Victim::Leader => Ok(()),
        }
    }
}
