//! Acting with a user's rights, so that the kernel decides what is allowed.

use std::{
    cell::RefCell,
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use rustix::{
    io::{Errno, Result},
    process::{Gid, getegid, geteuid},
    thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets},
};

use super::raw;

/// The group of a uid that has no account, such as a container's.
const NO_GROUP: u32 = 65534;
const GROUPS_KEPT_FOR: Duration = Duration::from_secs(600);

struct Groups {
    primary: u32,
    all: Vec<Gid>,
    read: Instant,
}

thread_local! {
    static GROUPS: RefCell<HashMap<u32, Groups>> = RefCell::default();
}

pub fn own_uid() -> u32 {
    static UID: std::sync::LazyLock<u32> = std::sync::LazyLock::new(|| geteuid().as_raw());
    *UID
}

pub fn is_root() -> bool {
    own_uid() == 0
}

/// Runs `work` with the file permissions of `uid`. Calls must not nest.
///
/// Only the filesystem ids change, so the user gains no right to signal or trace this thread. An
/// unprivileged monitor has no rights but its own, and keeps them.
pub fn as_user<T>(uid: u32, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if uid == 0 || !is_root() {
        return work();
    }
    let gid = GROUPS.with_borrow_mut(|cache| {
        let groups = cache.entry(uid).or_insert_with(|| look_up(uid));
        thread::set_thread_groups(&groups.all).map(|()| groups.primary)
    })?;
    let result = if raw::set_fs_ids(uid, gid) { work() } else { Err(Errno::PERM) };
    // The groups can stay: they take nothing from root, and the next call replaces them.
    assert!(raw::set_fs_ids(0, getegid().as_raw()), "cannot return to our own identity");
    result
}

/// Rereads old group lists. The sweep does this, so that a death never waits for a name service.
pub fn refresh_groups() {
    GROUPS.with_borrow_mut(|cache| {
        for (uid, groups) in cache.iter_mut().filter(|(_, g)| g.read.elapsed() > GROUPS_KEPT_FOR) {
            *groups = look_up(*uid);
        }
    });
}

fn look_up(uid: u32) -> Groups {
    let user = uzers::get_user_by_uid(uid);
    let primary = user.as_ref().map_or(NO_GROUP, uzers::User::primary_group_id);
    let groups = user.and_then(|user| user.groups()).unwrap_or_default();
    let all = groups.iter().map(|group| Gid::from_raw(group.gid())).collect();
    Groups { primary, all, read: Instant::now() }
}

/// Gives up all but what a running monitor needs. Threads started later inherit the result.
pub fn drop_capabilities(keeps_bpf: bool) -> anyhow::Result<()> {
    let mut needed = CapabilitySet::SYS_NICE;
    needed.set(CapabilitySet::BPF, keeps_bpf);
    if is_root() {
        needed |= CapabilitySet::SETUID
            | CapabilitySet::SETGID
            | CapabilitySet::DAC_OVERRIDE
            | CapabilitySet::SYS_PTRACE;
        let bits = thread::capabilities_secure_bits().context("reading the secure bits")?;
        ensure!(
            !bits.contains(CapabilitiesSecureBits::NO_SETUID_FIXUP),
            "the no-setuid-fixup secure bit is set, so root could not act with a user's rights"
        );
    }
    let held = thread::capabilities(None).context("reading our capabilities")?.permitted;
    if held.contains(CapabilitySet::SETPCAP) {
        for capability in CapabilitySet::all().difference(needed).iter_names().map(|(_, c)| c) {
            // Fails only for one that this kernel does not know.
            let _ = thread::remove_capability_from_bounding_set(capability);
        }
    }
    let kept = held & needed;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets).context("dropping capabilities")?;
    thread::set_no_new_privs(true).context("setting no_new_privs")
}
