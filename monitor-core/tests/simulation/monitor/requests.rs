//! The requests that the engines have not answered yet, and who is waiting for each.

use std::collections::BTreeMap;

use presenced_core::{
    ClaimRequest, Claimant, InheritedSocket, QueryId, Reply, Request, RequestId, SessionKey,
    WhichHolder,
};

use crate::{
    judge,
    world::{Call, Program, ProgramId, Step, World},
};

#[derive(Clone, Debug)]
pub enum Caller {
    /// A test or an operator.
    Person,
    /// A program has taken the step `Claim`, `StandBy` or `Release`.
    Program(ProgramId, Step),
    /// This user's engine has asked to hear when root's has been told of every record.
    Query(u32, QueryId),
}

struct Open {
    /// The uid of the engine that was asked.
    uid: u32,
    caller: Caller,
    is_postponed: bool,
    /// A standby's request ends when this session does.
    awaited_holder: Option<SessionKey>,
}

#[derive(Default)]
pub struct Requests {
    last_id: RequestId,
    open: BTreeMap<RequestId, Open>,
    replies: BTreeMap<RequestId, Reply>,
}

impl Requests {
    pub fn add(&mut self, uid: u32, caller: Caller) -> RequestId {
        self.last_id += 1;
        let open = Open { uid, caller, is_postponed: false, awaited_holder: None };
        self.open.insert(self.last_id, open);
        self.last_id
    }

    pub fn is_open(&self, id: RequestId) -> bool {
        self.open.contains_key(&id)
    }

    pub fn are_all_answered_or_postponed(&self) -> bool {
        self.open.values().all(|open| open.is_postponed)
    }

    /// Returns the programs whose request for a claim is open.
    pub fn waiting_for_claims(&self) -> impl Iterator<Item = ProgramId> {
        self.open.values().filter_map(|open| match open.caller {
            Caller::Program(program, Step::Claim) => Some(program),
            _ => None,
        })
    }

    pub fn reply_to(&self, id: RequestId) -> Option<Reply> {
        self.replies.get(&id).copied()
    }

    pub fn claimant(&self, id: RequestId) -> ProgramId {
        match self.open.get(&id).map(|open| &open.caller) {
            Some(Caller::Program(program, _)) => *program,
            other => panic!("request {id} is no open claim, but {other:?}"),
        }
    }

    /// Carries out `Action::Postpone`. `holder` is the newest session that holds the claim.
    pub fn postpone(&mut self, id: RequestId, holder: Option<SessionKey>, world: &mut World) {
        judge::note_waiting(world, self.claimant(id));
        let open = self.open.get_mut(&id).expect("only an open request is postponed");
        open.is_postponed = true;
        open.awaited_holder = holder;
    }

    /// Ends the requests of the standbys that wait for this holder, or with `None` of those that have found
    /// no holder to wait for. Returns them, to be cancelled.
    pub fn end_standbys(
        &mut self,
        uid: u32,
        holder: Option<SessionKey>,
        world: &mut World,
    ) -> Vec<RequestId> {
        let mut ended = Vec::new();
        for (id, open) in &self.open {
            let is_standby = matches!(open.caller, Caller::Program(_, Step::StandBy));
            if is_standby && open.is_postponed && (open.uid, open.awaited_holder) == (uid, holder) {
                ended.push(*id);
            }
        }
        for id in &ended {
            self.abandon(*id, world);
        }
        ended
    }

    /// Passes a reply on to a program, and returns who had asked.
    pub fn finish(&mut self, id: RequestId, reply: Reply, world: &mut World) -> Caller {
        let Open { caller, .. } = self.open.remove(&id).expect("only an open request gets a reply");
        self.replies.insert(id, reply);
        judge::note_request_over(world, id, Some(reply));
        let Caller::Program(program, step) = &caller else { return caller };
        world.programs[*program].is_waiting_for_reply = false;
        if *step != Step::Claim {
            return caller;
        }
        judge::note_answered(world, *program, Some(reply));
        if matches!(reply, Reply::Granted { .. }) {
            judge::check_grant(world, *program);
            world.programs[*program].claim_granted_in.get_or_insert(world.kernel.namespace);
        } else if reply == Reply::NoClaimant {
            world.programs[*program].plan = vec![Step::BeginExit];
        } else {
            let program = &mut world.programs[*program];
            program.plan.push(Step::Claim);
            if program.stands_by && matches!(reply, Reply::Held(_)) {
                program.plan.push(Step::StandBy);
            }
        }
        caller
    }

    /// Ends a request with no reply. A program then asks again.
    fn abandon(&mut self, id: RequestId, world: &mut World) {
        judge::note_request_over(world, id, None);
        let Some(Open { caller: Caller::Program(program, step), is_postponed, .. }) =
            self.open.remove(&id)
        else {
            return;
        };
        world.programs[program].is_waiting_for_reply = false;
        if step == Step::StandBy && is_postponed {
            judge::note_standby_over(world, program);
        } else {
            judge::note_answered(world, program, None);
            world.programs[program].plan.push(step);
        }
    }

    /// The monitor has gone, so every caller's connection closes.
    pub fn hang_up(&mut self, world: &mut World) {
        while let Some(id) = self.open.keys().next().copied() {
            self.abandon(id, world);
        }
    }

    /// Returns the uid and the id of the request that was cancelled.
    pub fn cancel_oldest(&mut self, world: &mut World) -> Option<(u32, RequestId)> {
        let is_external = |caller: &Caller| !matches!(caller, Caller::Query(..));
        let (&id, &Open { uid, .. }) = self.open.iter().find(|(_, it)| is_external(&it.caller))?;
        self.abandon(id, world);
        Some((uid, id))
    }

    /// Carries out `Action::FindClaimant`.
    pub fn find_claimant(&self, id: RequestId, world: &mut World) -> Option<Claimant> {
        let can_store = world.call(Call::WriteStore).is_ok();
        let program = self.claimant(id);
        let Program { main, inherited_socket, claim_granted_in, .. } = world.programs[program];
        // A program that only renews its claim does not name its inherited socket again.
        let inherited_socket = if claim_granted_in.is_some() { None } else { inherited_socket };
        let has_socket = inherited_socket.is_none_or(|it| world.kernel.files[it].is_used_by(main));
        if let Some(process) = world.kernel.process_of(main)
            && world.kernel.runs(main)
            && has_socket
        {
            let inherited_socket =
                inherited_socket.map(|file| InheritedSocket { socket: file as u32, namespace: 0 });
            judge::note_claimant_found(world, program);
            judge::note_asked(world, program);
            return Some(Claimant {
                process,
                sender: process,
                inherited_socket,
                changes_details: false,
                can_store,
            });
        }
        None
    }
}

/// `own_claim` is the session that the program's token stands for.
pub fn request_for(
    program: ProgramId,
    step: &Step,
    own_claim: Option<SessionKey>,
    world: &World,
) -> Request {
    let program = &world.programs[program];
    let id = program.info.id.clone();
    match step {
        Step::Release => Request::Release {
            id,
            holder: own_claim.map_or(WhichHolder::Nobody, WhichHolder::Session),
        },
        Step::StandBy => {
            Request::StandBy { id, callers: Vec::from_iter(world.kernel.process_of(program.main)) }
        }
        _ => Request::Claim(ClaimRequest {
            id,
            exclusion: program.exclusion,
            wait: program.wait,
            may_wait: true,
            endpoint: program.info.endpoint.clone(),
            has_heartbeat: false,
        }),
    }
}
