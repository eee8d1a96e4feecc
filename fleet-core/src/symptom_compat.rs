//! Stores `backlog-full` in etcd so that a host which does not know that symptom still shows the session.
//!
//! Such a host drops a session whose `unresponsive` it cannot parse. So the symptom is stored as
//! `not-accepting`, the nearest that every release knows, and the true one in a field of its own.

use presenced_api::{Symptom, View, text::json_line};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const ACTUAL: Symptom = Symptom::BacklogFull;
const STORED_AS: Symptom = Symptom::NotAccepting;
/// The field that has the true symptom, in a key's value and in an event.
const FIELD: &str = "symptom";

#[derive(Serialize)]
struct WithSymptom<T> {
    #[serde(flatten)]
    value: T,
    symptom: Symptom,
}

/// Returns the text to store for a session, or for a value that has one. `session` picks that out.
pub fn encode<T: Clone + Serialize>(value: &T, session: fn(&mut T) -> &mut View) -> String {
    let mut value = value.clone();
    if session(&mut value).unresponsive != Some(ACTUAL) {
        return json_line(&value);
    }
    session(&mut value).unresponsive = Some(STORED_AS);
    json_line(&WithSymptom { value, symptom: ACTUAL })
}

/// Gives a session that was parsed from the value `stored` its true symptom.
pub fn decode(session: &mut View, stored: &[u8]) {
    #[derive(Deserialize)]
    struct OnlySymptom {
        symptom: Symptom,
    }
    if session.unresponsive == Some(STORED_AS)
        && let Ok(OnlySymptom { symptom }) = serde_json::from_slice(stored)
    {
        session.unresponsive = Some(symptom);
    }
}

pub fn encode_event(event: &mut Value) {
    if event["type"] == "unresponsive" && event["reason"] == <&str>::from(ACTUAL) {
        event[FIELD] = std::mem::replace(&mut event["reason"], <&str>::from(STORED_AS).into());
    }
}

/// Returns whether the event has changed.
pub fn decode_event(event: &mut Value) -> bool {
    let symptom = event.as_object_mut().and_then(|fields| fields.shift_remove(FIELD));
    let Some(symptom) = symptom else { return false };
    event["reason"] = symptom;
    true
}

#[test]
fn an_event_is_stored_with_a_known_reason_and_read_back_as_it_was() {
    let original = serde_json::json!({ "type": "unresponsive", "reason": "backlog-full" });
    let mut event = original.clone();
    encode_event(&mut event);
    assert_eq!(event["reason"], "not-accepting");
    assert!(decode_event(&mut event) && event == original && !decode_event(&mut event));
}
