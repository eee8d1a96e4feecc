//! Tests of how a request for a claim is decided, given who holds the claim now.

use alloc::{format, string::String};

use super::{config, restored};
use crate::{
    ClaimRequest, ClaimWait, Claimant, Config, Exclusion, Inheritance, InheritedSocket, Kind,
    Process, Reply, SessionKey, StoredFacts, WhichHolder,
    engine::{
        claims::Claims,
        requests::{Context, Next},
        scheduler::Scheduler,
        table::SessionTable,
    },
    test_support::{OTHER, OWNER, UID, path},
};

const SOCKET: InheritedSocket = InheritedSocket { socket: 1, namespace: 1 };
const HOLDER: SessionKey = 1;

const TWO_SLOTS: Exclusion = Exclusion { slots: Some(2), is_path: false, ticket: None };

fn request() -> ClaimRequest {
    ClaimRequest {
        id: "a".into(),
        exclusion: Exclusion::default(),
        wait: ClaimWait::No,
        may_wait: true,
        endpoint: None,
        has_heartbeat: false,
    }
}

fn claimant(process: Process) -> Claimant {
    Claimant {
        process,
        sender: process,
        inherited_socket: None,
        changes_details: false,
        can_store: true,
    }
}

struct Holders {
    claims: Claims,
    table: SessionTable,
}

fn free() -> Holders {
    Holders { claims: Claims::new(UID), table: SessionTable::default() }
}

impl Holders {
    /// Has `OWNER` hold the claim `a`.
    fn with(mut self, exclusion: Exclusion, inheritance: Option<Inheritance>) -> Self {
        let facts = StoredFacts { inheritance, ..StoredFacts::default() };
        let key = self.table.add(restored(Kind::Claim, "", facts));
        self.claims.restore_holder(key, self.table.get(key).unwrap(), exclusion, key as u16 - 1);
        self
    }

    fn release(mut self, name: &str, holder: WhichHolder) -> Reply {
        let cx = Context {
            config: &config(),
            table: &mut self.table,
            scheduler: &mut Scheduler::default(),
        };
        let Next::Reply(reply) = self.claims.release(name, holder, cx) else {
            panic!("a release is answered at once");
        };
        reply
    }
}

fn held(inheritance: Option<Inheritance>) -> Holders {
    free().with(Exclusion::default(), inheritance)
}

fn decide(mut holders: Holders, request: &ClaimRequest, claimant: Claimant) -> String {
    let config = Config { session_limit: 1, ..config() };
    let scheduler = &mut Scheduler::default();
    let cx = Context { config: &config, table: &mut holders.table, scheduler };
    match holders.claims.decide(1, request, claimant, cx) {
        Next::Reply(reply) => format!("{reply:?}"),
        Next::CatchUp => "renewed".into(),
        Next::Wait => "granted".into(),
        Next::Check(key) => format!("checks {key}"),
    }
}

#[test]
fn a_free_claim_is_granted_only_if_there_is_room_and_it_can_be_stored() {
    assert_eq!(decide(free(), &request(), claimant(OTHER)), "granted");
    let no_disk = Claimant { can_store: false, ..claimant(OTHER) };
    assert_eq!(decide(free(), &request(), no_disk), "NotStored");
    let second = ClaimRequest { id: "b".into(), ..request() };
    assert_eq!(decide(held(None), &second, claimant(OTHER)), "TooManyClaims");
}

#[test]
fn a_user_with_too_many_waiters_is_refused_only_a_wait() {
    let waiting = ClaimRequest { wait: ClaimWait::Yes(None), may_wait: false, ..request() };
    assert_eq!(decide(held(None), &waiting, claimant(OTHER)), "TooManyWaiters");
    assert_eq!(decide(held(None), &waiting, claimant(OWNER)), "renewed");
    assert_eq!(decide(free(), &waiting, claimant(OTHER)), "granted");
    let not_waiting = ClaimRequest { wait: ClaimWait::No, ..waiting };
    assert_eq!(decide(held(None), &not_waiting, claimant(OTHER)), "Held(1)");
}

