//! Takes out of an event what its reader may not know about other users' processes.
//!
//! The event is edited as plain JSON, so that it keeps the fields that this release does not know.

use serde_json::{Value, json};

use crate::{Sender, TreeProcess};

/// Whether an event of this type can tell of another user's process.
pub fn may_need_redacting(event_type: &str) -> bool {
    matches!(event_type, "dead" | "exited" | "orphans")
}

/// Leaves the event as the user with this uid may see it. A part that cannot be read is left out.
pub fn redact_event(event: &mut Value, uid: u32) {
    for pointer in ["/exit/sender", "/exit/after_signal/sender"] {
        if let Some(sender) = event.pointer_mut(pointer) {
            redact(sender, |sender: Sender| sender.redacted_for(uid));
        }
    }
    if let Some(Value::Array(processes)) = event.get_mut("processes") {
        for process in processes {
            redact(process, |process: TreeProcess| Some(process.redacted_for(uid)));
        }
    }
    let hidden = event.as_object_mut().and_then(|it| it.shift_remove("other_users_rss_bytes"));
    if let Some(hidden) = hidden.as_ref().and_then(Value::as_u64) {
        let total = event["rss_bytes"].as_u64().unwrap_or(0);
        event["rss_bytes"] = total.saturating_sub(hidden).into();
    }
}

/// Replaces `json` with what `visible_part` leaves of it, unless that is all of it.
fn redact<T>(json: &mut Value, visible_part: impl FnOnce(T) -> Option<T>)
where
    T: Clone + PartialEq + serde::Serialize + serde::de::DeserializeOwned,
{
    let whole = T::deserialize(&*json).ok();
    let visible = whole.clone().and_then(visible_part);
    if visible.is_none() || visible != whole {
        *json = json!(visible);
    }
}
