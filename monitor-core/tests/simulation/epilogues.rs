//! The owners of ended sessions, and the verdict on what is told of their exits.

use presenced_core::{Death, EPILOGUE, Ending, Epilogue, EpilogueAction, Moment, Process, Senses};

use crate::{
    Sim,
    kernel::{Name, Run},
    senses::{Look, Pins},
};

pub struct Departing {
    epilogue: Epilogue,
    pub owner: usize,
    since: Moment,
    pub due: Moment,
    /// Its owner ran on after the ending, which said nothing of an exit.
    must_tell: bool,
}

impl Sim {
    pub fn begin_epilogue(&mut self, owner: Option<Process>, ending: Ending) {
        let Some(owner) = owner.and_then(|owner| self.kernel.task_of(owner)) else { return };
        self.monitor.epilogues.push(Departing {
            epilogue: Epilogue::begin(ending, self.monitor.sees_exits, self.now),
            owner,
            since: self.now,
            due: self.now,
            must_tell: ending == Ending::Dead(Death::SocketClosed),
        });
    }

    pub fn look_at_epilogue(&mut self, index: usize) {
        let owner = self.monitor.epilogues[index].owner;
        let process = self.kernel.tasks[owner].process;
        let mut look = Look { sim: self, path: Name::Record(0), slot: 0, pins: Pins::default() };
        let liveness = look.process(process);
        // /proc can show a status for a process that only seems to be exiting.
        let has_status = liveness.is_ending() && self.rng.bool();
        let departing = &mut self.monitor.epilogues[index];
        let end = departing.since + EPILOGUE;
        match departing.epilogue.step(liveness, has_status, self.now) {
            EpilogueAction::LookAt(due) => {
                assert!(self.now < due && due <= end, "an epilogue waits until {due:?}");
                return departing.due = due;
            }
            EpilogueAction::Tell => {
                assert_ne!(self.kernel.tasks[owner].run, Run::Runs, "the living have exited");
                self.truth.tally.exits_told += 1;
            }
            EpilogueAction::Finish if liveness.has_ended() => {
                assert!(!has_status && !departing.must_tell, "an exit goes untold");
            }
            EpilogueAction::Finish => assert!(self.now >= end, "an epilogue is cut short"),
        }
        self.monitor.epilogues.swap_remove(index);
    }
}
