//! `presenced explain`: what a registry makes of one file.

use std::{path::Path, sync::Arc};

use serde::Serialize;

use super::{Handle, Stalled, Worker, session::Session};
use crate::{
    events::{Kind, View},
    reaper::{FileKind, HiddenName, Keep},
    sources::{Key, Source},
    sys::{
        dir::{Dir, DirId},
        identity::as_user,
    },
    verdict::{Endpoint, Evidence, Owner, Verdict},
};

#[derive(Serialize)]
pub struct Explanation {
    registry: Arc<str>,
    kind: FileKind,
    session: Option<View>,
    evidence: Vec<String>,
    /// The reason of the `kept` event that applies, if one does.
    kept: Option<&'static str>,
    why: String,
}

impl Handle {
    /// Empty if this registry has nothing to do with `path`. `user` sees only their own files.
    pub async fn explain(
        &self,
        path: Arc<Path>,
        user: Option<u32>,
    ) -> Result<Vec<Explanation>, Stalled> {
        self.ask(move |worker| worker.explain(&path, user)).await
    }
}

impl Worker {
    fn explain(&mut self, path: &Arc<Path>, user: Option<u32>) -> Vec<Explanation> {
        let role = self.tree.role_of(path);
        let exists = || {
            as_user(user.unwrap_or(0), || {
                Dir::containing(path).and_then(|(dir, name)| dir.stat_of(name))
            })
            .is_ok()
        };
        if let Some(role) = role.filter(|_| self.sessions.at_path(path).is_none() && exists()) {
            self.visit(path.clone(), role);
        }
        self.concerned(path, user).into_iter().for_each(|(key, _)| self.look_afresh(key));
        self.conclude_inquiries();
        let sessions = self
            .concerned(path, user)
            .into_iter()
            .filter_map(|(key, kind)| Some((self.sessions.get(key)?, kind)));
        let found: Vec<_> =
            sessions.map(|(session, kind)| self.explain_session(session, kind)).collect();
        if !found.is_empty() {
            return found;
        }
        let is_visible = |uid| user.is_none_or(|user| user == uid);
        let flawed = self.flaws.files.get(path).filter(|flawed| is_visible(flawed.uid));
        let held = self.holds.get(path).filter(|hold| is_visible(hold.about.uid));
        let (kind, kept, why) = match (
            role,
            flawed,
            held.and(path.file_name()).and_then(HiddenName::parse),
        ) {
            (Some(role), Some(flawed), _) => {
                (role.into(), Some(Keep::Unreadable), format!("it is left alone: {}", flawed.flaw))
            }
            (Some(role), None, _) => {
                let why = "no session that you may see is there: the file is missing, is another user's, fails the registry's `require` or `match`, or is past its owner's limit";
                (role.into(), None, why.to_owned())
            }
            (None, _, Some(hidden)) => {
                (hidden.kind, None, "it is retracted, and is unlinked within a second".to_owned())
            }
            (None, _, None) => return Vec::new(),
        };
        let registry = self.registry.name.clone();
        vec![Explanation {
            registry,
            kind,
            session: None,
            evidence: Vec::new(),
            kept: kept.map(Into::into),
            why,
        }]
    }

    /// The sessions whose record, socket or companion this is.
    fn concerned(&self, path: &Path, user: Option<u32>) -> Vec<(Key, FileKind)> {
        let place = as_user(user.unwrap_or(0), || {
            let (dir, name) = Dir::containing(path)?;
            Ok(DirId::of(&dir.stat()?).place(name))
        });
        let sockets = place.into_iter().flat_map(|place| self.sessions.at_places(place..=place));
        let mut found: Vec<_> = sockets.map(|session| (session, FileKind::Socket)).collect();
        let neighbours =
            path.parent().map(|dir| self.sessions.under(&dir.into())).unwrap_or_default();
        for session in neighbours
            .into_iter()
            .filter_map(|key| self.sessions.get(key))
            .filter(|s| s.has_record())
        {
            if *session.path == *path {
                found.push((session, FileKind::Record));
            } else if self.registry.companions_of(&session.path).any(|companion| companion == path)
            {
                found.push((session, FileKind::Companion));
            }
        }
        found.retain(|(session, _)| user.is_none_or(|user| user == session.uid));
        found.into_iter().map(|(session, kind)| (session.key, kind)).collect()
    }

    fn explain_session(&self, session: &Session, kind: FileKind) -> Explanation {
        let trouble = session.trouble.as_deref();
        let kept = trouble
            .and_then(|t| if kind == FileKind::Socket { t.kept_socket } else { t.kept_record });
        let verdict = session.evidence.and_then(|evidence| session.life.clone().judge(&evidence));
        let subject =
            if session.kind == Kind::Stray { "no record names it, and it" } else { "the session" };
        let why = match (kept, verdict, self.flaws.files.get(&session.path)) {
            (_, None, Some(flawed)) => {
                format!("{subject} has ended, but its record is left alone: {}", flawed.flaw)
            }
            (Some(keep), None, _) => format!("{subject} has ended, but {}", keep.explanation()),
            (_, Some(Verdict::Alive), _) => format!("{subject} is alive"),
            (_, Some(Verdict::Indeterminate(reason)), _) => {
                format!("{subject} is indeterminate ({}): {}", reason.name(), reason.explanation())
            }
            _ => format!("{subject} is ending, and the file goes as soon as that is safe"),
        };
        Explanation {
            registry: self.registry.name.clone(),
            kind,
            session: session.row.as_ref().map(|row| row.session.clone()),
            evidence: session
                .evidence
                .map(|evidence| describe(session, evidence))
                .unwrap_or_default(),
            kept: kept.map(Into::into),
            why,
        }
    }
}

fn describe(session: &Session, evidence: Evidence) -> Vec<String> {
    let endpoint = match evidence.endpoint {
        Endpoint::None => "none".to_owned(),
        Endpoint::Bound => "a socket is bound to it".to_owned(),
        Endpoint::Unbound => "nothing is bound to it".to_owned(),
        Endpoint::Missing => "the file is missing".to_owned(),
        Endpoint::Abandoned => "the file is missing, and nothing is bound to its name".to_owned(),
        Endpoint::Unknown(reason) => reason.explanation(),
    };
    let pid = session.owner.as_ref().map(|owner| owner.process.pid).or(session.claim.pid);
    let process = pid.map_or("its process".to_owned(), |pid| format!("pid {pid}"));
    let owner = match evidence.owner {
        Owner::None => "not known".to_owned(),
        Owner::Runs => format!("{process} is running"),
        Owner::Leaving | Owner::Exiting { .. } => format!("{process} has begun to exit"),
        Owner::Gone => format!("{process} is gone"),
        Owner::Unknown(reason) => reason.explanation(),
    };
    let sources: Vec<&str> =
        session.watches.sources().into_iter().chain([Source::Probe]).map(Into::into).collect();
    vec![
        format!("endpoint: {endpoint}"),
        format!("owner: {owner}"),
        format!("watched by: {}", sources.join(", ")),
    ]
}
