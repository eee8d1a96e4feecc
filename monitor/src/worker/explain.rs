//! `presenced explain`: what a registry makes of one file.

use std::{path::Path, sync::Arc};

use presenced_core::{Endpoint, Evidence, FileKind, Keep, Kind, Liveness, Part, Verdict};
use serde::Serialize;

use super::{Handle, Stalled, Worker, tracked::Tracked};
use crate::{
    events::{View, Words},
    registry::hidden::HiddenName,
    sources::{Key, Source},
    sys::{
        dir::{Dir, DirId},
        identity::as_user,
    },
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
        let selected = path.clone();
        let select = move |worker: &mut Worker| {
            worker.admit_if_present(&selected, user);
            worker.concerned(&selected, user).into_iter().map(|(key, _)| key).collect()
        };
        self.ask_afresh(select, move |worker| worker.explain(&path, user)).await
    }
}

impl Worker {
    fn admit_if_present(&mut self, path: &Arc<Path>, user: Option<u32>) {
        let stat = || {
            as_user(user.unwrap_or(0), || {
                Dir::containing(path).and_then(|(dir, name)| dir.stat_of(name))
            })
        };
        if let Some(role) = self
            .tree
            .role_of(path)
            .filter(|_| self.sessions.at_path(path).is_none() && stat().is_ok())
        {
            self.visit(path.clone(), role);
        }
    }

    fn explain(&self, path: &Arc<Path>, user: Option<u32>) -> Vec<Explanation> {
        let role = self.tree.role_of(path);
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
            .filter(|s| s.session.kind().has_record() && s.session.holds_path())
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

    fn explain_session(&self, tracked: &Tracked, kind: FileKind) -> Explanation {
        let session = &tracked.session;
        let kept = session.kept(if kind == FileKind::Socket { Part::Socket } else { Part::Record });
        let verdict = session.evidence().filter(|_| !session.has_ended()).map(Evidence::verdict);
        let subject = if session.kind() == Kind::Stray {
            "no record names it, and it"
        } else {
            "the session"
        };
        let why = match (kept, verdict, self.flaws.files.get(&tracked.path)) {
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
            session: tracked.row.as_ref().map(|row| row.session.clone()),
            evidence: session
                .evidence()
                .map(|evidence| describe(tracked, evidence))
                .unwrap_or_default(),
            kept: kept.map(Into::into),
            why,
        }
    }
}

fn describe(tracked: &Tracked, evidence: Evidence) -> Vec<String> {
    let endpoint = match evidence.endpoint {
        Endpoint::None => "none".to_owned(),
        Endpoint::Bound | Endpoint::Doomed => "a socket is bound to it".to_owned(),
        Endpoint::Unbound | Endpoint::Closed => "nothing is bound to it".to_owned(),
        Endpoint::Missing => "the file is missing".to_owned(),
        Endpoint::Abandoned => "the file is missing, and nothing is bound to its name".to_owned(),
        Endpoint::Unknown(reason) => reason.explanation(),
    };
    let process = tracked.pid().map_or("its process".to_owned(), |pid| format!("pid {pid}"));
    let owner = match evidence.owner {
        None => "not known".to_owned(),
        Some(Liveness::Runs) => format!("{process} is running"),
        Some(Liveness::Leaving | Liveness::Exiting) => format!("{process} has begun to exit"),
        Some(Liveness::Gone) => format!("{process} is gone"),
        Some(Liveness::Unknown(doubt)) => doubt.explanation(),
    };
    let sources: Vec<&str> =
        tracked.watches.sources().into_iter().chain([Source::Probe]).map(Into::into).collect();
    vec![
        format!("endpoint: {endpoint}"),
        format!("owner: {owner}"),
        format!("watched by: {}", sources.join(", ")),
    ]
}
