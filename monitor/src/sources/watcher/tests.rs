//! Tests that changing a watch loses nothing, with real processes and the real sources.

use std::os::{fd::AsRawFd, unix::net::UnixDatagram};

use presenced_core::{Descriptor, Holder};
use rustix::process::{Pid, Signal, kill_process};

use crate::{
    evidence::{is_at_least, process::Stat},
    sources::{
        News, Report, Source,
        testing::{Fixture, Victim, say_skipped},
    },
};

/// Asserts that the one report is the exit probe's, for `key`, and names this process as the killer.
#[track_caller]
fn assert_killed_by_us(reports: &[Report], key: u64) {
    let [Report { key: reported_key, news: News::Exit(report), .. }] = reports else {
        panic!("expected one exit, and got {} reports", reports.len());
    };
    let exited = report.exited;
    assert_eq!(*reported_key, key);
    assert_eq!(exited.sender.signal, exited.status);
    assert_eq!(exited.sender.pid, std::process::id());
}

#[test]
fn replacing_a_watch_keeps_the_sender_of_a_pending_signal() {
    let Some(mut fixture) = Fixture::start(&[Source::EbpfExit]) else { return };
    let mut victim = Victim::spawn();
    let owner = victim.process;
    let send = |signal| kill_process(Pid::from_raw(owner.pid as i32).unwrap(), signal).unwrap();
    let mut watches = fixture.watcher.watch(1, Some(owner), None);
    send(Signal::STOP);
    presenced_testkit::wait_until("the stop", || Stat::read(owner.pid).unwrap().is_stopped);
    send(Signal::TERM);

    fixture.watcher.replace(1, &mut watches, Some(owner), None);
    let descriptor = Descriptor { process: owner, thread: owner.pid, fd: 0 };
    let holder = Holder { socket: 7, exact: true, descriptor: Some(descriptor) };
    fixture.watcher.replace(1, &mut watches, Some(owner), Some(holder));

    send(Signal::CONT);
    victim.reap();
    assert_killed_by_us(&fixture.reports(), 1);
}

#[test]
fn a_second_key_gets_an_exit_that_was_reported_just_before() {
    let Some(mut fixture) = Fixture::start(&[Source::EbpfExit]) else { return };
    let mut victim = Victim::spawn();
    let mut first = fixture.watcher.watch(1, Some(victim.process), None);
    victim.kill();
    assert_killed_by_us(&fixture.reports(), 1);

    fixture.watcher.replace(1, &mut first, Some(victim.process), None);
    let _second = fixture.watcher.watch(2, Some(victim.process), None);
    assert_killed_by_us(&fixture.reports(), 2);
}

#[test]
fn replacing_a_watch_keeps_the_pidfd_and_its_status() {
    let Some(mut fixture) = Fixture::start(&[Source::Pidfd]) else { return };
    let mut victim = Victim::spawn();
    let mut watches = fixture.watcher.watch(1, Some(victim.process), None);
    victim.kill();

    fixture.watcher.replace(1, &mut watches, Some(victim.process), None);
    assert!(fixture.has_pidfd_report());
    if is_at_least(6, 15) {
        assert_eq!(fixture.watcher.exit_status(victim.process), Some(libc::SIGKILL as u32));
    } else {
        say_skipped("a pidfd keeps the exit status only from Linux 6.15");
    }
}

#[test]
fn replacing_a_watch_keeps_a_close_that_is_not_yet_read() {
    let Some(mut fixture) = Fixture::start(&[Source::Inotify]) else { return };
    let socket = UnixDatagram::unbound().unwrap();
    let inode = rustix::fs::fstat(&socket).unwrap().st_ino as u32;
    let process = Stat::read(std::process::id()).unwrap().process;
    let descriptor = Descriptor { process, thread: process.pid, fd: socket.as_raw_fd() as u32 };
    let holder = Holder { socket: inode, exact: true, descriptor: Some(descriptor) };
    let mut watches = fixture.watcher.watch(1, None, Some(holder));
    drop(socket);

    fixture.watcher.replace(1, &mut watches, None, Some(holder));
    // A child that another test is starting can hold a copy of the socket for a moment.
    presenced_testkit::wait_until("the close", || {
        fixture.reports().iter().any(|report| matches!(report.news, News::Close(n) if n == inode))
    });
}

#[test]
fn the_completion_of_an_exit_is_reported_beside_the_exit_probe() {
    let Some(mut fixture) = Fixture::start(&[Source::EbpfExit, Source::Pidfd]) else { return };
    let mut victim = Victim::spawn();
    let watches = fixture.watcher.watch(1, Some(victim.process), None);
    fixture.watcher.watch_exit_completion(1, &watches, victim.process);
    assert!(!fixture.has_pidfd_report());
    victim.kill();
    let sources: Vec<_> = fixture.reports().iter().map(|report| report.source).collect();
    assert_eq!(sources, [Source::EbpfExit, Source::Pidfd]);
}

#[test]
fn an_exit_that_is_complete_already_is_reported_at_once() {
    for source in [Source::EbpfExit, Source::Pidfd] {
        let Some(mut fixture) = Fixture::start(&[source, Source::Pidfd]) else { continue };
        let mut victim = Victim::spawn();
        let watches = fixture.watcher.watch(1, Some(victim.process), None);
        victim.kill();
        assert_eq!(fixture.reports().len(), 1);
        fixture.watcher.watch_exit_completion(1, &watches, victim.process);
        assert!(fixture.has_pidfd_report(), "{source}");
    }
}

#[test]
fn replacing_undoes_the_wait_for_completion_and_nothing_else() {
    for source in [Source::EbpfExit, Source::Pidfd] {
        let Some(mut fixture) = Fixture::start(&[source, Source::Pidfd]) else { continue };
        let mut victim = Victim::spawn();
        let mut watches = fixture.watcher.watch(1, Some(victim.process), None);
        fixture.watcher.watch_exit_completion(1, &watches, victim.process);
        fixture.watcher.replace(1, &mut watches, Some(victim.process), None);
        victim.kill();
        let sources: Vec<_> = fixture.reports().iter().map(|report| report.source).collect();
        assert_eq!(sources, [source]);
    }
}

#[test]
fn the_wait_for_completion_needs_the_pidfd_source() {
    let Some(mut fixture) = Fixture::start(&[]) else { return };
    let mut victim = Victim::spawn();
    let watches = fixture.watcher.watch(1, Some(victim.process), None);
    fixture.watcher.watch_exit_completion(1, &watches, victim.process);
    victim.kill();
    assert!(!fixture.has_pidfd_report());
}
