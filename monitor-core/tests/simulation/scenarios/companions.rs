//! A companion goes only if nobody else needs it.

use super::AFTER_THE_HOLD;
use crate::{
    host::Host,
    world::{Access, FileType, Format, Registry, Step, paths::path, programs::Description},
};

#[test]
fn a_companion_that_has_no_lease_stays_while_another_process_has_it_locked() {
    let mut host = Host::new(Registry::new(Format::Records));
    let create = Step::Create(path("/run/a.lock"), FileType::Large);
    let owner = host.start(Description::new("a.json"), &[create, Step::Publish]);
    host.start(Description::new("other"), &[Step::Use(path("/run/a.lock"), Access::Lock)]);
    host.settle();

    host.perform(owner, &[Step::Exit]);
    host.run_for(AFTER_THE_HOLD);
    assert_eq!(host.files(), ["/run/a.lock"]);
    assert_eq!(host.take_log().last().unwrap(), "kept /run/a.lock in-use");
}

#[test]
fn a_companion_of_two_records_goes_with_the_last() {
    let mut host = Host::new(Registry::new(Format::Records));
    let create = Step::Create(path("/run/a.lock"), FileType::Plain);
    let first = host.start(Description::new("a.json"), &[create, Step::Publish]);
    let second = host.start(Description::new("a.pid"), &[Step::Publish]);
    host.settle();

    host.perform(first, &[Step::Exit]);
    host.run_for(AFTER_THE_HOLD);
    assert_eq!(host.files(), ["/run/a.lock", "/run/a.pid"]);

    host.perform(second, &[Step::Exit]);
    host.run_for(AFTER_THE_HOLD);
    assert!(host.files().is_empty());
}

#[test]
fn a_stop_just_after_a_death_leaves_no_companion() {
    let mut host = Host::new(Registry::new(Format::Records));
    let create = Step::Create(path("/run/a.lock"), FileType::Plain);
    let owner = host.start(Description::new("a.json"), &[create, Step::Publish]);
    host.settle();

    host.perform(owner, &[Step::Exit]);
    host.step_until("Remove");
    host.stop();
    assert!(host.files().is_empty(), "{:?}", host.files());
}
