//! `presenced explain`: says in words what one user's engine makes of one file.
//!
//! The *engine* is the part that judges that user's sessions. A session's files are its *record* (a
//! pidfile or the like), its socket, and the *companions* that are removed with them.

use std::{path::Path, sync::Arc};

use arcstr::ArcStr;
use presenced_api::View;
use presenced_core::{
    Doubt, Endpoint, Engine, Evidence, FileKind, KeepReason, Kind, Liveness, Role, Session,
    SessionFile, SessionKey, Verdict,
};

use super::{reporter::Reporter, row, tools::Tools, watches::SessionWatches};
use crate::{
    events::Reason,
    evidence::process::Stat,
    pool::{Explanation, Located},
    search,
    sources::Source,
    sys::{
        as_path,
        dir::{Dir, DirId},
        file_path,
        identity::as_user,
    },
};

/// Walks to a path with the rights of `viewer`. That can hang, so no worker may call it.
pub fn locate(path: Arc<Path>, viewer: Option<u32>) -> Located {
    let found = as_user(viewer.unwrap_or(0), || {
        let (dir, name) = Dir::containing(&path)?;
        let owner = dir.stat_of(name).and_then(|_| dir.user_of(name)).ok();
        Ok((DirId::of(&dir.stat()?).entry(name), owner))
    });
    match found {
        Ok((entry, owner)) => Located { path, entry: Some(entry), owner, viewer },
        Err(_) => Located { path, entry: None, owner: None, viewer },
    }
}

/// Returns a line that names the process which has a socket open, if `viewer` may know of it. This
/// searches every process, so no worker may call it.
pub fn describe_holder(socket: u32, viewer: Option<u32>) -> String {
    let holder = search::oldest_holder(socket, viewer.unwrap_or(0), &|| ()).ok().flatten();
    match holder.and_then(|holder| Stat::read(holder.process.pid).ok()) {
        Some(stat) => {
            format!("holder: {}[{}] has the socket open", stat.comm, { stat.process.pid })
        }
        None => "holder: no process that you may see has the socket open".to_owned(),
    }
}

/// One user's sessions, with all that the driver knows of them.
pub struct Sessions<'a> {
    engine: &'a Engine,
    reporter: &'a Reporter,
    watches: &'a SessionWatches,
    uid: u32,
}

impl<'a> Sessions<'a> {
    pub fn of(
        engine: &'a Engine,
        reporter: &'a Reporter,
        watches: &'a SessionWatches,
        uid: u32,
    ) -> Self {
        Self { engine, reporter, watches, uid }
    }

    pub fn view(&self, key: SessionKey) -> Option<View> {
        Some(self.reporter.details(key).row()?.session.clone())
    }

    /// Returns the sessions whose record, socket or companion this file is.
    pub fn concerned(&self, file: &Located, tools: &Tools) -> Vec<(SessionKey, FileKind)> {
        let mut found = Vec::new();
        if let Some(entry) = file.entry {
            for (uid, key) in tools.endpoints().index().sessions_at(entry..=entry) {
                if uid == self.uid {
                    found.push((key, FileKind::Socket));
                }
            }
            // A socket's companions are in the same directory as the socket.
            let neighbours = tools.endpoints().index().sessions_at(entry.dir().entries());
            for (uid, key) in neighbours {
                if uid == self.uid && self.is_socket_companion(key, &file.path, tools) {
                    found.push((key, FileKind::Companion));
                }
            }
        }
        let Some(directory) = file.path.parent() else { return found };
        let name = file.path.file_name().unwrap_or_default();
        for key in self.engine.sessions_under(&file_path(directory)) {
            let Some(session) = self.engine.session(key) else { continue };
            let record = as_path(session.path());
            if !session.kind().has_record() {
                continue;
            }
            if record == &*file.path {
                found.push((key, FileKind::Record));
            } else if record.parent() == Some(directory)
                && tools.registry().has_companion_named(record, Role::Record, name)
            {
                found.push((key, FileKind::Companion));
            }
        }
        // A file can be a companion of both a session's record and its socket.
        found.sort_by_key(|(key, _)| *key);
        found.dedup();
        found
    }

    /// Only the names are compared, because the two paths may reach their directory in different ways.
    fn is_socket_companion(&self, key: SessionKey, file: &Path, tools: &Tools) -> bool {
        let Some(session) = self.engine.session(key) else { return false };
        let Some(socket) = &session.info().endpoint else { return false };
        let name = file.file_name().unwrap_or_default();
        tools.registry().has_companion_named(as_path(socket), Role::Socket, name)
    }

