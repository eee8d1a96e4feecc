//! What the programs in a random run claim, and how they wait for it.

use std::time::Duration;

use presenced_core::ClaimWait;

use super::{
    Step, World,
    programs::Description,
    registry::{IDS, PATH_IDS},
};

/// Chooses a new program's claim, and returns its first steps.
pub fn plan(world: &mut World, description: &mut Description) -> Vec<Step> {
    // Half of a run's programs want the same kind of claim, so that long queues form.
    let kind = match world.programs.first() {
        Some(first) if world.rng.bool() && first.exclusion.is_path => 2,
        Some(first) if world.rng.bool() && first.exclusion.slots.is_some() => 1,
        _ => world.rng.u32(..3),
    };
    match kind {
        0 => description.id = IDS[usize::from(world.one_in(4))],
        1 => {
            description.id = IDS[2];
            description.exclusion.slots = Some(if world.one_in(8) { 3 } else { 2 });
        }
        _ => {
            description.id = PATH_IDS[world.rng.usize(..PATH_IDS.len())];
            description.exclusion.is_path = !world.one_in(20);
        }
    }
    description.wait = match world.rng.u32(..10) {
        0 => ClaimWait::No,
        1 => ClaimWait::Unstated,
        2 => ClaimWait::Yes(Some(Duration::from_millis(world.rng.u64(..300)))),
        3..7 if kind == 0 => {
            description.stands_by = true;
            ClaimWait::Unstated
        }
        _ => ClaimWait::Yes(None),
    };
    if world.one_in(3) && join_a_process(world, description) {
        return vec![Step::Claim];
    }
    description.has_inherited_socket = world.one_in(3);
    description.has_socket = kind == 0 && world.rng.bool();
    if description.has_socket { vec![Step::Claim, Step::Bind] } else { vec![Step::Claim] }
}

/// Makes the program one more claim of a process that is running. Returns false if there is none.
fn join_a_process(world: &mut World, description: &mut Description) -> bool {
    // A process that holds a path is the likeliest to block a waiter, and then to ask for more.
    let must_hold_path = description.exclusion.is_path && world.rng.bool();
    let mut hosts = Vec::new();
    for (id, program) in world.programs.iter().enumerate() {
        let holds_path = program.exclusion.is_path && program.claim_granted_in.is_some();
        if world.kernel.runs(program.main) && (holds_path || !must_hold_path) {
            hosts.push(id);
        }
    }
    let Some(host) = world.rng.choice(hosts) else { return false };
    description.process_of = Some(host);
    description.uid = world.programs[host].uid;
    // With no ticket of its own, a second request for one id would be a renewal.
    let main = world.programs[host].main;
    let has_that_id = world.programs.iter().any(|it| it.main == main && it.id == description.id);
    if has_that_id || world.one_in(5) {
        description.exclusion.ticket = Some(world.programs.len() as u64);
        description.stands_by = false;
    }
    true
}
