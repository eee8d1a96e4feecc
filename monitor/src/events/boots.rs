//! `boots.json`: the boots during which a monitor has used this state directory.
//!
//! A record that has another boot id than ours is from an earlier boot, or from another host. Boot ids have
//! no order, so only this list can tell which. Losing it is safe, since such records are then left alone.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use presenced_api::{FORMAT, text::json_line};
use presenced_core::{Uuid, find_uuid};
use serde::{Deserialize, Serialize};

use crate::registry::provenance::{BOOT_ID, MACHINE_ID, host_name};

const FILE_NAME: &str = "boots.json";
/// Only the latest boots are kept.
const LIMIT: usize = 256;

#[derive(Serialize, Deserialize)]
struct Stored {
    v: u32,
    boots: Vec<Boot>,
}

/// Each boot says whose it was, because a state directory can be in a shared home, or in a disk image
/// from which several hosts were made.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Boot {
    boot_id: String,
    machine_id: Option<String>,
    host: String,
}

/// Adds the present boot to the list in the state directory `dir`. Returns this host's boots.
pub fn note_boot(dir: &Path) -> Vec<Uuid> {
    let Some(boot_id) = *BOOT_ID else { return Vec::new() };
    let hex = |id: Uuid| format!("{id:032x}");
    let present =
        Boot { boot_id: hex(boot_id), machine_id: MACHINE_ID.map(hex), host: host_name() };

    let path = dir.join(FILE_NAME);
    let mut boots = read(&path).unwrap_or_else(|error| {
        log::warn!("{} is begun again, because it cannot be read: {error}", path.display());
        Vec::new()
    });
    if !boots.contains(&present) {
        boots.push(present.clone());
        boots.drain(..boots.len().saturating_sub(LIMIT));
        if let Err(error) = write(&path, &Stored { v: FORMAT, boots: boots.clone() }) {
            log::warn!("cannot write {}: {error}", path.display());
        }
    }
    boots.retain(|boot| boot.machine_id == present.machine_id && boot.host == present.host);
    boots.iter().filter_map(|boot| find_uuid(&boot.boot_id)).collect()
}

fn read(path: &Path) -> io::Result<Vec<Boot>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        content => Ok(serde_json::from_slice::<Stored>(&content?)?.boots),
    }
}

fn write(path: &Path, stored: &Stored) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(json_line(stored).as_bytes())?;
    fs::rename(&draft, path)
}
