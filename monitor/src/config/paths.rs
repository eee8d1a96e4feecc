//! Where the configuration file, the state directory and the API's socket are by default.
//!
//! Root uses the system's directories, and anyone else their XDG directories. The commands call
//! this when no flag gives a path.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};
pub use presenced_client::paths::runtime_dir;
use presenced_client::paths::{own_socket, user_state_dir, xdg_dir};

use crate::sys::identity::{is_root, own_uid};

pub fn config_file() -> Option<PathBuf> {
    if is_root() {
        return Some("/etc/presenced/config.toml".into());
    }
    Some(xdg_dir("XDG_CONFIG_HOME", ".config")?.join("config.toml"))
}

pub fn state_dir() -> Result<PathBuf> {
    if is_root() {
        return Ok("/var/lib/presenced".into());
    }
    user_state_dir().context("HOME is not set: pass --state-dir")
}

/// Returns the socket on which this user's monitor listens.
pub fn socket() -> Result<PathBuf> {
    own_socket().with_context(|| {
        format!("uid {} has no runtime directory and no HOME: set PRESENCED_SOCKET", own_uid())
    })
}

/// Returns the socket on which `presenced-fleet` listens.
pub fn fleet_socket() -> PathBuf {
    match env::var_os("PRESENCED_FLEET_SOCKET") {
        Some(path) if !path.is_empty() => path.into(),
        _ => presenced_api::FLEET_SOCKET.into(),
    }
}
