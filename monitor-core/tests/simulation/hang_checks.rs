//! Runs the hang check on a model of one server, which is by turns idle, busy, hung, stopped and
//! frozen. Now and then its host is paused, or the monitor restarts.
//!
//! The engine never hears of a hang check, so this model shares nothing with the rest of the
//! simulation.

use std::{collections::VecDeque, time::Duration};

use fastrand::Rng;
use presenced_core::{
    AwakeClock, Backlog, Halt, HangCheck, HangObserver, Moment, Queue, Symptom, Thresholds, Waiting,
};

/// The server and its clients act once in this time.
const STEP: Duration = Duration::from_millis(250);
/// The monitor checks the server once in this time.
const PERIOD: Duration = Duration::from_secs(1);
const CHECKS_IN_A_RUN: usize = 300;

const UNRESPONSIVE_AFTER: Duration = Duration::from_secs(10);
const HEARTBEAT: Duration = Duration::from_secs(15);
/// A report may be this late, because the monitor only samples, and reads the queue one check
/// ahead.
const SLACK: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Serving,
    /// It accepts nobody. But its timers still run, so it uses CPU time and renews its heartbeat.
    HungWithTimers,
    /// It does nothing at all.
    Hung,
    Halted(Halt),
}

const TROUBLES: [State; 5] = [
    State::HungWithTimers,
    State::Hung,
    State::Halted(Halt::Stopped),
    State::Halted(Halt::Frozen),
    State::Halted(Halt::FrozenAsleep),
];

/// A connection that waits in the server's accept queue. Its times are the host's uptime.
struct Client {
    socket: u32,
    arrived_at: Duration,
    closes_at: Duration,
}

struct Server {
    /// The host has run for this long, not counting its pauses.
    uptime: Duration,
    state: State,
    state_since: Duration,
    cpu_time: u64,

    queue: VecDeque<Client>,
    capacity: usize,
    /// Its clients all write and leave, and it closes each connection at once.
    has_brief_clients: bool,
    last_socket: u32,
    accepted_count: u32,

    last_heartbeat: Duration,
    /// No event has told the monitor of the last heartbeat, so only a check can find it.
    has_unreported_heartbeat: bool,

    /// These are what the monitor has made of its readings of the queue.
    backlog: Option<Backlog>,
    waiting: Waiting,
    /// The first client had really waited this long at the last reading.
    first_clients_wait: Duration,
    /// This is the time of the last reading that found room in the queue.
    last_read_with_room: Duration,
}

impl HangObserver for Server {
    fn cpu_time(&mut self) -> Option<u64> {
        Some(self.cpu_time)
    }

    fn halt(&mut self) -> Option<Halt> {
        if let State::Halted(halt) = self.state { Some(halt) } else { None }
    }

    fn waiting(&mut self) -> Waiting {
        self.waiting
    }

    fn has_listener_to_itself(&mut self) -> bool {
        true
    }

    fn has_beaten(&mut self) -> bool {
        std::mem::take(&mut self.has_unreported_heartbeat)
    }
}

impl Server {
    fn new(rng: &mut Rng) -> Self {
        Self {
            uptime: Duration::ZERO,
            state: State::Serving,
            state_since: Duration::ZERO,
            cpu_time: 0,
            queue: VecDeque::new(),
            capacity: [8, 512][rng.usize(..2)],
            has_brief_clients: rng.u32(..4) == 0,
            last_socket: 0,
            accepted_count: 0,
            last_heartbeat: Duration::ZERO,
            has_unreported_heartbeat: false,
            backlog: None,
            waiting: Waiting::NotRead,
            first_clients_wait: Duration::ZERO,
            last_read_with_room: Duration::ZERO,
        }
    }

    fn time_in_state(&self) -> Duration {
        self.uptime - self.state_since
    }

    /// A server that is well gets into trouble, and one that is in trouble recovers.
    fn change_state(&mut self, rng: &mut Rng) {
        let mut next = State::Serving;
        if self.state == State::Serving {
            next = rng.choice(TROUBLES).unwrap();
        }
        let frozen_asleep = State::Halted(Halt::FrozenAsleep);
        // Nobody can notice a thaw that takes no CPU time, and is over before the next check.
        if next == frozen_asleep && self.time_in_state() <= PERIOD {
            return;
        }
        if self.state != frozen_asleep && next != frozen_asleep {
            self.cpu_time += 1;
        }
        self.state = next;
        self.state_since = self.uptime;
    }

