//! Shows the `Forest` the host's processes: through the fork probe where there is one, and through /proc.

use std::collections::HashSet;

use presenced_core::{Lineage, Liveness, MissedForks, OsError, Process, TreeObserver};

use crate::{
    evidence::process::{self, Stat},
    pool::Progress,
    search::parents,
    sources::ebpf::ForkProbe,
    sys::fault,
};

/// The fork probe, with what is known of the forks and exits that it has not seen.
pub struct Recorder {
    pub probe: ForkProbe,
    attached_at: u64,
    skipped_runs: [u64; 2],
    /// The clock tick at which a skipped fork was last noticed.
    last_skipped_fork: Option<u64>,
    has_skipped_exits: bool,
}

impl Recorder {
    /// Takes a probe that has just been attached. It returns only when the present clock tick is over,
    /// so that any process that starts afterwards is known to have been recorded.
    pub fn new(probe: ForkProbe) -> Self {
        let attached_at = process::current_tick();
        while process::current_tick() == attached_at {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Self {
            probe,
            attached_at,
            skipped_runs: [0; 2],
            last_skipped_fork: None,
            has_skipped_exits: false,
        }
    }

    /// Returns whether the kernel has skipped the probe since the last call.
    pub fn check_for_skips(&mut self) -> bool {
        let [forks, exits] = self.probe.skipped_runs();
        let [earlier_forks, earlier_exits] = self.skipped_runs;
        if forks > earlier_forks {
            self.last_skipped_fork = Some(process::current_tick());
        }
        self.has_skipped_exits |= exits > earlier_exits;
        self.skipped_runs = [forks.max(earlier_forks), exits.max(earlier_exits)];
        forks > earlier_forks || exits > earlier_exits
    }

    pub fn skipped_forks(&self) -> u64 {
        self.skipped_runs[0]
    }

    /// Deletes a process's entry if it is past the point at which the probe would have. Returns whether
    /// it was.
    fn forget_if_exited(&mut self, process: Process) -> bool {
        let has_exited =
            matches!(process::check(process).0, Liveness::Gone | Liveness::SeemsExiting);
        if has_exited {
            self.probe.delete(process);
        }
        has_exited
    }
}

/// One of these serves one update of the forest.
pub struct HostObserver<'a> {
    recorder: Option<&'a mut Recorder>,
    progress: &'a Progress,
    /// The pids of which the scan of /proc, if there has been one, cannot give all the children.
    doubtful_parents: Option<HashSet<u32>>,
}

impl<'a> HostObserver<'a> {
    pub fn new(recorder: Option<&'a mut Recorder>, progress: &'a Progress) -> Self {
        Self { recorder, progress, doubtful_parents: None }
    }
}

impl TreeObserver for HostObserver<'_> {
    fn recorded_after(&self) -> Option<u64> {
        self.recorder.as_ref().map(|recorder| recorder.attached_at)
    }

    fn recorded(&mut self) -> Result<Vec<Lineage>, OsError> {
        let Some(recorder) = &mut self.recorder else { return Ok(Vec::new()) };
        recorder.check_for_skips();
        let mut lineages = recorder.probe.read_all().map_err(fault)?;
        if std::mem::take(&mut recorder.has_skipped_exits) {
            lineages.retain(|lineage| {
                self.progress.begin_step();
                !recorder.forget_if_exited(lineage.process)
            });
        }
        Ok(lineages)
    }

    fn scan(&mut self) -> Result<Vec<Lineage>, OsError> {
        let mut scan = parents::scan(&|| self.progress.begin_step()).map_err(fault)?;
        let mut doubtful_parents = scan.parents_of_zombies;
        for lineage in &mut scan.running {
            if scan.maybe_strangers.contains(&lineage.process) {
                doubtful_parents.extend(lineage.ancestors.pop().map(|parent| parent.pid));
            }
        }
        self.doubtful_parents = Some(doubtful_parents);
        Ok(scan.running)
    }

    fn has_exited(&mut self, process: Process) -> bool {
        self.progress.begin_step();
        process::check(process).0 == Liveness::Gone
    }

    fn has_lost_no_child(&mut self, process: Process) -> bool {
        self.progress.begin_step();
        // A child that has exited is a zombie first, and counts in its parent's totals after that.
        let is_doubtful =
            self.doubtful_parents.as_ref().is_none_or(|it| it.contains(&{ process.pid }));
        let Ok(stat) = Stat::read(process.pid) else { return false };
        stat.process == process && !is_doubtful && !stat.may_have_reaped && !stat.exiting
    }

    fn missed_forks(&mut self) -> MissedForks {
        let Some(recorder) = &mut self.recorder else { return MissedForks::default() };
        recorder.check_for_skips();
        let in_trees = recorder.probe.last_lost_in_trees();
        MissedForks { of_anyone: recorder.last_skipped_fork, in_trees }
    }

    fn missed_outside_trees(&mut self, uid: u32) -> Option<u64> {
        self.recorder.as_ref()?.probe.last_lost_outside_trees(uid)
    }

    fn mark(&mut self, lineage: &Lineage, user: Option<u32>) -> bool {
        self.progress.begin_step();
        let Some(recorder) = &mut self.recorder else { return true };
        // The probe may add or delete the entry during the first attempt.
        let is_new =
            recorder.probe.write(lineage, user).or_else(|| recorder.probe.write(lineage, user));
        if is_new == Some(false) {
            return true;
        }
        // The process may have exited just before its entry was added, and nothing would delete that.
        recorder.forget_if_exited(lineage.process) || is_new.is_some()
    }
}
