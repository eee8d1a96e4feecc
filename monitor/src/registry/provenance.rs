//! Reads what a record says about where it was written: on which host, in which boot and in which pid
//! namespace. `monitor-core` compares that with this host.

use std::{
    fs,
    num::NonZeroU32,
    sync::{LazyLock, OnceLock},
};

use presenced_core::{NamedHost, ThisHost, Uuid, Writer, find_uuid};
use serde_json::Value;

use super::content::{FileError, field, number, wrong_field};
use crate::config::Registry;

pub static MACHINE_ID: LazyLock<Option<Uuid>> = LazyLock::new(|| read_id("/etc/machine-id"));
pub static BOOT_ID: LazyLock<Option<Uuid>> =
    LazyLock::new(|| read_id("/proc/sys/kernel/random/boot_id"));
/// The monitor sets this from its state directory. A command that has none knows of no earlier boot.
pub static KNOWN_BOOTS: OnceLock<Vec<Uuid>> = OnceLock::new();

fn read_id(path: &str) -> Option<Uuid> {
    find_uuid(&fs::read_to_string(path).ok()?)
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Returns how the host that the record names compares with this one.
pub fn read_host(registry: &Registry, record: &Value) -> Result<NamedHost, FileError> {
    if registry.assume_local {
        return Ok(NamedHost::Unnamed);
    }
    let mut writer = Writer {
        host_name: read_text(record, &registry.host, "a host's name")?,
        machine_id: read_text(record, &registry.machine_id, "a machine id")?,
        ..Writer::default()
    };
    if let Some(pointer) = &registry.boot_id
        && let Some(value) = field(record, pointer)
    {
        let id = value.as_str().and_then(find_uuid);
        writer.boot_id = Some(id.ok_or_else(|| wrong_field(pointer, "a boot id"))?);
    }
    if let Some(pointer) = &registry.start_time {
        writer.boot_id_in_start_time =
            field(record, pointer).and_then(split_boot_id).map(|(id, _)| id);
    }
    if writer == Writer::default() {
        return Ok(NamedHost::Unnamed);
    }
    let this_host = ThisHost {
        name: &host_name(),
        aliases: &registry.host_aliases,
        machine_id: *MACHINE_ID,
        boot_id: *BOOT_ID,
        known_boots: KNOWN_BOOTS.get().map_or(&[], Vec::as_slice),
    };
    Ok(this_host.compare(&writer))
}

fn read_text<'a>(
    record: &'a Value,
    pointer: &Option<String>,
    expected: &'static str,
) -> Result<Option<&'a str>, FileError> {
    let Some(pointer) = pointer else { return Ok(None) };
    let Some(value) = field(record, pointer) else { return Ok(None) };
    value.as_str().map(Some).ok_or_else(|| wrong_field(pointer, expected))
}

/// Splits a start time of the form `BOOT-ID:TICKS`.
pub fn split_boot_id(start_time: &Value) -> Option<(Uuid, &str)> {
    let (boot_id, ticks) = start_time.as_str()?.trim().rsplit_once(':')?;
    Some((find_uuid(boot_id)?, ticks))
}

/// Reads a namespace's inode number, which may be written as in /proc: `pid:[4026531836]`.
pub fn read_pid_namespace(
    registry: &Registry,
    record: &Value,
) -> Result<Option<NonZeroU32>, FileError> {
    let Some(pointer) = &registry.pid_namespace else { return Ok(None) };
    let Some(value) = field(record, pointer) else { return Ok(None) };
    let link = value.as_str().and_then(|text| text.trim().strip_suffix(']')?.rsplit_once("pid:["));
    let inode = match link {
        Some((_, digits)) => digits.parse().ok(),
        None => number(value, ""),
    };
    let inode = inode.and_then(|inode| NonZeroU32::new(inode.try_into().ok()?));
    inode.map(Some).ok_or_else(|| wrong_field(pointer, "a pid namespace"))
}
