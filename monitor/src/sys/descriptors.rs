//! Counts the descriptors that stay open for long: pidfds, and the connections of those who wait for a
//! claim. Together they must leave enough for the monitor's checks and for the API's other connections.

use std::sync::{
    LazyLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use rustix::process::{Resource, getrlimit};

static LIMIT: LazyLock<u64> = LazyLock::new(|| {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    descriptors - (descriptors / 2).min(5000)
});
static TAKEN: AtomicU64 = AtomicU64::new(0);

/// A `Permit` allows one such descriptor to stay open, until the permit is dropped.
pub struct Permit(());

impl Permit {
    pub fn take() -> Option<Self> {
        let is_within_limit = TAKEN.fetch_add(1, Relaxed) < *LIMIT;
        // The permit is made even past the limit, because dropping it undoes the count.
        let permit = Self(());
        if is_within_limit { Some(permit) } else { None }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        TAKEN.fetch_sub(1, Relaxed);
    }
}
