//! What goes into a session's machine, and what comes out.

use alloc::{sync::Arc, vec::Vec};

use crate::{
    Answer, Baton, Death, Doubt, Fault, Holder, Keep, LockReport, Moment, Observation, Origin,
    Part, Policy, Process, Proof, Question, SocketId, Stamp, Withdrawal,
};

#[derive(Debug)]
pub enum Input {
    /// A look that was just taken. Only this and `Reap` can lead to a removal.
    Observed(Observation),
    /// The same, with an operator's order to remove the session.
    Reap(Observation),
    Hint(Hint),
    /// Its deadline has come, or someone wants to know: what was in doubt is found out afresh.
    Recheck,
    Answered(Answer),
    /// Asked for or not.
    Locks(LockReport),
    /// Every record that was written before [`Action::CatchUp`] has been read.
    CaughtUp,
    /// What became of an [`Action::Remove`]. It comes after the other actions of that step.
    Removed(Proof, Removal),
    /// This version of its record was found under the hidden name that an earlier run of the monitor gave it.
    FoundRetracted(Stamp, Origin),
    /// The configuration was read. Each session's first input.
    Configure(Arc<Policy>),
    /// A claim's holder names another endpoint.
    Redirect(Arc<[u8]>),
    /// A claim is to last while any process has this baton, as well as while its owner runs.
    Inherit(Baton),
    /// A claim is released, or the configuration no longer covers the session.
    Withdraw(Withdrawal),
}

/// What a source reports. It can be late, repeated or lost.
#[derive(Clone, Debug, PartialEq)]
pub enum Hint {
    /// The last thread of this process is exiting, and nothing else refers to these sockets.
    Exit { process: Process, doomed: Vec<u32> },
    /// The socket with this inode was closed for the last time.
    Close(u32),
    /// The owner may have exited.
    MaybeExit,
}

/// To be carried out in order.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Observe the session now, and send what was seen.
    Look,
    /// Send `Recheck` then. It replaces any earlier deadline.
    WakeAt(Moment),
    Ask(Question),
    AskLocks,
    CatchUp,
    /// The session has a new owner, or no longer a known one.
    Adopt(Option<Process>),
    /// Watch these in place of what was watched. A look follows a new watch, for a death just before it.
    Watch(Option<Process>, Option<Holder>),

    /// Store the session as alive or in this doubt, and log that if it is news.
    Announce(Option<Doubt>),
    Stuck,
    /// Store and log the ending. It comes once.
    End(Ending),
    /// Store the session again as it stands, if it has been announced.
    Remember,

    Remove(Proof),
    /// Log that a file is gone.
    Removed(Part, Origin),
    /// Log that a file stays.
    Kept(Part, Keep),
    /// Undo the retraction of the record.
    PutBack,
    /// Tell the operator why the reap did nothing.
    Refuse(Objection),

    /// The session's path is no longer its own. With a legacy, a successor is there.
    Vacate(Option<Legacy>),
    /// The socket at its endpoint is no longer its business, and may be a stray from now on.
    LeaveSocket(Legacy),
    /// Nothing is left to do.
    Finish,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Dead(Death),
    Withdrawn(Withdrawal),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removal {
    Done,
    /// Someone else removed it first.
    Vanished,
    /// The file is not the version that the proof names, and stays.
    Changed,
    /// The proof does not tolerate those who have it open.
    InUse,
    /// Its lock directory is more than a lock.
    Shared,
    Failed(Fault),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Objection {
    Alive,
    Kept(Keep),
}

impl Objection {
    /// Why a reap of all the sessions of one id fails, from each one's objection. A living session
    /// does not stand in the way of the others.
    pub fn overall(each: &[Option<Self>]) -> Option<Self> {
        let is_all_alive = each.iter().all(|objection| *objection == Some(Self::Alive));
        each.iter().flatten().copied().find(|objection| is_all_alive || *objection != Self::Alive)
    }
}

/// What a session knew of its files, for the next one at the same path.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Legacy {
    /// The inode of a record that is also a lock.
    pub(crate) lock_file: Option<u64>,
    /// A version of the record whose pid several processes had.
    pub(crate) contested: Option<Stamp>,
    /// A socket that was seen bound, and its owner.
    pub(crate) socket: Option<(SocketId, Option<Process>)>,
}
