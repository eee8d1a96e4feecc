//! Applies events to the fleet's copy of a session, and writes the events that the fleet makes
//! itself. A monitor's events are passed on as they are, and are not written here.

use std::{collections::HashMap, num::NonZeroU64};

use presenced_api::{
    About, Appearance, Envelope, Event, State, Time, View, WITHDRAWN, text::json_line,
};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

/// The reason that an unreachable host's sessions are indeterminate.
pub const HOST_UNREACHABLE: &str = "host-unreachable";

/// Returns the session as it is after the event, or `None` if the event changes no session.
/// `earlier` is the session before the event, if it is known.
pub fn apply(envelope: &Envelope, earlier: Option<&View>) -> Option<View> {
    let event = &envelope.event;
    let mut session = match event {
        Event::Alive(_) => enter_state(State::Alive, envelope, earlier)?,
        Event::Indeterminate(_) => enter_state(State::Indeterminate, envelope, earlier)?,
        Event::Dead { .. } | Event::Withdrawn { .. } => {
            enter_state(State::Dead, envelope, earlier)?
        }
        Event::Exited { .. } | Event::Unresponsive { .. } | Event::Responsive {} => {
            earlier?.clone()
        }
        _ => return None,
    };
    match event {
        Event::Alive(fields) | Event::Indeterminate(fields) => {
            if let Some(predecessor) = fields.predecessor {
                session.predecessor = NonZeroU64::new(predecessor);
            }
            session.cwd = fields.cwd.clone();
            session.started = fields.started;
            session.slot = fields.slot;
        }
        Event::Dead { exit, outcome, .. } | Event::Exited { exit, outcome, .. } => {
            session.exit = exit.clone();
            session.outcome = *outcome;
        }
        Event::Withdrawn { .. } => session.reason = Some(WITHDRAWN.into()),
        // A symptom that this release does not know leaves the session as it was.
        Event::Unresponsive { reason, .. } => {
            session.unresponsive = Some(serde_json::from_value(reason.clone().into()).ok()?);
        }
        Event::Responsive {} => session.unresponsive = None,
        _ => {}
    }
    Some(session)
}

/// Builds a session from the fields that all events that set a state have in common.
fn enter_state(state: State, envelope: &Envelope, earlier: Option<&View>) -> Option<View> {
    let About { registry, id, generation, uid, pid, comm } = envelope.about.clone()?;
    let context = envelope.event.context()?;
    let since = match earlier {
        Some(earlier) if earlier.state == state => earlier.since,
        _ => envelope.time,
    };
    let unresponsive = match earlier {
        Some(earlier) if state != State::Dead => earlier.unresponsive,
        _ => None,
    };
    Some(View {
        registry,
        id: id?,
        generation: generation?,
        predecessor: earlier.and_then(|earlier| earlier.predecessor),
        state,
        reason: envelope.event.reason().map(Into::into),
        uid,
        pid,
        comm,
        cwd: earlier.and_then(|earlier| earlier.cwd.clone()),
        started: earlier.and_then(|earlier| earlier.started),
        endpoint: context.endpoint,
        record: context.record,
        since,
        meta: context.meta,
        slot: earlier.and_then(|earlier| earlier.slot),
        unresponsive,
        exit: None,
        outcome: None,
    })
}

/// Returns the session as it is once it has been withdrawn.
pub fn withdrawn(view: &View, now: Time) -> View {
    View {
        state: State::Dead,
        reason: Some(WITHDRAWN.into()),
        since: now,
        unresponsive: None,
        ..view.clone()
    }
}

/// Returns the line of an event about a whole host.
pub fn of_host(time: Time, host: &str, event: Event) -> String {
    line(time, host, None, event)
}

