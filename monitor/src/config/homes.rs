//! What `~` stands for in a glob.
//!
//! A directory service may answer for one uid and yet list no accounts, as SSSD does by default. So
//! root also asks for the home of each user whom it meets.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use uzers::os::unix::UserExt;

use crate::sys::{identity::is_root, raw};

/// It has a directory for each user who is logged in.
pub const RUNTIME_DIRS: &str = "/run/user";

const USER_LIMIT: usize = 20_000;
/// Between two listings of the processes: at least this, and this many times what the last one took.
const REST: (Duration, u32) = (Duration::from_secs(25), 2000);

/// `None` is a uid with no account. A home is never forgotten, so a logout drops no session.
static MET: Mutex<BTreeMap<u32, Option<Arc<Path>>>> = Mutex::new(BTreeMap::new());
static NEXT_LISTING: Mutex<Option<Instant>> = Mutex::new(None);

/// Returns this user's home, which is among [`all`] from now on. It may ask the name service.
pub fn meet(uid: u32) -> Option<Arc<Path>> {
    let met = MET.lock();
    if !is_root() || met.len() >= USER_LIMIT || met.contains_key(&uid) {
        return met.get(&uid)?.clone();
    }
    drop(met);
    let home = uzers::get_user_by_uid(uid).map(|user| Arc::<Path>::from(user.home_dir()));
    MET.lock().entry(uid).or_insert(home.filter(|home| home.is_absolute())).clone()
}

/// Sorted.
pub fn all() -> Vec<PathBuf> {
    let mut homes = BTreeSet::from_iter(env::home_dir());
    if is_root() {
        meet_those_present();
        homes.extend(raw::all_homes());
        homes.extend(MET.lock().values().flatten().map(|home| home.to_path_buf()));
    }
    homes.into_iter().filter(|home| home.is_absolute()).collect()
}

/// Those who are logged in. Where there is no logind, only their processes show it.
fn meet_those_present() {
    let numbered = |dir: &str| {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse::<u32>().ok()?, entry)))
    };
    let mut users: BTreeSet<_> = numbered(RUNTIME_DIRS).map(|(uid, _)| uid).collect();
    let (began, mut next) = (Instant::now(), NEXT_LISTING.lock());
    if next.is_none_or(|next| began >= next) {
        users.extend(numbered("/proc").filter_map(|(_, entry)| Some(entry.metadata().ok()?.uid())));
        *next = Some(began + (began.elapsed() * REST.1).max(REST.0));
        // The name service may have been down.
        MET.lock().retain(|_, home| home.is_some());
    }
    users.into_iter().for_each(|uid| drop(meet(uid)));
}
