//! Tests that the kernel's maps empty again, that skipped probes are noticed, and what the signal probe
//! and the lock probe say. They load the real probes, so they need root.

use std::{
    fs::File,
    os::{
        fd::AsFd,
        unix::{fs::FileExt, net::UnixDatagram},
    },
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use presenced_core::{Descriptor, Holder, Process};
use rustix::{
    fs::{FlockOperation, fcntl_lock, flock},
    process::{Pid, Signal, kill_process},
    thread::{CpuSet, sched_getcpu, sched_setaffinity},
};

use super::{Probes, WatchId, drops::recursion_misses};
use crate::{
    evidence::{is_at_least, process::Stat},
    sources::{
        News, Source,
        testing::{self, Fixture, Victim, say_skipped},
    },
    sys::{identity, waker::Waker},
};

fn probes(fixture: &Fixture) -> &Probes {
    fixture.sources.probes.as_ref().unwrap()
}

/// Counts the entries in all the kernel's hash maps, and in the tables that go with them.
fn entry_count(probes: &Probes) -> usize {
    let state = probes.state.lock();
    state.exits.entry_count() + state.closes.entry_count() + state.spilled.0.keys().count()
}

fn holder_in(process: Process) -> Holder {
    let descriptor = Descriptor { process, thread: process.pid, fd: 0 };
    Holder { socket: 7, exact: true, descriptor: Some(descriptor) }
}

#[test]
fn a_watch_between_an_exit_and_its_report_leaves_no_entry() {
    let Some(mut fixture) = Fixture::start(&[Source::EbpfExit]) else { return };
    let mut victim = Victim::spawn();
    let first = fixture.watcher.watch(1, Some(victim.process), Some(holder_in(victim.process)));
    victim.kill();
    let second = fixture.watcher.watch(2, Some(victim.process), None);
    assert_eq!(fixture.reports().len(), 2);
    fixture.watcher.unwatch(1, first);
    fixture.watcher.unwatch(2, second);
    assert_eq!(entry_count(probes(&fixture)), 0);
}

#[test]
fn a_watch_between_a_close_and_its_report_leaves_no_entry() {
    let Some(mut fixture) = Fixture::start(&[Source::EbpfClose]) else { return };
    let socket = UnixDatagram::unbound().unwrap();
    let inode = rustix::fs::fstat(&socket).unwrap().st_ino as u32;
    let holder = Holder { socket: inode, exact: true, descriptor: None };
    let first = fixture.watcher.watch(1, None, Some(holder));
    drop(socket);
    let second = fixture.watcher.watch(2, None, Some(holder));
    presenced_testkit::wait_until("the close", || fixture.reports().len() == 2);
    fixture.watcher.unwatch(1, first);
    fixture.watcher.unwatch(2, second);
    assert_eq!(entry_count(probes(&fixture)), 0);
}

#[test]
fn a_watcher_that_is_dropped_leaves_no_entry() {
    let Some(mut fixture) = Fixture::start(&[Source::EbpfExit]) else { return };
    let victim = Victim::spawn();
    let _watches = fixture.watcher.watch(1, Some(victim.process), Some(holder_in(victim.process)));
    // The map of sockets can be filled even where the kernel refuses the close probe.
    assert!(probes(&fixture).watch_close(WatchId { watcher: 1, key: 1 }, 7));
    assert_eq!(entry_count(probes(&fixture)), 5);
    drop(fixture.watcher);
    assert_eq!(entry_count(fixture.sources.probes.as_ref().unwrap()), 0);
}

#[test]
fn exits_that_overflow_the_ring_are_delivered_and_leave_no_entry() {
    let Some(mut fixture) = Fixture::start(&[Source::EbpfExit]) else { return };
    // The ring buffer has one page, and a report takes more than 128 bytes.
    let exits = rustix::param::page_size() / 128;
    let mut all_watches = Vec::new();
    for key in 0..exits as u64 {
        let victim = Victim::spawn();
        all_watches.push((key, fixture.watcher.watch(key, Some(victim.process), None)));
    }
    // The periodic check comes from a thread that is no worker.
    probes(&fixture).check_for_drops(&Waker::new().unwrap());
    assert!(probes(&fixture).dropped() > 0);
    assert_eq!(fixture.reports().len(), exits);
    for (key, watches) in all_watches {
        fixture.watcher.unwatch(key, watches);
    }
    assert_eq!(entry_count(probes(&fixture)), 0);
}

#[test]
fn each_probes_count_of_skipped_runs_is_readable_without_capabilities() {
    if !is_at_least(5, 12) {
        say_skipped("the kernel counts skipped runs only from Linux 5.12");
        return;
    }
    let Some(sources) = testing::start(&[Source::EbpfExit]) else { return };
    let files = sources.probes.as_ref().unwrap().counters.fdinfo_files.as_slice();
    // There is an exit probe and a signal probe at least.
    assert!(files.len() >= 2);
    // Capabilities belong to a thread, so the other tests keep theirs.
    std::thread::scope(|threads| {
        threads.spawn(|| {
            identity::drop_capabilities(false).unwrap();
            assert!(files.iter().all(|file| recursion_misses(file).is_some()));
        });
    });
}

/// An ordinary file stands in for the kernel's, so that this runs on kernels that never skip a probe.
#[test]
fn each_rise_in_skipped_runs_has_every_session_checked_once() {
    let Some(mut sources) = testing::start(&[Source::EbpfExit]) else { return };
    let fdinfo = tempfile::tempfile().unwrap();
    sources.probes.as_mut().unwrap().counters.fdinfo_files = vec![fdinfo.try_clone().unwrap()];
    let fixture = Fixture::new(sources);
    for (count, has_risen) in [(0, false), (2, true), (2, false), (3, true)] {
        let text = format!("run_cnt:\t0\nrecursion_misses:\t{count}\nverified_insns:\t9\n");
        fdinfo.write_all_at(text.as_bytes(), 0).unwrap();
        probes(&fixture).check_for_drops(&Waker::new().unwrap());
        assert_eq!(fixture.mailbox.take_overflowed(), has_risen);
        assert_eq!(probes(&fixture).skipped_runs(), count);
    }
}

/// On one CPU, ordinary threads exit all the time, and real-time threads interrupt them to exit too.
/// A preemptible kernel soon interrupts one inside the exit probe, and skips the probe for the other.
#[test]
fn a_probe_that_the_kernel_really_skips_is_noticed() {
    let Some(mut fixture) = Fixture::start(&[Source::EbpfExit]) else { return };
    // The probe runs for longer in a watched process.
    let this_process = Stat::read(std::process::id()).unwrap().process;
    let _watches = fixture.watcher.watch(1, Some(this_process), None);
    let counters = &probes(&fixture).counters;
    let mut one_cpu = CpuSet::new();
    one_cpu.set(sched_getcpu());
    let end_a_thread = || std::thread::spawn(|| ()).join().unwrap();
    let deadline = Instant::now() + Duration::from_secs(2);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|threads| {
        threads.spawn(|| {
            sched_setaffinity(None, &one_cpu).unwrap();
            while !is_done.load(Relaxed) && Instant::now() < deadline {
                end_a_thread();
            }
        });
        threads.spawn(|| {
            sched_setaffinity(None, &one_cpu).unwrap();
            if presenced_testkit::set_realtime(1).is_ok() {
                while counters.read_skipped_runs() == 0 && Instant::now() < deadline {
                    std::thread::sleep(Duration::from_micros(150));
                    end_a_thread();
                }
            }
            is_done.store(true, Relaxed);
        });
    });
    if counters.read_skipped_runs() == 0 {
        say_skipped("the kernel skipped no probe, as when it does not preempt its own code");
        return;
    }
    probes(&fixture).check_for_drops(&Waker::new().unwrap());
    assert!(fixture.mailbox.take_overflowed());
    assert!(probes(&fixture).skipped_runs() > 0);
}

