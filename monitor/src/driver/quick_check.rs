//! Checks with as few system calls as possible that sessions are still alive, for the periodic check.
//! A session that fails it may be alive too, so the engine gives that one a full check.

use std::path::Path;

use presenced_core::{Liveness, OwnerCheck, QuickCheck, SessionKey};

use crate::{
    evidence::{process, socket},
    sys::{as_path, dir::Dir, identity::as_user},
};

/// Returns the sessions that do not pass.
pub fn failed(checks: &[QuickCheck], uid: u32) -> Vec<SessionKey> {
    let mut failed = Vec::new();
    for group in checks.chunk_by(|a, b| socket_directory(a) == socket_directory(b)) {
        let mut running = Vec::new();
        for check in group {
            if owner_runs(check.owner) {
                running.push(check);
            } else {
                failed.push(check.key);
            }
        }
        if let Some(directory) = socket_directory(&group[0]) {
            failed.extend(not_bound(&running, directory, uid));
        }
    }
    failed
}

fn socket_directory(check: &QuickCheck) -> Option<&Path> {
    let (path, _) = check.socket.as_ref()?;
    as_path(path).parent()
}

fn owner_runs(check: OwnerCheck) -> bool {
    match check {
        OwnerCheck::None => true,
        OwnerCheck::Pid(pid) => process::is_over(pid) == Ok(false),
        OwnerCheck::PidAndStartTime(owner) => process::check(owner).0 == Liveness::Runs,
    }
}

/// Returns the sessions whose socket in this directory could not be shown to be bound.
fn not_bound(checks: &[&QuickCheck], directory: &Path, uid: u32) -> Vec<SessionKey> {
    let probed = as_user(uid, || {
        let dir = Dir::open(directory)?;
        let failed = checks.iter().filter(|check| !is_bound(check, &dir));
        Ok(failed.map(|check| check.key).collect())
    });
    probed.unwrap_or_else(|_| checks.iter().map(|check| check.key).collect())
}

fn is_bound(check: &QuickCheck, dir: &Dir) -> bool {
    let Some((path, id)) = &check.socket else { return false };
    as_path(path).file_name().is_some_and(|name| socket::is_still_bound(dir, name, *id))
}