    /// Lets one step pass, in which a serving server accepts one client, and up to `load` new ones
    /// come.
    fn step(&mut self, load: usize, rng: &mut Rng) {
        self.uptime += STEP;
        if self.state == State::Serving && self.queue.pop_front().is_some() {
            self.accepted_count += 1;
            self.cpu_time += 1;
        }
        if self.state == State::HungWithTimers {
            self.cpu_time += 1;
        }
        let room = self.capacity - self.queue.len();
        for _ in 0..rng.usize(..=load).min(room) {
            self.last_socket += 1;
            let patience = if self.has_brief_clients { 0 } else { [0, 2, 1000][rng.usize(..3)] };
            self.queue.push_back(Client {
                socket: self.last_socket,
                arrived_at: self.uptime,
                closes_at: self.uptime + Duration::from_secs(patience),
            });
        }
    }

    fn can_renew_heartbeat(&self) -> bool {
        matches!(self.state, State::Serving | State::HungWithTimers)
    }

    /// Reads the accept queue as `sock_diag` shows it, where a client that has closed its socket is
    /// 0.
    fn read_queue(&mut self, now: Moment) {
        if self.queue.len() < self.capacity {
            self.last_read_with_room = self.uptime;
        }
        let Some(first_client) = self.queue.front() else {
            self.backlog = None;
            self.waiting = Waiting::Nobody;
            self.first_clients_wait = Duration::ZERO;
            return;
        };
        self.first_clients_wait = self.uptime - first_client.arrived_at;

        let mut queue = Queue { clients: Vec::new(), capacity: self.capacity, accepted: None };
        for client in &self.queue {
            queue.clients.push(if client.closes_at > self.uptime { client.socket } else { 0 });
        }
        if !queue.has_known_head() {
            let still_open =
                if self.has_brief_clients { Vec::new() } else { vec![self.accepted_count] };
            queue.accepted = Some(still_open);
        }
        let backlog = match self.backlog.take() {
            Some(backlog) => backlog.then(queue, now),
            None => Backlog::begin(queue, now),
        };
        self.waiting = Waiting::Somebody(backlog.wait());
        self.backlog = Some(backlog);
    }

    /// Returns for how long the symptom has really been true.
    fn duration_of(&self, symptom: Symptom) -> Duration {
        match (symptom, self.state) {
            (Symptom::Stopped, State::Halted(Halt::Stopped))
            | (Symptom::Frozen, State::Halted(Halt::Frozen | Halt::FrozenAsleep)) => {
                self.time_in_state()
            }
            (Symptom::NotAccepting, _) => self.first_clients_wait,
            (Symptom::BacklogFull, _) => self.uptime - self.last_read_with_room,
            (Symptom::Silent, _) => self.uptime - self.last_heartbeat,
            _ => Duration::ZERO,
        }
    }
}

/// What one check has said about the server.
#[derive(Clone, Copy)]
struct Report {
    symptom: Option<Symptom>,
    /// This is what the check before it said.
    earlier: Option<Symptom>,
    /// This run of the monitor has watched the server for this long.
    watched_for: Duration,
}

impl Report {
    fn new_symptom(self) -> Option<Symptom> {
        if self.symptom == self.earlier { None } else { self.symptom }
    }
}

/// Checks that a symptom is reported only once it has lasted, and not after the server has
/// recovered.
fn check_no_false_alarm(server: &Server, report: Report) {
    match report.new_symptom() {
        // For one reading, a client that has closed its socket looks like the one before it.
        Some(Symptom::NotAccepting) => {
            assert!(server.first_clients_wait + 2 * PERIOD >= UNRESPONSIVE_AFTER);
        }
        // A monitor that has just started cannot know that the server ran between two halts.
        Some(halt @ (Symptom::Stopped | Symptom::Frozen)) => {
            assert!(server.duration_of(halt) >= UNRESPONSIVE_AFTER || report.watched_for.is_zero());
        }
        Some(Symptom::BacklogFull) => {
            assert!(server.duration_of(Symptom::BacklogFull) >= UNRESPONSIVE_AFTER);
        }
        Some(Symptom::Silent) | None => {}
    }
    // A server that works can still be overloaded. The last reading must have shown that.
    if report.symptom == Some(Symptom::BacklogFull) {
        assert!(server.duration_of(Symptom::BacklogFull) > PERIOD || report.watched_for.is_zero());
        return;
    }
    if report.symptom == Some(Symptom::Silent) {
        assert!(server.duration_of(Symptom::Silent) >= HEARTBEAT);
        return;
    }

    // A server that was reported must show that its queue moves, which brief clients can hide.
    let cannot_show_recovery =
        server.has_brief_clients && report.earlier == Some(Symptom::NotAccepting);
    let seen_in_state_for = server.time_in_state().min(report.watched_for);
    if server.state == State::Serving && seen_in_state_for > SLACK && !cannot_show_recovery {
        assert_eq!(report.symptom, None);
    }
}

