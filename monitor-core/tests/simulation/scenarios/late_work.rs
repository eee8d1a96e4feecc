//! What a lost report or a failed call has held up is still done in the end.

use std::time::Duration;

use crate::{
    host::Host,
    world::{Call, Format, Interruption, Registry, Step, programs::Description},
};

/// This is long enough for a round of the periodic check, and for the retry of a failed unlink.
const AFTER_THE_BACKSTOPS: Duration = Duration::from_secs(35);

#[test]
fn a_claim_ends_although_the_report_of_the_exit_is_lost_and_a_child_has_the_socket() {
    let mut host = Host::new(Registry::new(Format::Claims));
    let holder = host.start(Description::new("job").with_socket(), &[Step::Bind, Step::Claim]);
    host.run_for(Duration::from_secs(1));
    assert_eq!(host.take_log(), ["alive job"]);

    host.perform(holder, &[Step::Fork, Step::Exit]);
    host.world.kernel.reports.clear();
    host.run_for(AFTER_THE_BACKSTOPS);
    assert!(host.take_log().contains(&"dead job process-exit".to_owned()));
}

#[test]
fn an_empty_directory_goes_after_a_hidden_socket_that_could_not_be_unlinked_at_first() {
    let mut registry = Registry::new(Format::Sockets);
    registry.policy.remove_empty_dir = true;
    let mut host = Host::new(registry);
    let description = Description { has_pid: false, ..Description::new("a").with_socket() };
    let server = host.start(description, &[Step::Bind]);
    host.settle();

    host.before(Call::Unlink, Interruption::Failure);
    host.before(Call::Unlink, Interruption::Failure);
    host.perform(server, &[Step::Exit]);
    host.run_for(AFTER_THE_BACKSTOPS);
    assert!(host.files().is_empty());
}

#[test]
fn a_lock_directory_goes_soon_after_an_exit_that_took_very_long() {
    let mut host = Host::new(Registry::new(Format::LockDirectories));
    let script = host.start(Description::new("a"), &[Step::MakeLockDirectory, Step::WritePid]);
    host.settle();
    host.perform(script, &[Step::BeginExit]);
    host.run_for(Duration::from_secs(40));
    assert!(host.exists("/run/a.d/pid"));

    host.perform(script, &[Step::Exit]);
    host.world.kernel.reports.clear();
    host.run_for(Duration::from_secs(3));
    assert!(host.files().is_empty());
}

#[test]
fn a_socket_that_two_dead_sessions_name_goes_with_the_second_death() {
    let mut host = Host::new(Registry::new(Format::Records));
    host.sources.close_probe = false;
    host.crash_and_restart();
    host.settle();
    // The first record is read only after its writer has died and the next run has bound the socket.
    let description = Description::new("a.json").with_socket();
    host.start(description, &[Step::Bind, Step::Publish, Step::Exit]);
    let successor = host.start(description, &[Step::Bind]);
    host.settle();
    host.perform(successor, &[Step::Publish]);
    host.settle();
    assert!(host.take_log().contains(&"kept /sock/a.json/s bound".to_owned()));

    host.perform(successor, &[Step::Exit]);
    host.settle();
    assert!(!host.exists("/sock/a.json/s"));
}