/// Returns the line of the event that would put a session into the state that it is in.
pub fn of_state(time: Time, host: &str, view: &View) -> String {
    let mut appearance = Appearance {
        reason: view.reason_label(),
        detail: None,
        predecessor: view.predecessor.map(u64::from),
        endpoint: view.endpoint.clone(),
        record: view.record.clone(),
        meta: view.meta.clone(),
        cwd: view.cwd.clone(),
        started: view.started,
        slot: view.slot,
    };
    if view.reason.as_deref() == Some(HOST_UNREACHABLE) {
        appearance.detail = Some("its host has let its lease lapse".to_owned());
    }
    let event = match view.state {
        State::Alive => Event::Alive(appearance),
        State::Indeterminate => Event::Indeterminate(appearance),
        // A listing does not say why a session was withdrawn.
        State::Dead if view.reason.as_deref() == Some(WITHDRAWN) => {
            return withdrawal(time, host, view, "unwatched");
        }
        State::Dead => Event::Dead {
            reason: view.reason_label().unwrap_or_default(),
            source: None,
            exit: view.exit.clone(),
            outcome: view.outcome,
            lifetime_ms: None,
            cgroup: None,
            context: view.context(),
        },
    };
    line(time, host, Some(view.about()), event)
}

/// Returns the line of a session's `withdrawn` event.
pub fn withdrawal(time: Time, host: &str, view: &View, reason: &'static str) -> String {
    let event = Event::Withdrawn { reason: reason.into(), by: None, context: view.context() };
    line(time, host, Some(view.about()), event)
}

/// Returns the line of a session's `forgotten` event.
pub fn forgotten(time: Time, host: &str, view: &View) -> String {
    line(time, host, Some(view.about()), Event::Forgotten { context: Some(view.context()) })
}

/// Returns an event's line with `seq` 0. Each host numbers the events when it reads them from etcd.
fn line(time: Time, host: &str, about: Option<About>, event: Event) -> String {
    let json = json_line(&Envelope { seq: 0, time, host: Some(host.into()), about, event });
    let fields = serde_json::from_str(&json).expect("an envelope is a JSON object");
    json_line(&InFleetOrder(fields))
}

/// The fields that the fleet's own events can have, in the order in which they are stored.
/// Hosts that run an earlier release write this order too, so that all of a stream looks alike.
/// The order is not the monitor's, and a `dead` event lacks the fields that only a monitor can know.
const FIELDS: [&str; 23] = [
    "v",
    "seq",
    "time",
    "type",
    "host",
    "registry",
    "id",
    "generation",
    "uid",
    "pid",
    "comm",
    "meta",
    "record",
    "endpoint",
    "reason",
    "detail",
    "predecessor",
    "exit",
    "outcome",
    "lost",
    "cwd",
    "started",
    "slot",
];

/// Serialises those of an event's fields that are in `FIELDS`, in that order.
struct InFleetOrder<'a>(HashMap<&'a str, &'a RawValue>);

impl Serialize for InFleetOrder<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(FIELDS.iter().filter_map(|name| self.0.get_key_value(name)))
    }
}

#[test]
fn the_fleets_own_events_keep_their_stored_form() {
    let about = r#""registry":"r","id":"a","generation":2,"uid":7,"pid":9,"comm":"sh""#;
    let context = r#""meta":{"b":1,"a":2},"record":"/a","endpoint":null"#;
    let time = r#""2027-01-05T10:00:00.000000Z""#;
    let session = format!(r#"{{{about},{context},"state":"alive","since":{time}}}"#);
    let alive: View = serde_json::from_str(&session).unwrap();
    let dead = View { state: State::Dead, reason: Some("found-dead".into()), ..alive.clone() };
    let now = alive.since;
    let head = |kind| format!(r#"{{"v":1,"seq":0,"time":{time},"type":"{kind}","host":"h""#);
    let appearance = r#","reason":null,"detail":null,"predecessor":null,"cwd":null,"started":null"#;
    for (line, kind, rest) in [
        (of_state(now, "h", &alive), "alive", appearance),
        (of_state(now, "h", &dead), "dead", r#","reason":"found-dead","exit":null,"outcome":null"#),
        (withdrawal(now, "h", &alive, "lease-lost"), "withdrawn", r#","reason":"lease-lost""#),
        (forgotten(now, "h", &alive), "forgotten", ""),
    ] {
        assert_eq!(line, format!("{},{about},{context}{rest}}}\n", head(kind)));
    }
    assert_eq!(of_host(now, "h", Event::Gap { lost: None }), head("gap") + ",\"lost\":null}\n");
}
