//! The first half of a check: reading a session's record, checking its owner and probing its socket.
//!
//! The `Observer` makes the system calls, and the world can change between any two of them. This file
//! chooses their order, so that no such race makes a living session seem dead. It changes nothing. The
//! `Observation` that it returns goes to `check.rs`.

use super::Session;
use crate::{
    ConnectProbe, Content, Doubt, FilePath, KeepReason, Liveness, NamedHost, Observation, Observer,
    Reading, Rules, SessionFile, SessionInfo, Usage, lock_directory::LockDirectory, path,
};

/// The record comes first, so that an owner that runs afterwards also ran when that version was
/// written. The socket comes last, because an owner that was gone before the connect probe cannot have
/// bound the socket after it.
pub fn observe(session: &Session, observer: &mut impl Observer, rules: &dyn Rules) -> Observation {
    let record = session.record.as_ref().map(|record| observer.record(record.parsed_version()));
    let mut is_never_locked = None;
    if matches!(record, Some(Reading::File { .. })) && must_look_for_lock(session) {
        is_never_locked = Some(observer.is_record_never_locked());
    }
    let (owner, probe) = check_owner_and_socket(session, observer);

    let mut holder_let_go = false;
    let mut is_new_without_directory = false;
    if probe == Some(ConnectProbe::Missing) {
        holder_let_go = has_holder_closed_socket(session, observer);
        is_new_without_directory = !observer.found_endpoint_directory()
            && matches!(record, Some(Reading::File { age, .. }) if age <= observer.uptime());
    }

    // Listing a directory takes time, so it is done only if the directory may be about to go.
    let seems_alive =
        owner == Some(Liveness::Runs) && (session.is_live() || session.is_resolving());
    let mut lock_directory = None;
    if session.policy.lock_directory && session.record.is_some() && !seems_alive {
        lock_directory = Some(examine_lock_directory(session, observer, rules));
    }

    let info = match &record {
        Some(Reading::File { content: Content::Parsed(info), .. }) => info,
        _ => &session.info,
    };
    let (elsewhere, elsewhere_unless_found) = match where_owner_may_be(info, observer) {
        Whereabouts::Here => (None, None),
        Whereabouts::HereIfFound(_) if session.owner.was_ever_found() => (None, None),
        Whereabouts::HereIfFound(doubt) => (None, Some(doubt)),
        Whereabouts::Unknown(doubt) => (Some(doubt), None),
    };
    let inherited = session.inherited.as_ref();
    Observation {
        record,
        is_never_locked,
        owner,
        probe,
        is_new_without_directory,
        holder_let_go,
        inheritor_let_go: inherited.is_some_and(|claim| claim.may_have_closed(observer)),
        lock_directory,
        elsewhere,
        elsewhere_unless_found,
        guarded: observer.is_guarded(),
        tick: observer.tick(),
    }
}

fn must_look_for_lock(session: &Session) -> bool {
    let Some(record) = &session.record else { return false };
    if session.has_ended() {
        return false;
    }
    // The check after a reported exit must be fast. So it looks only if the record is so new that its owner
    // may have locked it since the first look.
    if session.owner.was_exit_reported() {
        return record.lock().may_be_about_to_be_locked();
    }
    record.lock().is_proc_locks_unread()
}

fn check_owner_and_socket(
    session: &Session,
    observer: &mut impl Observer,
) -> (Option<Liveness>, Option<ConnectProbe>) {
    let mut owner = check_owner(session, observer);
    let mut probe = probe_endpoint(session, owner, observer);
    let is_socket_gone =
        matches!(probe, Some(ConnectProbe::Missing | ConnectProbe::Socket { bound: false, .. }));
    // The owner may have died between the two calls, and taken its socket with it. If so, the socket
    // is probed again, so that the probe still comes after the owner's check.
    if owner == Some(Liveness::Runs) && is_socket_gone {
        owner = check_owner(session, observer);
        if owner != Some(Liveness::Runs) {
            probe = probe_endpoint(session, owner, observer);
        }
    }
    (owner, probe)
}

