//! The questions that take a search of /proc, answered for many sessions in one pass.
//!
//! A death that a source reports never waits for one: all of this is found out beforehand.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::io::Errno;

use super::{
    HOST,
    census::Census,
    environ::Carriers,
    holder::{Finder, Holder, Wanted},
    mounts::Uppers,
    netns,
    process::{Process, Status},
};
use crate::{config::Registry, verdict::Reason};

/// How a record names its owner.
pub enum Naming {
    /// `holder` is known to hold the record's socket.
    Pid {
        pid: u32,
        start_time: Option<u64>,
        holder: Option<Process>,
    },
    Environment {
        id: Arc<str>,
        started_after: Option<u64>,
    },
}

#[derive(Default)]
pub struct Question {
    pub uid: u32,
    pub owner: Option<Naming>,
    pub holder: Option<Wanted>,
    /// Is this directory, where a socket probed as unbound, part of an overlay's upper directory?
    pub shadowed: Option<PathBuf>,
    /// Is anything still bound to this name, whose file is missing?
    pub abandoned: Option<Arc<Path>>,
}

impl Question {
    pub fn is_empty(&self) -> bool {
        self.owner.is_none()
            && self.holder.is_none()
            && self.shadowed.is_none()
            && self.abandoned.is_none()
    }
}

/// `Ok(None)` is proof that no such process runs.
pub type Resolved = Result<Option<Process>, Reason>;

/// Each field is `None` unless it was asked for.
pub struct Answer {
    pub owner: Option<Resolved>,
    pub holder: Option<Option<Holder>>,
    pub shadowed: Option<Result<bool, Reason>>,
    pub abandoned: Option<Result<bool, Reason>>,
}

#[derive(Default)]
pub struct Surveyor {
    census: Census,
    finder: Finder,
}

impl Surveyor {
    /// Calls `pause` between small steps, so that deaths are dealt with meanwhile.
    pub fn answer(
        &mut self,
        registry: &Registry,
        questions: &[Question],
        pause: &mut dyn FnMut(),
    ) -> Vec<Answer> {
        let wanted: Vec<_> = questions.iter().filter_map(|q| q.holder.as_ref()).collect();
        let mut holders = self.finder.find(&wanted, pause).into_iter();
        let uppers = questions.iter().any(|q| q.shadowed.is_some()).then(|| Uppers::find(pause));
        let names =
            questions.iter().any(|q| q.abandoned.is_some()).then(|| netns::bound_names(pause));
        let by_environment = |q: &&Question| matches!(q.owner, Some(Naming::Environment { .. }));
        let mut uids: Vec<_> = questions.iter().filter(by_environment).map(|q| q.uid).collect();
        uids.dedup();
        let variable = registry.owner_env.as_ref().filter(|_| !uids.is_empty());
        let carriers = variable.map(|variable| Carriers::find(variable, &uids, pause));
        let blind = HOST.in_container() && !registry.assume_local;
        let mut pids = PidResolver { census: &mut self.census, blind, refreshed: None };

        let answer = |question: &Question| {
            pause();
            let holder = question.holder.as_ref().and_then(|_| holders.next());
            let owner = question.owner.as_ref().map(|naming| {
                let found = match naming {
                    &Naming::Pid { pid, start_time, holder: known } => {
                        let holder = holder.flatten().and_then(|holder| holder.descriptor);
                        pids.resolve(pid, start_time, holder.map(|d| d.process).or(known), pause)?
                    }
                    Naming::Environment { id, started_after } => {
                        let owner =
                            got(&carriers)?.owner(question.uid, id, &registry.owner_launchers)?;
                        owner.map(|stat| stat.process).filter(|p| Some(p.start) > *started_after)
                    }
                };
                if found.is_none() && blind { Err(Reason::PidInvisible) } else { Ok(found) }
            });
            let shadowed =
                question.shadowed.as_ref().map(|dir| Ok(got(&uppers)?.contain(dir, question.uid)));
            let abandoned = question.abandoned.as_ref().map(|path| {
                let name = path.as_os_str().as_bytes();
                // /proc cannot list a name that has a newline in it.
                Ok(!blind && !name.contains(&b'\n') && !got(&names)?.contains(name))
            });
            Answer { owner, holder, shadowed, abandoned }
        };
        questions.iter().map(answer).collect()
    }

    /// The process that has `pid` in the namespace of `caller`.
    pub fn translate(&mut self, pid: u32, caller: u32) -> Result<Option<u32>, Errno> {
        let depth = Status::read(caller)?.pids.len();
        if depth == 1 {
            return Ok(Some(pid));
        }
        self.census.refresh(true, &mut || ())?;
        let namespace = |pid| std::fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        let is_it = |other: &u32| {
            Status::read(other).is_ok_and(|status| status.pids.last() == Some(&pid))
                && namespace(*other).is_some_and(|theirs| Some(theirs) == namespace(caller))
        };
        Ok(self.census.candidates(pid)?.iter().map(|stat| stat.process.pid).find(is_it))
    }
}

fn got<T>(survey: &Option<Result<T, Errno>>) -> Result<&T, Reason> {
    survey.as_ref().ok_or(Reason::OwnerUnknown)?.as_ref().map_err(|error| (*error).into())
}

struct PidResolver<'a> {
    census: &'a mut Census,
    /// The writer's pid namespace may be out of sight, so a bare number proves nothing.
    blind: bool,
    /// Whether the census was refreshed in this survey, and if so, thoroughly.
    refreshed: Option<bool>,
}

impl PidResolver<'_> {
    fn resolve(
        &mut self,
        pid: u32,
        start: Option<u64>,
        holder: Option<Process>,
        pause: &mut dyn FnMut(),
    ) -> Resolved {
        let fits = |process: &Process| start.is_none_or(|start| process.started_at(start));
        let has_pid =
            |process: &Process| Status::read(process.pid).is_ok_and(|s| s.pids.contains(&pid));
        if let Some(holder) = holder.filter(|holder| fits(holder) && has_pid(holder)) {
            return Ok(Some(holder));
        }
        // "Nobody" leads to a removal, so it rests on a listing of every process.
        for thorough in [false, true] {
            if self.refreshed < Some(thorough) {
                self.census.refresh(thorough, pause)?;
                self.refreshed = Some(thorough);
            }
            let candidates = self.census.candidates(pid).map_err(|error| match error {
                Errno::SRCH => Reason::PidInvisible,
                other => other.into(),
            })?;
            let mut candidates = candidates.iter().map(|stat| stat.process).filter(fits);
            match (candidates.next(), candidates.next()) {
                (None, _) => {}
                _ if self.blind && start.is_none() => return Err(Reason::PidInvisible),
                (only, None) => return Ok(only),
                _ => return Err(Reason::PidAmbiguous),
            }
        }
        Ok(None)
    }
}