#[test]
fn a_stop_is_reported_but_is_no_report_of_an_exit() {
    let Some(mut fixture) = Fixture::start(&[Source::EbpfExit]) else { return };
    let victim = Victim::spawn();
    let _watches = fixture.watcher.watch(1, Some(victim.process), None);
    let pid = Pid::from_raw(victim.process.pid as i32).unwrap();
    kill_process(pid, Signal::WINCH).unwrap();
    assert!(fixture.reports().is_empty() && fixture.mailbox.take_job_control().is_empty());
    kill_process(pid, Signal::STOP).unwrap();
    assert!(fixture.reports().is_empty());
    assert_eq!(Vec::from_iter(fixture.mailbox.take_job_control()), [1]);
}

#[test]
fn the_lock_probe_vouches_only_for_a_file_that_nobody_has_locked() {
    let Some(fixture) = Fixture::start(&[Source::EbpfExit]) else { return };
    let lockers: [fn(&File); 2] = [
        |file| flock(file, FlockOperation::LockShared).unwrap(),
        |file| fcntl_lock(file, FlockOperation::LockExclusive).unwrap(),
    ];
    for lock in lockers {
        let file = tempfile::NamedTempFile::new().unwrap();
        let opened_by_monitor = File::open(file.path()).unwrap();
        assert!(probes(&fixture).is_never_locked(opened_by_monitor.as_fd()));
        lock(file.as_file());
        assert!(!probes(&fixture).is_never_locked(opened_by_monitor.as_fd()));
    }
}

#[test]
fn a_report_keeps_its_signals_when_its_watch_is_removed() {
    let Some(mut fixture) = Fixture::start(&[Source::EbpfExit]) else { return };
    let mut victim = Victim::spawn();
    let watches = fixture.watcher.watch(1, Some(victim.process), None);
    victim.kill();
    let News::Exit(report) = fixture.reports().remove(0).news else { panic!("that is no exit") };
    fixture.watcher.unwatch(1, watches);
    let senders = Vec::from_iter(report.signals().iter().map(|origin| origin.sender.pid));
    assert_eq!(senders, [std::process::id()]);
}
