//! Works out what a session must ask a search of /proc for, after a check. Nothing here changes it.
//!
//! The usual questions are which process the record names (the *owner*), and which process has the
//! socket open (the *holder*). Searches are slow, so these are asked when a session appears, and a death
//! seldom has to wait for one.

use core::time::Duration;

use super::{Session, evidence, owner::Owner, socket::Socket};
use crate::{
    Endpoint, InheritedSocket, Liveness, Moment, NamedHost, Naming, Observation, Reading,
    SearchContext, SearchRequest,
};

/// A launcher may write a record this long before it starts the process that the record is for.
const SPAWN_LAG: Duration = Duration::from_secs(3);

pub struct WantedSearch {
    pub request: SearchRequest,
    /// There can be no verdict until the search has answered.
    pub blocks_verdict: bool,
}

pub fn wanted(
    session: &Session,
    seen: &Observation,
    endpoint: Endpoint,
    now: Moment,
) -> Option<WantedSearch> {
    let holder = must_find_holder(session, seen, now);
    let overlay =
        evidence::socket_never_seen_bound(session, seen).is_some_and(Socket::needs_overlay_search);
    let name = endpoint == Endpoint::Missing
        && evidence::may_be_abandoned(session, seen)
        && session.waits.name_search(seen.version()).is_none();

    let mut blocks_verdict = holder || overlay || name;
    let mut owner = None;
    if session.record.is_some() && session.names_owner() {
        if must_find_owner(session, seen) {
            blocks_verdict = true;
            owner = Some(naming(session, seen));
        } else if could_learn_more_of_owner(session, seen, holder) {
            owner = Some(naming(session, seen));
        }
    }
    if !blocks_verdict && owner.is_none() {
        return None;
    }
    let context = context(session, seen, now);
    let request = SearchRequest { context, owner, holder, overlay, name, inheritor: None };
    Some(WantedSearch { request, blocks_verdict })
}

/// Returns the request for a process that still has the socket which a claim's command handed down.
pub fn for_inheritor(
    session: &Session,
    seen: &Observation,
    socket: InheritedSocket,
    now: Moment,
) -> SearchRequest {
    SearchRequest {
        context: context(session, seen, now),
        owner: None,
        holder: false,
        overlay: false,
        name: false,
        inheritor: Some(socket),
    }
}

fn must_find_owner(session: &Session, seen: &Observation) -> bool {
    if session.owner == Owner::Unsought && !session.has_ended() {
        return true;
    }
    // A record that was rewritten at about the time of its owner's death may have been written by the
    // next run of the program, which can have the same pid.
    let Some(record) = &session.record else { return false };
    seen.owner_has_ended() && record.is_rewritten(seen) && record.last_writer(seen).is_none()
}

/// Whether a search for the owner is worth making, although the verdict need not wait for it.
fn could_learn_more_of_owner(session: &Session, seen: &Observation, seeks_holder: bool) -> bool {
    if session.has_ended() {
        return false;
    }
    // Finding out now who wrote a new version saves a search when the owner dies.
    let record = session.record.as_ref();
    if record.is_some_and(|record| record.is_rewritten(seen) && !record.was_searched_for(seen)) {
        return true;
    }
    // Of several processes with the record's pid, the one that holds the socket is the owner.
    matches!(session.owner, Owner::Unsure { is_stale, .. } if is_stale || seeks_holder)
}

fn must_find_holder(session: &Session, seen: &Observation, now: Moment) -> bool {
    // If the owner is exiting, the session is about to end, and must not wait for a search.
    if session.has_ended() || seen.owner.is_some_and(Liveness::is_in_mid_exit) {
        return false;
    }
    seen.is_bound()
        && session.socket.as_ref().is_some_and(|socket| socket.is_holder_search_due(now))
}

/// Describes the process that the record names.
fn naming(session: &Session, seen: &Observation) -> Naming {
    let Some(pid) = session.info.pid else {
        return Naming::Environment { id: session.info.id.clone() };
    };
    Naming::Pid {
        pid,
        start_time: session.info.start_time,
        namespace: session.info.pid_namespace,
        names_this_host: session.info.host.names_this_host(),
        holder: if seen.is_bound() { session.holder_process() } else { None },
        except: if seen.owner_has_ended() { session.owner() } else { None },
    }
}

/// Notes how things stand now, because they may have changed by the time the answer comes.
fn context(session: &Session, seen: &Observation, now: Moment) -> SearchContext {
    let owner_ended =
        seen.owner_has_ended() && (session.owner.was_ever_found() || session.has_ended());
    // A process that started while the owner lived may be one of its children, and not a new run.
    let mut after = None;
    if owner_ended && let Some(owner) = session.owner() {
        let last_alive = session.ended().map_or(0, |ended| ended.tick().saturating_sub(1));
        after = Some(owner.start.max(last_alive));
    }
    SearchContext {
        version: seen.version(),
        socket: session.socket(),
        bound: seen.is_bound(),
        early: session.info.starting || was_just_written(session, seen, now),
        owner_ended,
        after,
        is_from_earlier_boot: session.info.host == NamedHost::ThisInEarlierBoot,
        doubt_unless_found: seen.elsewhere_unless_found,
    }
}

/// The record's age comes from the wall clock, and stays 0 if the file is dated in the future. So the
/// time for which we have known this version counts too.
fn was_just_written(session: &Session, seen: &Observation, now: Moment) -> bool {
    let Some(record) = &session.record else { return false };
    matches!(seen.record, Some(Reading::File { age, .. }) if age <= SPAWN_LAG)
        && now < record.first_read_at() + SPAWN_LAG
}
