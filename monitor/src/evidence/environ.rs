//! `owner_env`: the owner is the process that was started with the session's id in its environment.

use std::collections::HashMap;

use rustix::io::{Errno, Result};

use super::process::{self, Stat};
use crate::verdict::Reason;

/// The processes that have one variable set.
#[derive(Default)]
pub struct Carriers {
    by_value: HashMap<Vec<u8>, Vec<(u32, Stat)>>,
    /// The uids of processes whose environment we may not read.
    unreadable: Vec<u32>,
}

impl Carriers {
    pub fn find(variable: &str, uids: &[u32], pause: &mut dyn FnMut()) -> Result<Self> {
        let mut carriers = Self::default();
        let prefix = format!("{variable}=");
        for pid in process::numbers_in("/proc")? {
            pause();
            let Some(uid) = process::uid_of(pid).filter(|uid| uids.contains(uid)) else { continue };
            let read = Stat::read(pid).and_then(|stat| {
                // A main thread that has exited shows no environment.
                let thread = stat.exiting.then(|| stat.process.running_thread()).flatten();
                Ok((process::read(pid, &format!("task/{}/environ", thread.unwrap_or(pid)))?, stat))
            });
            match read {
                Ok((environ, stat)) => {
                    let mut entries = environ.split(|byte| *byte == 0);
                    if let Some(value) = entries.find_map(|e| e.strip_prefix(prefix.as_bytes())) {
                        carriers.by_value.entry(value.to_vec()).or_default().push((uid, stat));
                    }
                }
                Err(Errno::SRCH) => {}
                // Init starts before any session does, so it owns none.
                Err(Errno::ACCESS | Errno::PERM) if pid == 1 || process::is_over(pid)? => {}
                Err(Errno::ACCESS | Errno::PERM) => carriers.unreadable.push(uid),
                Err(error) => return Err(error),
            }
        }
        Ok(carriers)
    }

    /// The topmost carrier of `id` that is not a launcher. Its children inherit the variable and can
    /// outlive it, so an orphan is never taken for the owner.
    pub fn owner(
        &self,
        uid: u32,
        id: &str,
        launchers: &[String],
    ) -> std::result::Result<Option<&Stat>, Reason> {
        let all = self.by_value.get(id.as_bytes()).into_iter().flatten();
        let carriers: Vec<&Stat> = (all.filter(|(owner, _)| *owner == uid).map(|(_, stat)| stat))
            .filter(|stat| !launchers.contains(&stat.comm))
            .collect();
        let is_carrier = |pid| carriers.iter().any(|stat| stat.process.pid == pid);
        let topmost = carriers.iter().filter(|stat| !is_carrier(stat.parent));
        let mut owners = topmost.filter(|stat| !is_orphan(stat, launchers));
        match (owners.next(), owners.next()) {
            (Some(owner), None) => Ok(Some(owner)),
            (Some(_), Some(_)) => Err(Reason::OwnerAmbiguous),
            _ if !carriers.is_empty() => Err(Reason::OwnerUnknown),
            _ if self.unreadable.contains(&uid) => Err(Errno::ACCESS.into()),
            _ => Ok(None),
        }
    }
}

/// A child keeps its parent's session unless it starts its own. One that has neither was adopted.
fn is_orphan(stat: &Stat, launchers: &[String]) -> bool {
    let adopted = stat.session != stat.process.pid
        && !Stat::read(stat.parent).is_ok_and(|parent| parent.session == stat.session);
    adopted || (stat.parent == 1 && !launchers.is_empty())
}