fn check_owner(session: &Session, observer: &mut impl Observer) -> Option<Liveness> {
    // The first check after a reported exit is the one that removes the record, so it must be fast.
    // Only the later ones, which poll for the exit to complete, need to read /proc.
    let awaits_end_of_exit = session.waits.is_polling() || session.is_handing_over();
    let owner = session.owner.check(observer, session.names_owner(), awaits_end_of_exit)?;
    if !owner.has_ended() || session.record.is_none() {
        return Some(owner);
    }
    // The record's real owner may be out of sight, with only its lock to show that it runs.
    match observer.owner_lock() {
        Usage::Unused => Some(owner),
        // An exiting process keeps its locks until it has closed its descriptors.
        _ if owner == Liveness::Exiting => Some(Liveness::SeemsExiting),
        Usage::InUse => Some(Liveness::Unknown(Doubt::PidInvisible)),
        Usage::Unknown(doubt) => Some(Liveness::Unknown(doubt)),
    }
}

/// Returns `None` if the session has no endpoint.
fn probe_endpoint(
    session: &Session,
    owner: Option<Liveness>,
    observer: &mut impl Observer,
) -> Option<ConnectProbe> {
    let path = session.info.endpoint.as_ref()?;
    // A doomed socket is one that is certain to close with its exiting owner. It ends the session
    // whether or not it is still bound, so the connect probe can be skipped, for speed. Calling it
    // bound is the safe guess, since a bound socket's file is never removed.
    if owner == Some(Liveness::Exiting)
        && !session.has_ended()
        && let Some(socket) = &session.socket
        && socket.was_bound()
        && socket.is_doomed()
        && observer.is_still(path, socket.id())
    {
        return Some(ConnectProbe::Socket { id: socket.id(), bound: true });
    }
    // `bind` makes the file a moment before it binds it. The first probe of a file waits for that to
    // finish, so a later probe of the same file need not.
    Some(observer.endpoint(path, session.socket()))
}

/// Whether the process that had the session's socket open no longer has it at the same descriptor.
fn has_holder_closed_socket(session: &Session, observer: &mut impl Observer) -> bool {
    let Some(holder) = session.holder() else { return false };
    let Some(descriptor) = holder.descriptor else { return false };
    observer.socket_at(descriptor).is_ok_and(|socket| socket != Some(holder.socket))
}

fn examine_lock_directory(
    session: &Session,
    observer: &mut impl Observer,
    rules: &dyn Rules,
) -> Result<LockDirectory, KeepReason> {
    let path = FilePath::from(path::parent(&session.path).ok_or(KeepReason::SharedDirectory)?);
    LockDirectory::examine(&path, &observer.directory(&path), &session.path, session.uid, rules)
}

/// Whether the owner may run on another host, where none of our checks can see it.
enum Whereabouts {
    Here,
    /// Only a process with the record's pid and its start time can show that the owner is here.
    HereIfFound(Doubt),
    Unknown(Doubt),
}

fn where_owner_may_be(info: &SessionInfo, observer: &impl Observer) -> Whereabouts {
    if info.host == NamedHost::Other {
        return Whereabouts::Unknown(Doubt::OtherHost);
    }
    // A socket file names no host, and another host's live socket probes as unbound from here.
    if observer.is_remote(SessionFile::Socket) {
        return Whereabouts::Unknown(Doubt::NetworkFilesystem);
    }
    let is_remote = observer.is_remote(SessionFile::Record);
    let doubt = match info.host {
        NamedHost::Unnamed if is_remote => return Whereabouts::Unknown(Doubt::NetworkFilesystem),
        NamedHost::SameMachineId if is_remote => Doubt::NetworkFilesystem,
        NamedHost::NoMachineId => Doubt::OtherHost,
        _ => return Whereabouts::Here,
    };
    if info.pid.is_some() && info.start_time.is_some() {
        Whereabouts::HereIfFound(doubt)
    } else {
        Whereabouts::Unknown(doubt)
    }
}