/// Checks that trouble which the monitor has had time to see is reported, for as long as it lasts.
fn check_nothing_missed(server: &Server, report: Report) {
    let is_overdue =
        |symptom, limit| server.duration_of(symptom).min(report.watched_for) > limit + SLACK;

    for halt in [Symptom::Stopped, Symptom::Frozen] {
        if is_overdue(halt, 2 * UNRESPONSIVE_AFTER) {
            assert_eq!(report.symptom, Some(halt));
        }
    }

    let is_wait_proven = match server.waiting {
        Waiting::Somebody(wait) => {
            wait.proven_from == wait.began && wait.lasted >= UNRESPONSIVE_AFTER
        }
        Waiting::NotRead | Waiting::Nobody => false,
    };
    let cannot_be_overloaded = is_wait_proven || server.state == State::Hung;
    let is_stuck =
        server.state != State::Serving && server.time_in_state() > UNRESPONSIVE_AFTER + SLACK;
    if cannot_be_overloaded && is_stuck && is_overdue(Symptom::NotAccepting, UNRESPONSIVE_AFTER) {
        assert!(report.symptom.is_some_and(|symptom| symptom != Symptom::Silent));
    }

    let has_stayed_in_state = server.time_in_state() > UNRESPONSIVE_AFTER + SLACK;
    if has_stayed_in_state && is_overdue(Symptom::BacklogFull, UNRESPONSIVE_AFTER) {
        assert!(report.symptom.is_some_and(|symptom| symptom != Symptom::Silent));
    }

    if is_overdue(Symptom::Silent, 2 * HEARTBEAT) {
        assert!(report.symptom.is_some());
    }
    if let Some(earlier) = report.earlier
        && !matches!(earlier, Symptom::NotAccepting | Symptom::BacklogFull)
        && is_overdue(earlier, HEARTBEAT)
    {
        assert!(report.symptom.is_some());
    }
}

/// Plays one run, and returns the symptoms that were raised in it.
fn play(seed: u64) -> Vec<Symptom> {
    let mut rng = Rng::with_seed(seed);
    let mut server = Server::new(&mut rng);
    // A server with brief clients that only just keeps up can have a queue of the same length at
    // every reading. The manual states that limit, so such a server is always overloaded here.
    let load = if server.has_brief_clients { 4 } else { [0, 1, 4][rng.usize(..3)] };
    let thresholds = Thresholds { unresponsive_after: UNRESPONSIVE_AFTER, heartbeat: HEARTBEAT };

    let mut monotonic = Moment::ZERO;
    let mut clock = AwakeClock::default();
    let mut hang_check = HangCheck::begin(None, monotonic);
    let mut monitor_started_at = server.uptime;
    let mut raised = Vec::new();
    for _ in 0..CHECKS_IN_A_RUN {
        clock.run_until(monotonic + PERIOD);
        for _ in 0..PERIOD.div_duration_f32(STEP) as u32 {
            if rng.u32(..100) == 0 {
                server.change_state(&mut rng);
            }
            server.step(load, &mut rng);
            monotonic = monotonic + STEP;
            let is_host_paused = rng.u32(..120) == 0;
            if is_host_paused {
                monotonic = monotonic + Duration::from_secs(3600);
                break;
            }
        }
        let now = clock.read(monotonic);

        if server.can_renew_heartbeat() && rng.u32(..4) == 0 {
            server.last_heartbeat = server.uptime;
            server.cpu_time += 1;
            server.has_unreported_heartbeat = rng.u32(..8) == 0;
            if !server.has_unreported_heartbeat {
                hang_check.beat(now);
            }
        }

        let earlier = hang_check.symptom();
        let does_monitor_restart = rng.u32(..60) == 0;
        if does_monitor_restart {
            hang_check = HangCheck::begin(earlier, now);
            monitor_started_at = server.uptime;
            server.backlog = None;
            server.waiting = Waiting::NotRead;
            if server.last_heartbeat == server.uptime {
                server.has_unreported_heartbeat = true;
            }
        }

        let is_thorough = server.uptime.as_secs().is_multiple_of(3);
        let symptom = hang_check.check(&mut server, thresholds, is_thorough, now);
        let report = Report { symptom, earlier, watched_for: server.uptime - monitor_started_at };
        check_no_false_alarm(&server, report);
        check_nothing_missed(&server, report);
        if let Some(symptom) = report.new_symptom() {
            raised.push(symptom);
        }
        server.read_queue(monotonic);
    }
    raised
}

#[test]
fn a_symptom_is_raised_only_once_it_has_lasted_and_is_always_raised_and_cleared() {
    let runs = (crate::wanted_sessions() / 500).max(1000);
    let mut raised = Vec::new();
    for seed in 0..runs as u64 {
        match std::panic::catch_unwind(|| play(seed)) {
            Ok(symptoms) => raised.extend(symptoms),
            Err(_) => panic!("the run with the seed {seed} has failed"),
        }
    }
    for symptom in [
        Symptom::Stopped,
        Symptom::Frozen,
        Symptom::NotAccepting,
        Symptom::BacklogFull,
        Symptom::Silent,
    ] {
        assert!(raised.contains(&symptom), "the runs are too tame");
    }
}
