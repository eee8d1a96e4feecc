//! Where a monitor listens by default. The monitor and its clients both ask here, so that they agree.

use std::{env, path::PathBuf};

use presenced_api::SYSTEM_SOCKET;

/// The name of a user's socket, in a directory called `presenced`.
const SOCKET_NAME: &str = "presenced.sock";

/// Reads a path from an environment variable. The XDG specification says to ignore a relative one.
fn absolute_path_from_env(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// Returns our directory under the XDG directory that `variable` names.
pub fn xdg_dir(variable: &str, default_under_home: &str) -> Option<PathBuf> {
    let base = match absolute_path_from_env(variable) {
        Some(dir) => dir,
        None => env::home_dir()?.join(default_under_home),
    };
    Some(base.join("presenced"))
}

pub fn runtime_dir() -> Option<PathBuf> {
    absolute_path_from_env("XDG_RUNTIME_DIR")
}

/// Returns the state directory of a monitor that does not run as root.
pub fn user_state_dir() -> Option<PathBuf> {
    xdg_dir("XDG_STATE_HOME", ".local/state")
}

/// Returns the socket of a user's monitor, given that user's runtime directory.
pub fn socket_in(runtime_dir: PathBuf) -> PathBuf {
    runtime_dir.join("presenced").join(SOCKET_NAME)
}

/// Returns the socket on which this user's own monitor listens.
pub fn own_socket() -> Option<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Some(SYSTEM_SOCKET.into());
    }
    match runtime_dir() {
        Some(dir) => Some(socket_in(dir)),
        None => Some(user_state_dir()?.join(SOCKET_NAME)),
    }
}

/// Returns the sockets that a client tries: the one that `PRESENCED_SOCKET` names, or else this user's
/// own monitor's and then the system's.
pub fn monitor_sockets() -> Vec<PathBuf> {
    if let Some(named) = env::var_os("PRESENCED_SOCKET")
        && !named.is_empty()
    {
        return vec![named.into()];
    }
    let mut sockets = Vec::from_iter(own_socket());
    sockets.push(SYSTEM_SOCKET.into());
    sockets.dedup();
    sockets
}