#[test]
fn only_its_holder_may_ask_for_a_claim_again() {
    assert_eq!(decide(held(None), &request(), claimant(OWNER)), "renewed");
    assert_eq!(decide(held(None), &request(), claimant(OTHER)), "Held(1)");
}

#[test]
fn a_process_that_has_inherited_a_claim_may_only_renew_its_heartbeat() {
    let passed = Some(Inheritance { inherited_socket: SOCKET, has_passed: true });
    assert_eq!(decide(held(passed), &request(), claimant(OWNER)), "Held(1)");
    let heartbeat = ClaimRequest { has_heartbeat: true, ..request() };
    assert_eq!(decide(held(passed), &heartbeat, claimant(OWNER)), "renewed");
}

#[test]
fn a_renewal_needs_the_disk_only_if_it_changes_the_claim() {
    let no_disk = Claimant { can_store: false, ..claimant(OWNER) };
    assert_eq!(decide(held(None), &request(), no_disk), "renewed");

    let new_endpoint = ClaimRequest { endpoint: Some(path("/a.sock")), ..request() };
    let changes = [
        (new_endpoint, no_disk),
        (request(), Claimant { changes_details: true, ..no_disk }),
        (request(), Claimant { inherited_socket: Some(SOCKET), ..no_disk }),
    ];
    for (request, claimant) in changes {
        assert_eq!(decide(held(None), &request, claimant), "NotStored");
        let with_disk = Claimant { can_store: true, ..claimant };
        assert_eq!(decide(held(None), &request, with_disk), "renewed");
    }
}

#[test]
fn another_ticket_of_the_holders_process_is_another_claimant() {
    let ticket = |number| Exclusion { ticket: Some(number), ..Exclusion::default() };
    let ask = |exclusion| {
        decide(
            free().with(ticket(1), None),
            &ClaimRequest { exclusion, ..request() },
            claimant(OWNER),
        )
    };
    assert_eq!(ask(ticket(1)), "renewed");
    assert_eq!(ask(ticket(2)), "Held(1)");
    assert_eq!(ask(Exclusion::default()), "Held(1)");
}

#[test]
fn only_a_renewal_may_leave_out_the_number_of_slots() {
    let shared = || free().with(TWO_SLOTS, None);
    assert_eq!(decide(shared(), &request(), claimant(OWNER)), "renewed");
    assert_eq!(decide(shared(), &request(), claimant(OTHER)), "SlotsDiffer(2)");
    let three = ClaimRequest { exclusion: Exclusion { slots: Some(3), ..TWO_SLOTS }, ..request() };
    assert_eq!(decide(shared(), &three, claimant(OWNER)), "SlotsDiffer(2)");
}

#[test]
fn a_claim_is_released_only_by_one_who_names_its_holder() {
    for holder in
        [WhichHolder::Session(HOLDER), WhichHolder::Process(OWNER), WhichHolder::OnlyHolder]
    {
        assert_eq!(held(None).release("a", holder), Reply::Done);
        assert_eq!(held(None).release("b", holder), Reply::NotFound);
    }
    for holder in
        [WhichHolder::Session(HOLDER + 1), WhichHolder::Process(OTHER), WhichHolder::Nobody]
    {
        assert_eq!(held(None).release("a", holder), Reply::Held(HOLDER));
    }
    let shared = free().with(TWO_SLOTS, None).with(TWO_SLOTS, None);
    assert_eq!(shared.release("a", WhichHolder::OnlyHolder), Reply::SeveralHolders);
}

#[test]
fn a_ticket_releases_only_what_its_process_took_with_it() {
    let held = || free().with(Exclusion { ticket: Some(1), ..Exclusion::default() }, None);
    assert_eq!(held().release("a", WhichHolder::Ticket(OWNER, 1)), Reply::Done);
    assert_eq!(held().release("a", WhichHolder::Ticket(OWNER, 2)), Reply::Held(HOLDER));
    assert_eq!(held().release("a", WhichHolder::Ticket(OTHER, 1)), Reply::Held(HOLDER));
}
