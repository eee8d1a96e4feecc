//! Judges who gets a claim, and when: no more holders than slots, no two claimants on overlapping paths,
//! nobody overtaken, and nobody left waiting for what is free.
//!
//! The judge keeps its own account of when each program arrived. Where the monitor may or may not have
//! kept a place, as at the very end of its time, the account has both the earliest and the latest answer.

use std::{path::Path, time::Duration};

use presenced_core::{ClaimWait, Doubt, KEPT_AFTER_RESTART, KEPT_BETWEEN_REQUESTS, Moment, Reply};

use super::{Count, count, is_alive};
use crate::{
    monitor::{Monitor, WaiterRow},
    world::{Program, ProgramId, State, Tick, World},
};

/// What the judge knows of one program's place in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Arrival {
    /// If it may have a place, that is no better than one from this tick.
    earliest: Option<Tick>,
    /// Nor is it worse than one from this tick.
    latest: Tick,
    /// It has a right to its place until then.
    kept_until: Option<Moment>,
    /// The monitor has seen its present request.
    is_asking: bool,
    has_outlasted_restart: bool,
}

impl Arrival {
    fn has_right(&self, now: Moment) -> bool {
        self.kept_until.is_some_and(|end| now < end)
    }
}

fn for_ever() -> Option<Moment> {
    Some(Moment::ZERO + Duration::MAX)
}

fn overlap(one: &Program, other: &Program) -> bool {
    let are_paths = one.exclusion.is_path && other.exclusion.is_path;
    let is_below = |a: &Program, b: &Program| Path::new(a.id).starts_with(b.id);
    let is_nested = are_paths && (is_below(one, other) || is_below(other, one));
    one.uid == other.uid && (one.id == other.id || is_nested)
}

fn is_same_claimant(one: &Program, other: &Program) -> bool {
    one.main == other.main && one.exclusion.ticket == other.exclusion.ticket
}

fn compete(one: &Program, other: &Program) -> bool {
    overlap(one, other) && !is_same_claimant(one, other)
}

/// The monitor has found the process of this program's request.
pub fn note_asked(world: &mut World, program: ProgramId) {
    let tick = world.kernel.files.next_tick();
    let arrival = &mut world.programs[program].arrival;
    if arrival.is_asking {
        return;
    }
    arrival.is_asking = true;
    arrival.earliest.get_or_insert(tick);
    if arrival.has_right(world.now) {
        arrival.kept_until = for_ever();
    } else {
        arrival.kept_until = None;
        arrival.latest = tick;
    }
}

/// The monitor has said that this program waits, or stands by.
pub fn note_waiting(world: &mut World, program: ProgramId) {
    world.programs[program].arrival.kept_until = for_ever();
}

pub fn note_standby_over(world: &mut World, program: ProgramId) {
    world.programs[program].arrival.kept_until = Some(world.now + KEPT_BETWEEN_REQUESTS);
}

/// A request for a claim is over. `reply` is `None` if its caller or the monitor has gone away.
pub fn note_answered(world: &mut World, id: ProgramId, reply: Option<Reply>) {
    let program = &mut world.programs[id];
    let arrival = &mut program.arrival;
    if !std::mem::take(&mut arrival.is_asking) {
        return;
    }
    match reply {
        Some(Reply::Held(_)) if program.stands_by => {
            arrival.kept_until = arrival.kept_until.and(Some(world.now + KEPT_BETWEEN_REQUESTS));
        }
        Some(Reply::NotStored | Reply::Stopping) => arrival.kept_until = None,
        _ => *arrival = Arrival::default(),
    }
}

/// The monitor starts, with these waiters stored.
pub fn note_restored_waiters<'a>(world: &mut World, rows: impl Iterator<Item = &'a WaiterRow>) {
    for program in &mut world.programs {
        program.arrival = Arrival::default();
    }
    for row in rows {
        let is_known_again = row.view == world.kernel.pid_view();
        let arrival = &mut world.programs[row.program].arrival;
        // A program has two rows only if the removal of the first was lost.
        if arrival.earliest.is_none() {
            *arrival = Arrival {
                kept_until: if is_known_again {
                    Some(world.now + KEPT_AFTER_RESTART)
                } else {
                    None
                },
                is_asking: false,
                has_outlasted_restart: is_known_again,
                ..row.arrival
            };
        }
    }
}

/// Returns those of `waiters` that `claimant` blocks: they need what it holds, or what such a waiter holds,
/// or they are behind such a waiter. `is_behind` says whether the first of two came after the second.
fn blocked_by(
    world: &World,
    claimant: ProgramId,
    holders: &[ProgramId],
    waiters: &[ProgramId],
    is_behind: impl Fn(ProgramId, ProgramId) -> bool,
) -> Vec<ProgramId> {
    let programs = &world.programs;
    let mut blocked: Vec<ProgramId> = Vec::new();
    loop {
        let is_blocking = |holder: ProgramId| {
            let mut claimants = blocked.iter().chain([&claimant]);
            claimants.any(|it| is_same_claimant(&programs[*it], &programs[holder]))
        };
        let next = waiters.iter().filter(|it| !blocked.contains(it)).find(|waiter| {
            let needs = |other: &ProgramId| overlap(&programs[**waiter], &programs[*other]);
            holders.iter().any(|holder| needs(holder) && is_blocking(*holder))
                || blocked.iter().any(|ahead| needs(ahead) && is_behind(**waiter, *ahead))
        });
        match next {
            Some(waiter) => blocked.push(*waiter),
            None => return blocked,
        }
    }
}

