//! Finds the process that is to hold a claim, and checks that the caller may claim for it.
//!
//! A *claim* is a name or a path that a process holds until it exits. A caller of the API may name another
//! of its user's processes as the holder. Root or an observer may also act as a *proxy* for another
//! user's process.

use presenced_core::{InheritedSocket, Liveness, Process};
use rustix::io::Errno;

use crate::{
    evidence::process::{self, Stat},
    pool::{ClaimRequest, Refusal},
    search,
};

/// A standby may wait for a claim's holder through a helper such as `curl`, in a subshell or under
/// `timeout`. So this many of the waiting process's ancestors may be the standby.
const STANDBY_ANCESTORS: usize = 3;

/// Returns the running process that the request names. It must belong to `uid`, or with a proxy to the
/// user that the proxy names.
pub fn find_process(request: &ClaimRequest, uid: u32) -> Result<Stat, Refusal> {
    // Each pid is in the namespace of the process before it: the caller, its proxy, the holder.
    let mut pid = request.caller;
    if let Some(proxy) = request.proxy {
        pid = translate(proxy.pid, pid)?;
    }
    if let Some(named) = request.pid {
        pid = translate(named, pid)?;
    }
    let stat = Stat::read(pid).map_err(refusal)?;
    // The uid is read before the check that the process still runs, so it cannot be a later process's.
    let process_uid = process::uid_of(pid);
    if process::is_over(pid).map_err(refusal)? || process::check(stat.process).0 != Liveness::Runs {
        return Err(Refusal::NoSuchProcess);
    }
    if process_uid != Some(request.proxy.map_or(uid, |proxy| proxy.uid)) {
        return Err(Refusal::OtherUsersProcess);
    }
    Ok(stat)
}

/// Returns the process that has sent a request for `holder`, or that one if the sender has exited.
pub fn find_sender(request: &ClaimRequest, holder: Process) -> Process {
    if request.caller == holder.pid {
        return holder;
    }
    Stat::read(request.caller).map_or(holder, |stat| stat.process)
}

/// Returns the process with this pid and its nearest ancestors, as far as they can be read.
pub fn with_ancestors(pid: u32) -> Vec<Process> {
    let stats = std::iter::successors(Stat::read(pid).ok(), |child| Stat::read(child.parent).ok());
    stats.take(1 + STANDBY_ANCESTORS).map(|stat| stat.process).collect()
}

/// Returns the process that has sent a request, from the pid that its connection shows.
pub fn find_caller(pid: u32) -> Result<Process, Refusal> {
    Ok(Stat::read(pid).map_err(refusal)?.process)
}

/// Returns the process that `viewer` knows as `pid`, or `None` if there is none.
pub fn find_by_pid(pid: u32, viewer: u32) -> Result<Option<Process>, Refusal> {
    match translate(pid, viewer).and_then(|pid| Stat::read(pid).map_err(refusal)) {
        Ok(stat) => Ok(Some(stat.process)),
        Err(Refusal::NoSuchProcess) => Ok(None),
        Err(refusal) => Err(refusal),
    }
}

/// Returns the socket that the holder's descendants inherit, if the request names one.
pub fn find_inherited_socket(
    request: &ClaimRequest,
    holder: Process,
) -> Result<Option<InheritedSocket>, Refusal> {
    let Some(fd) = request.inherit else { return Ok(None) };
    match search::inherited_socket_at(holder.pid, fd) {
        Ok(Some(socket)) => Ok(Some(socket)),
        Ok(None) => Err(Refusal::NoInheritedSocket),
        Err(error) => Err(Refusal::Failed(error)),
    }
}

/// Returns our pid for the process that `viewer` knows as `pid`.
fn translate(pid: u32, viewer: u32) -> Result<u32, Refusal> {
    search::translate(pid, viewer).map_err(refusal)?.ok_or(Refusal::NoSuchProcess)
}

fn refusal(error: Errno) -> Refusal {
    if error == Errno::SRCH { Refusal::NoSuchProcess } else { Refusal::Failed(error) }
}
