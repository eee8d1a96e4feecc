//! Gathering the evidence for one look: the record, the owner and the endpoint, in that order. An
//! owner that is gone first cannot bind anything behind the probe's back.

use rustix::io::Errno;

use super::{Worker, session::Session};
use crate::{
    events::{Kind, Withdrawal, exit},
    evidence::socket::{self, SocketFile},
    registry::{
        Role,
        record::{Flaw, RecordFile},
    },
    sys::{
        dir::{Dir, DirId, is_absent},
        identity::as_user,
    },
    verdict::{Endpoint, Evidence, Owner, Reason},
};

/// All that one look saw. The files stay pinned until it is dropped.
pub struct Sight {
    /// The record, if it was read and still describes this session.
    pub record: Option<RecordFile>,
    /// The record no longer does.
    pub loss: Option<Withdrawal>,
    pub socket: Option<(Dir, SocketFile)>,
    pub evidence: Evidence,
}

impl Sight {
    pub fn socket_file(&self) -> Option<&SocketFile> {
        self.socket.as_ref().map(|(_, file)| file)
    }
}

impl Worker {
    pub(super) fn gather(&mut self, session: &mut Session) -> Sight {
        let named = session.claim.pid.is_some()
            || (self.registry.owner_env.is_some()
                && matches!(session.kind, Kind::Record | Kind::Detached));
        let evidence =
            Evidence { endpoint: Endpoint::None, owner: Owner::None, named, distrust: None };
        let mut sight = Sight { record: None, loss: None, socket: None, evidence };
        if session.has_record() {
            self.reread(session, &mut sight);
        }
        sight.evidence.owner = self.check_owner(session, named);
        self.probe(session, &mut sight);
        // A socket that went between the two checks may have gone with its owner.
        if sight.evidence.owner == Owner::Runs
            && matches!(sight.evidence.endpoint, Endpoint::Unbound | Endpoint::Missing)
        {
            sight.evidence.owner = self.check_owner(session, named);
            if sight.evidence.owner != Owner::Runs {
                self.probe(session, &mut sight);
            }
        }
        if let (Owner::Exiting { .. }, Some(file)) = (sight.evidence.owner, sight.socket_file()) {
            sight.evidence.owner = Owner::Exiting { socket_doomed: is_doomed(session, file) };
        }
        sight
    }

    fn reread(&mut self, session: &mut Session, sight: &mut Sight) {
        let opened = as_user(session.uid, || {
            let file = RecordFile::open(&session.path)?;
            Ok((!self.registry.assume_local && file.dir.is_remote()?, file))
        });
        let file = match opened {
            Ok((remote, file)) => {
                sight.evidence.distrust = remote.then_some(Reason::NetworkFilesystem);
                file
            }
            Err(error) if is_absent(error) => return sight.loss = Some(Withdrawal::RecordRemoved),
            Err(error) => {
                let owner =
                    Dir::containing(&session.path).and_then(|(dir, name)| dir.stat_of(name));
                match owner.is_ok_and(|stat| stat.st_uid != session.uid) {
                    true => sight.loss = Some(Withdrawal::Replaced),
                    false => sight.evidence.distrust = Some(error.into()),
                }
                return;
            }
        };
        if file.stat.st_uid != session.uid {
            return sight.loss = Some(Withdrawal::Replaced);
        }
        if session.parsed != Some(file.stamp) {
            match file.parse(&self.registry, &session.path) {
                Ok(Some(claim)) if claim.continues(&session.claim) => {
                    (session.claim.start_time, session.claim.starting) =
                        (claim.start_time, claim.starting);
                }
                Ok(Some(_)) | Err(Flaw::NotRegular) => {
                    return sight.loss = Some(Withdrawal::Replaced);
                }
                Ok(None) => return sight.loss = Some(Withdrawal::StoppedMatching),
                // It may be in mid-rewrite. The session stands, but the file is not ours to remove.
                Err(flaw) => {
                    session.parsed = None;
                    return self.note_flaw(
                        &session.path,
                        Role::Record,
                        session.about(&self.registry.name),
                        flaw,
                    );
                }
            }
            self.flaws.clear(&session.path);
            session.parsed = Some(file.stamp);
            session.findings.ownerless = None;
        }
        sight.record = Some(file);
    }

