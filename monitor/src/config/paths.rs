//! Default locations: the system's for root, the XDG ones for anyone else.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};
use presenced_api::SYSTEM_SOCKET;

use crate::sys::identity::{is_root, own_uid};

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute())
}

fn xdg(name: &str, under_home: &str) -> Option<PathBuf> {
    let base = variable(name).or_else(|| Some(env::home_dir()?.join(under_home)));
    Some(base?.join("presenced"))
}

pub fn runtime_dir() -> Option<PathBuf> {
    variable("XDG_RUNTIME_DIR")
}

pub fn config_file() -> Option<PathBuf> {
    let dir = if is_root() { "/etc/presenced".into() } else { xdg("XDG_CONFIG_HOME", ".config")? };
    Some(dir.join("config.toml"))
}

pub fn state_dir() -> Result<PathBuf> {
    if is_root() {
        return Ok("/var/lib/presenced".into());
    }
    xdg("XDG_STATE_HOME", ".local/state").context("HOME is not set: pass --state-dir")
}

/// Where this user's monitor listens.
pub fn socket() -> Result<PathBuf> {
    if is_root() {
        return Ok(SYSTEM_SOCKET.into());
    }
    let dir = match runtime_dir() {
        Some(runtime) => runtime.join("presenced"),
        None => {
            state_dir().with_context(|| format!("uid {} has no runtime directory", own_uid()))?
        }
    };
    Ok(dir.join("presenced.sock"))
}

/// The sockets that a client tries, in order.
pub fn client_sockets() -> Vec<PathBuf> {
    let mut sockets: Vec<_> = socket().into_iter().chain([SYSTEM_SOCKET.into()]).collect();
    sockets.dedup();
    sockets
}

pub fn fleet_socket() -> PathBuf {
    let named = env::var_os("PRESENCED_FLEET_SOCKET").filter(|path| !path.is_empty());
    named.map_or(presenced_api::FLEET_SOCKET.into(), PathBuf::from)
}
