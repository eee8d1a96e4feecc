//! The engine's requests to etcd. They all go to one member, until one of them fails or times out.
//! The connection is then closed, and the next member gets a new one.
//!
//! One member for everything means that a member which passes the quorum reads (`quorum.rs`) is also
//! the one that serves the watch, and that a member which fails them serves nothing.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use crate::{
    clock::Clock,
    etcd::{Failure, Reply, Request},
    messages::{Action, RequestId},
    pending::{Pending, Responder},
    problem::Problem,
};

pub type EtcdReply = Pending<Result<Reply, Failure>>;

pub struct Connection {
    members: Vec<String>,
    /// How many connections were closed before this one.
    number: u64,
    /// How many of those were closed because their member had failed. It also picks the member.
    failures: u64,
    last_id: RequestId,
    in_flight: BTreeMap<RequestId, InFlight>,
    actions: VecDeque<Action>,
    /// Why etcd cannot be used. It is cleared when the replica is next confirmed.
    pub problem: Problem,
    /// Whether etcd is known to be full. `full_etcd.rs` finds out when that is over.
    pub is_full: bool,
}

struct InFlight {
    sent: Duration,
    timeout: Option<Duration>,
    responder: Responder<Result<Reply, Failure>>,
}

impl Connection {
    pub fn new(members: Vec<String>) -> Self {
        Self {
            actions: [Action::Connect(members[0].clone())].into(),
            members,
            number: 0,
            failures: 0,
            last_id: RequestId::default(),
            in_flight: BTreeMap::new(),
            problem: Problem::default(),
            is_full: false,
        }
    }

    pub fn url(&self) -> &str {
        &self.members[self.failures as usize % self.members.len()]
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn failures(&self) -> u64 {
        self.failures
    }

    pub fn send(
        &mut self,
        request: Request,
        now: Duration,
        timeout: Option<Duration>,
    ) -> EtcdReply {
        let (responder, reply) = Pending::new();
        self.last_id.0 += 1;
        self.in_flight.insert(self.last_id, InFlight { sent: now, timeout, responder });
        self.actions.push_back(Action::Etcd(self.last_id, request));
        reply
    }

    pub fn receive(&mut self, id: RequestId, result: Result<Reply, Failure>) {
        // A reply on a connection that has been closed finds no request.
        if !self.in_flight.contains_key(&id) {
            return;
        }
        match &result {
            Err(Failure::Unreachable(cause)) => {
                self.leave_member(cause);
                return;
            }
            Err(Failure::LoginFailed(cause)) => {
                let text = format!("cannot log in to etcd at {}: {cause}", self.url());
                self.move_on(Failure::LoginFailed(text));
                return;
            }
            Err(Failure::Full) => self.is_full = true,
            _ => {}
        }
        if let Some(request) = self.in_flight.remove(&id) {
            let _ = request.responder.send(result);
        }
    }

    /// Leaves the member if a request has timed out. Returns whether it did.
    pub fn step(&mut self, clock: &mut Clock) -> bool {
        for request in self.in_flight.values() {
            if let Some(timeout) = request.timeout
                && clock.has_reached(request.sent + timeout)
            {
                self.leave_member(&format!("no answer within {timeout:?}"));
                return true;
            }
        }
        // The driver never replies to a read of a watch that has been replaced.
        self.in_flight
            .retain(|_, request| request.timeout.is_some() || !request.responder.is_canceled());
        false
    }

    /// Fails every request that is under way, and moves to the next member.
    pub fn leave_member(&mut self, cause: &str) {
        self.move_on(Failure::Unreachable(format!("cannot reach etcd at {}: {cause}", self.url())));
    }

    fn move_on(&mut self, failure: Failure) {
        self.problem.raise(&failure);
        self.failures += 1;
        self.replace(&failure);
    }

    /// Makes a new connection to the same member.
    pub fn reconnect(&mut self) {
        self.replace(&Failure::Unreachable("this host is connecting to etcd again".to_owned()));
    }

    fn replace(&mut self, failure: &Failure) {
        for request in std::mem::take(&mut self.in_flight).into_values() {
            let _ = request.responder.send(Err(failure.clone()));
        }
        self.number += 1;
        self.actions.clear();
        self.actions.push_back(Action::Connect(self.url().to_owned()));
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }
}