    pub fn explain(&self, file: &Located, tools: &Tools) -> Vec<Explanation> {
        let registry = &tools.registry().name;
        let mut explanations = Vec::new();
        for (key, kind) in self.concerned(file, tools) {
            if let Some(session) = self.engine.session(key) {
                explanations.push(self.explain_session(key, session, kind, file, registry));
            }
        }
        if !explanations.is_empty() {
            return explanations;
        }
        let path = file_path(&file.path);
        if let Some((role, problem)) = self.engine.unreadable_file(&path) {
            let why = format!("it is left alone: {}", problem.cause);
            let mut explanation = Explanation::of_file(registry, role.into(), why);
            explanation.kept = Some(KeepReason::Unreadable.name());
            explanations.push(explanation);
        } else if let Some(hidden) = self.engine.hidden_file(&path) {
            let why = "it is retracted, and is unlinked within a second".to_owned();
            explanations.push(Explanation::of_file(registry, hidden.kind, why));
        }
        explanations
    }

    fn explain_session(
        &self,
        key: SessionKey,
        session: &Session,
        kind: FileKind,
        file: &Located,
        registry: &ArcStr,
    ) -> Explanation {
        let kept = match kind {
            FileKind::Socket => session.kept(SessionFile::Socket),
            _ => session.kept(SessionFile::Record),
        };
        let mut view = self.view(key);
        if file.viewer.is_some() {
            view = view.map(|view| view.redacted().into_owned());
        }
        let verdict = session.evidence().map(Evidence::verdict);
        let has_outlived_owner =
            verdict == Some(Verdict::Indeterminate(Doubt::SocketOutlivedOwner));
        Explanation {
            session: view,
            outliving_socket: if has_outlived_owner { session.bound_socket() } else { None },
            evidence: session
                .evidence()
                .map(|seen| self.describe(key, session, seen))
                .unwrap_or_default(),
            kept: kept.map(KeepReason::name),
            ..Explanation::of_file(registry, kind, self.why_it_stays(session, kept))
        }
    }

    fn why_it_stays(&self, session: &Session, kept: Option<KeepReason>) -> String {
        let subject = match session.kind() {
            Kind::Stray => "no record names it, and it",
            _ => "the session",
        };
        let verdict =
            if session.has_ended() { None } else { session.evidence().map(Evidence::verdict) };
        match (verdict, self.engine.unreadable_file(session.path()), kept) {
            (None, Some((_, problem)), _) => {
                format!("{subject} has ended, but its record is left alone: {}", problem.cause)
            }
            (None, _, Some(kept)) => format!("{subject} has ended, but {}", kept.explanation()),
            (Some(Verdict::Alive), ..) => format!("{subject} is alive"),
            (Some(Verdict::Indeterminate(doubt)), ..) => {
                format!("{subject} is indeterminate ({}): {}", doubt.name(), doubt.explanation())
            }
            _ => format!("{subject} is ending, and the file goes as soon as that is safe"),
        }
    }

    /// Returns one line for each piece of evidence.
    fn describe(&self, key: SessionKey, session: &Session, evidence: Evidence) -> Vec<String> {
        let details = self.reporter.details(key);
        let endpoint = match evidence.endpoint {
            Endpoint::None => "none".to_owned(),
            Endpoint::Bound | Endpoint::Doomed => "a socket is bound to it".to_owned(),
            Endpoint::Unbound | Endpoint::Closed => "nothing is bound to it".to_owned(),
            Endpoint::Missing => "the file is missing".to_owned(),
            Endpoint::Abandoned => {
                "the file is missing, and nothing is bound to its name".to_owned()
            }
            Endpoint::Unknown(doubt) => doubt.explanation(),
        };
        let process = match row::pid_of(session, &details.profile()) {
            Some(pid) => format!("pid {pid}"),
            None => "its process".to_owned(),
        };
        let owner = match evidence.owner {
            None => "not known".to_owned(),
            Some(Liveness::Runs) => format!("{process} is running"),
            Some(Liveness::SeemsExiting | Liveness::Exiting) => {
                format!("{process} has begun to exit")
            }
            Some(Liveness::Gone) => format!("{process} is gone"),
            Some(Liveness::Unknown(doubt)) => doubt.explanation(),
        };
        let mut lines = vec![format!("endpoint: {endpoint}"), format!("owner: {owner}")];
        if let Some(symptom) = details.row().and_then(|row| row.session.unresponsive) {
            lines.push(format!("unresponsive: {} [{}]", symptom.explanation(), symptom.name()));
        }
        let mut sources = self.watches.sources(key);
        sources.push(Source::Probe);
        let sources: Vec<&str> = sources.into_iter().map(Into::into).collect();
        lines.push(format!("watched by: {}", sources.join(", ")));
        lines
    }
}
