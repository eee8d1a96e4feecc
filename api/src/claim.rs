//! The types that only claims have. A *claim* is a name or a path that a process holds until it exits.

use arcstr::ArcStr;
use presenced_core::PATH_PREFIX;
use serde::{Deserialize, Serialize};

use crate::{Meta, Outcome, Time, View, WITHDRAWN, session::none_if_unknown};

/// The most slots that a claim may have.
pub const SLOT_LIMIT: u16 = 1024;
/// The most bytes that a claimed path may have, as in the kernel.
const PATH_LIMIT: usize = 4095;
/// The most components that a claimed path may have. To decide a request for a path, the monitor looks for
/// a claim on each directory above it.
const DEPTH_LIMIT: usize = 256;

/// How the claim's last holder ended, for its successor to finish or undo that work.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct LastHolder {
    /// For a path, this may be the id of a claim above or below it.
    pub id: ArcStr,
    pub generation: u64,
    /// The `reason` of its session, which is `withdrawn` if it gave the claim up.
    pub reason: Option<ArcStr>,
    #[serde(default, deserialize_with = "none_if_unknown")]
    pub outcome: Option<Outcome>,
    pub meta: Option<Meta>,
}

impl LastHolder {
    /// Describes a claim's session that has ended.
    pub fn of(view: &View) -> Self {
        // How a process exits after it has given the claim up says nothing of the work under it.
        let has_died = view.reason.as_deref() != Some(WITHDRAWN);
        Self {
            id: view.id.clone(),
            generation: view.generation,
            reason: view.reason.clone(),
            outcome: if has_died { view.outcome } else { None },
            meta: view.meta.clone(),
        }
    }

    pub fn may_have_left_work(&self) -> bool {
        self.reason.as_deref() != Some(WITHDRAWN) && self.outcome != Some(Outcome::Clean)
    }
}

/// The reply to a claim's `PUT`.
#[derive(Serialize)]
pub struct Granted<S> {
    #[serde(flatten)]
    pub session: S,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_holder: Option<LastHolder>,
}

/// A process in the queue for a claim.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Waiter {
    pub pid: u32,
    pub comm: Option<ArcStr>,
    pub meta: Option<Meta>,
    pub since: Time,
}

/// Returns the id of the claim on a path whose links have been resolved. Doubled and trailing slashes and
/// `.` are dropped. What `..` means depends on the links, so that is refused.
pub fn id_of_path(path: &str) -> Result<String, &'static str> {
    if !path.starts_with('/') || path.contains('\0') {
        return Err("`path` must be an absolute path");
    }
    if path.len() > PATH_LIMIT {
        return Err("a path is at most 4,095 bytes");
    }
    let names: Vec<_> = path.split('/').filter(|name| !name.is_empty() && *name != ".").collect();
    if names.contains(&"..") {
        return Err("`path` has `..`: resolve it first, as realpath(1) does");
    }
    if names.len() > DEPTH_LIMIT {
        return Err("a path is at most 256 names deep");
    }
    Ok(format!("{PATH_PREFIX}/{}", names.join("/")))
}

#[test]
fn every_spelling_of_a_path_has_one_id() {
    for path in ["/a/b", "/a/b/", "//a/./b//."] {
        assert_eq!(id_of_path(path).unwrap(), "path:/a/b");
    }
    assert_eq!(id_of_path("//").unwrap(), "path:/");
    for path in ["", "a/b", "/a/../b", "/a\0", &"/a".repeat(257), &format!("/{:4095}", "a")] {
        assert!(id_of_path(path).is_err(), "{path}");
    }
}