    fn check_owner(&mut self, session: &mut Session, named: bool) -> Owner {
        let Some(process) = session.process() else {
            return match session.findings.ownerless {
                // Its boot is over.
                _ if session.owner.is_some() => Owner::Gone,
                _ if !named => Owner::None,
                Some(Ok(())) => Owner::Gone,
                Some(Err(reason)) => Owner::Unknown(reason),
                None => Owner::Unknown(Reason::OwnerUnknown),
            };
        };
        // The hot path: a fresh report from the exit probe needs no word from /proc.
        let mut state = Owner::Leaving;
        let is_fresh =
            session.has(|trouble| trouble.exit.is_some() && trouble.waiting_since.is_none());
        if !is_fresh || session.life.has_ended() {
            let (checked, stat) = process.check();
            state = checked;
            if let Some(stat) = &stat {
                session.see_comm(&stat.comm);
            }
            if state.is_ending() {
                let status = stat
                    .and_then(|stat| stat.wait_status())
                    .or_else(|| self.watcher.exit_status(process));
                let known = &mut session.trouble().wait_status;
                *known = status.or(*known);
                // The probe's report has the details, and may have come in only now.
                self.watcher.drain_probes();
                self.collect_hints(Some(session));
            }
        }
        let Some(report) = session.trouble.as_ref().and_then(|trouble| trouble.exit.clone()) else {
            return state;
        };
        session.see_comm(&exit::comm(&report.comm));
        if state == Owner::Gone { state } else { Owner::Exiting { socket_doomed: false } }
    }

    fn probe(&mut self, session: &mut Session, sight: &mut Sight) {
        let Some(path) = session.claim.endpoint.clone() else { return };
        let was_bound = session.socket.filter(|_| session.life.seen_bound);
        let mut place = None;
        let probed = as_user(session.uid, || {
            let (dir, name) = Dir::containing(&path)?;
            let id = DirId::of(&dir.stat()?);
            // Watched before it is probed, so that no change falls in between.
            place =
                Some((id.place(name), self.tree.follow(path.parent().unwrap_or(&path), &dir, id)?));
            if !self.registry.assume_local && dir.is_remote()? {
                sight.evidence.distrust.get_or_insert(Reason::NetworkFilesystem);
            }
            let file = socket::probe(&dir, name, was_bound)?;
            Ok((dir, file))
        });
        if let Some((new, lease)) = place {
            self.move_to(session, new, lease);
        }
        sight.evidence.endpoint = match &probed {
            Ok((_, file)) if file.bound => Endpoint::Bound,
            Ok(_) => Endpoint::Unbound,
            Err(error) if is_absent(*error) => Endpoint::Missing,
            Err(Errno::NOTSOCK) => Endpoint::Unknown(Reason::EndpointNotSocket),
            Err(error) => Endpoint::Unknown((*error).into()),
        };
        sight.socket = probed.ok();
    }

    fn move_to(
        &mut self,
        session: &mut Session,
        place: crate::sys::dir::Place,
        lease: crate::registry::tree::Lease,
    ) {
        if let Some(current) = session.place.as_mut().filter(|(current, _)| *current == place) {
            return current.1 = lease;
        }
        self.sessions.set_place(session, Some((place, lease)));
        if session.names_endpoint() {
            let strays =
                self.sessions.at_places(place..=place).filter(|other| other.kind == Kind::Stray);
            strays
                .map(|stray| stray.key)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|key| self.queue_look(key));
        }
    }
}

/// Whether the kernel has shown that what is bound to this very file dies with the owner.
fn is_doomed(session: &Session, file: &SocketFile) -> bool {
    // An inode number alone will not do: a successor's file gets it as soon as the socket is released.
    let is_same_file = file.id.unique && session.socket == Some(file.id);
    let holder = session.holder.filter(|holder| holder.exact && is_same_file);
    holder.is_some_and(|holder| {
        session.has(|t| t.exit.as_ref().is_some_and(|exit| exit.dooms(holder.socket)))
    })
}