/// Returns whether those in the way leave a claimant no room: one is on another path, or they need all the
/// slots.
fn is_kept_out(claimant: &Program, in_the_way: &[&Program]) -> bool {
    in_the_way.iter().any(|other| other.id != claimant.id)
        || in_the_way.len() >= claimant.exclusion.slot_count().into()
}

/// The monitor has decided to give this program its claim. `holders` have sessions that are not finished.
pub fn check_turn(world: &mut World, id: ProgramId, slot: u16, holders: &[ProgramId]) {
    let programs = &world.programs;
    let claimant = &programs[id];
    let arrived = claimant.arrival.earliest.expect("a claimant has been found before its grant");
    let may_wait = |it: &ProgramId| programs[*it].arrival.earliest.is_some();
    let waiters: Vec<_> = (0..programs.len()).filter(may_wait).collect();
    let may_be_behind = |one: ProgramId, other: ProgramId| {
        programs[other].arrival.earliest < Some(programs[one].arrival.latest)
    };
    let blocked = blocked_by(world, id, holders, &waiters, may_be_behind);

    let mut in_the_way = Vec::new();
    let mut goes_ahead = false;
    for (other, program) in programs.iter().enumerate().filter(|(_, it)| compete(it, claimant)) {
        let is_ahead = program.arrival.has_right(world.now)
            && program.arrival.latest < arrived
            && world.kernel.runs(program.main);
        if is_ahead && blocked.contains(&other) {
            goes_ahead = true;
        } else if is_ahead || (program.claim_granted_in.is_some() && is_alive(world, other)) {
            in_the_way.push(program);
        }
    }
    assert!(!is_kept_out(claimant, &in_the_way), "program {id} goes ahead of {in_the_way:#?}");

    let has_waited = claimant.arrival.has_right(world.now);
    let happened = [
        (goes_ahead, Count::HoldersGoneAhead),
        (slot > 0, Count::SlotsShared),
        (has_waited && claimant.wait != ClaimWait::Unstated, Count::WaitersServed),
        (has_waited && claimant.stands_by, Count::StandbysServed),
        (has_waited && claimant.arrival.has_outlasted_restart, Count::WaitersServedAfterRestart),
    ];
    for (has_happened, what) in happened {
        if has_happened {
            count(world, what);
        }
    }
    // It may get its place back, if the claim cannot be stored.
    world.programs[id].arrival.kept_until = None;
}

/// This program is about to be told that it holds its claim.
pub fn check_grant(world: &mut World, id: ProgramId) {
    let claimant = &world.programs[id];
    let slots = claimant.exclusion.slot_count();
    assert!(claimant.slot < slots, "program {id} has a slot that does not exist");
    let mut has_predecessor = false;
    for (other, program) in world.programs.iter().enumerate() {
        let Some(namespace) = program.claim_granted_in else { continue };
        let has_other_slot = program.id == claimant.id
            && program.exclusion.slot_count() == slots
            && program.slot != claimant.slot;
        if !compete(program, claimant) || program.has_forfeited || has_other_slot {
            continue;
        }
        has_predecessor = true;
        assert!(!is_alive(world, other), "programs {other} and {id} both hold {}", claimant.id);
        // A holder that gave up its socket had lost the claim before it began to exit.
        let died_holding =
            program.socket.is_none_or(|socket| world.kernel.files[socket].is_used_by(program.main));
        let is_exiting = world.kernel.tasks[program.main].state == State::Exiting;
        assert!(
            !(died_holding && is_exiting && namespace == world.kernel.namespace),
            "program {id} gets the claim while the dead holder still has its files open"
        );
    }
    if has_predecessor {
        count(world, Count::ClaimsHandedOver);
    }
}

/// At rest, whoever has a request open is stored as a waiter, runs, and has someone in the way.
pub fn check_waiters(world: &World, monitor: &Monitor) -> Result<(), String> {
    let programs = &world.programs;
    let mut holders = Vec::new();
    // The monitor cannot tell whose these claims are, so they are in the way of their own process too.
    let mut out_of_sight = Vec::new();
    for row in monitor.store().rows().filter(|row| !row.has_ended()) {
        if row.doubt == Some(Doubt::PidInvisible) {
            out_of_sight.push(&programs[row.programs[0]]);
        } else {
            holders.extend(row.programs.first());
        }
    }
    let waiters: Vec<_> = monitor.store().waiters().map(|row| row.program).collect();
    for program in monitor.requests().waiting_for_claims() {
        if !waiters.contains(&program) {
            return Err(format!("program {program} waits, and is not stored"));
        }
    }
    let position = |program| waiters.iter().position(|it| *it == program);
    for (index, &id) in waiters.iter().enumerate() {
        let waiter = &programs[id];
        if !world.kernel.runs(waiter.main) || !waiter.is_waiting_for_reply {
            return Err(format!("program {id} has gone, and keeps its place"));
        }
        let blocked = blocked_by(world, id, &holders, &waiters, |a, b| position(a) > position(b));
        let ahead = waiters[..index].iter().filter(|it| !blocked.contains(it));
        let mut in_the_way: Vec<_> = holders.iter().chain(ahead).map(|it| &programs[*it]).collect();
        in_the_way.retain(|other| compete(other, waiter));
        in_the_way.extend(out_of_sight.iter().filter(|other| overlap(other, waiter)));
        if !is_kept_out(waiter, &in_the_way) {
            return Err(format!("program {id} waits for {}, which is free", waiter.id));
        }
    }
    Ok(())
}
