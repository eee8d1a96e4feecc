//! Parses a record: turns its content into the session's id, pid, endpoint and other fields.
//!
//! Every format is first turned into a JSON value, and the registry's pointers then pick the fields
//! from that. The workers and `presenced doctor` call [`RecordFile::parse`]. Records are untrusted and
//! can hold secrets, so no error here quotes one.
//!
//! A *record* is a pidfile or the like, in which a program announces itself. Its *endpoint* is the
//! path of the program's UNIX socket. The *registry* is the configuration for such files, and its
//! *pointers* are JSON pointers.

use std::{os::unix::ffi::OsStrExt, path::Path};

use presenced_api::Meta;
use presenced_core::{FilePath, NamedHost, SessionInfo};
use rustix::io::Errno;
use serde_json::Value;

use super::{
    hidden, provenance,
    record::{RecordFile, SIZE_LIMIT},
    start_time::{self, Plausibility},
};
use crate::config::{Format, Registry};

const BYTE_ORDER_MARK: char = '\u{feff}';
/// The longest session id, in bytes.
pub const ID_LIMIT: usize = 255;
/// The kernel's `PATH_MAX`, less the final NUL.
const ENDPOINT_LIMIT: usize = 4095;
/// The kernel's `PID_MAX_LIMIT`.
const PID_LIMIT: u64 = 1 << 22;

/// All that the monitor keeps of a record's content.
pub struct Parsed {
    pub info: SessionInfo,
    pub meta: Option<Meta>,
}

/// Why a file cannot be read as a session. Such a file is reported, and never removed.
#[derive(Clone, Debug, PartialEq, strum::Display)]
pub enum FileError {
    #[strum(to_string = "cannot be read: {0}")]
    Unreadable(Errno),
    #[strum(to_string = "not a regular file")]
    NotRegular,
    #[strum(to_string = "not a socket")]
    NotSocket,
    #[strum(to_string = "larger than the limit of 256 KiB")]
    TooLarge,
    #[strum(to_string = "empty")]
    Empty,
    /// The JSON parser's message gives the error's position, and never quotes the input.
    #[strum(to_string = "not valid JSON: {0}")]
    Syntax(String),
    #[strum(to_string = "not a pidfile, which holds one pid and nothing else")]
    NotPidfile,
    #[strum(to_string = "does not match the registry's `pattern`")]
    NoMatch,
    /// This holds the pointer, and what the value there should have been.
    #[strum(to_string = "{0} is not {1}")]
    Field(String, &'static str),
    /// This holds the pointer of a value that the registry's `supported` does not list.
    #[strum(to_string = "{0} is not a supported value, so it may be from a later version")]
    Unsupported(String),
    /// This holds the pointer, and what is wrong with the value there.
    #[strum(to_string = "{0} is not a start time in clock ticks since boot: {1}")]
    StartTime(String, &'static str),
    #[strum(to_string = "has neither a pid nor an endpoint")]
    NoEvidence,
}

impl FileError {
    /// Whether a file with this error may still be a session's record, such as one that a later version of
    /// its program has written.
    pub fn may_be_record(&self) -> bool {
        matches!(
            self,
            Self::Field(..)
                | Self::Unsupported(_)
                | Self::StartTime(..)
                | Self::TooLarge
                | Self::Unreadable(_)
        )
    }
}

impl RecordFile {
    /// Returns `Ok(None)` if the registry's `require` or `match` says that the file is not a session.
    pub fn parse(&self, registry: &Registry, path: &Path) -> Result<Option<Parsed>, FileError> {
        parse(registry, &hidden::original_of(path), &self.to_json(registry)?, self.stat.st_mtime)
    }

    /// Returns the content as the JSON value that the registry's pointers refer to. The value holds
    /// the record's secrets.
    pub fn to_json(&self, registry: &Registry) -> Result<Value, FileError> {
        if !self.can_hold(registry.format) {
            return Err(FileError::NotRegular);
        }
        if self.stat.st_size > SIZE_LIMIT as i64 && registry.format != Format::None {
            return Err(FileError::TooLarge);
        }
        content_to_json(registry, &self.content)
    }
}

fn content_to_json(registry: &Registry, content: &[u8]) -> Result<Value, FileError> {
    let text = String::from_utf8_lossy(content);
    let text = text.trim_start_matches(BYTE_ORDER_MARK);
    let trimmed = text.trim();
    match registry.format {
        Format::None => Ok(Value::Null),
        _ if trimmed.is_empty() => Err(FileError::Empty),
        Format::Json => {
            serde_json::from_str(trimmed).map_err(|error| FileError::Syntax(error.to_string()))
        }
        Format::Pidfile => {
            let pid = unquoted(trimmed).parse().ok().and_then(as_pid);
            pid.map(Value::from).ok_or(FileError::NotPidfile)
        }
        Format::Text => {
            match_pattern(registry, &text.replace("\r\n", "\n")).ok_or(FileError::NoMatch)
        }
    }
}

fn unquoted(text: &str) -> &str {
    text.trim().trim_matches(['"', '\'']).trim()
}

/// Matches the registry's `pattern`, and returns a JSON object with the text of each named group.
fn match_pattern(registry: &Registry, text: &str) -> Option<Value> {
    let pattern = registry.pattern.as_ref()?;
    // The user's pattern may or may not allow for the space around the text, and its last newline.
    let with_one_newline = format!("{}\n", text.trim_end_matches('\n'));
    let variants = [text.trim(), &with_one_newline, text];
    let captures = variants.into_iter().find_map(|text| pattern.0.captures(text.as_bytes()))?;

    let mut object = serde_json::Map::new();
    for name in pattern.groups() {
        let Some(group) = captures.name(name) else { continue };
        let value = String::from_utf8_lossy(group.as_bytes());
        let value = unquoted(&value);
        if !value.is_empty() {
            object.insert(name.to_owned(), value.into());
        }
    }
    Some(object.into())
}

/// `written` is the Unix time at which the record was last written.
fn parse(
    registry: &Registry,
    path: &Path,
    record: &Value,
    written: i64,
) -> Result<Option<Parsed>, FileError> {
    let mut info = SessionInfo::default();
    let mut meta = None;
    match registry.format {
        Format::None => {}
        Format::Pidfile => info.pid = record.as_u64().and_then(as_pid),
        Format::Json | Format::Text => {
            if !is_session(registry, record)? {
                return Ok(None);
            }
            info = read_fields(registry, record, written)?;
            meta = Meta::of_record(record, &registry.fields);
        }
    }

    // The path supplies what the content does not.
    if info.id.is_empty() {
        info.id = registry.id_at(path);
    }
    if info.pid.is_none() && registry.has_pid_in_path() {
        info.pid = registry.pid_at(path).and_then(|digits| as_pid(digits.parse().ok()?));
    }
    if info.endpoint.is_none()
        && let Some(endpoint) = registry.endpoint_at(path)
    {
        info.endpoint = Some(endpoint.as_os_str().as_bytes().into());
    }
    if info.pid.is_none() && info.endpoint.is_none() && registry.owner_env.is_none() {
        return Err(FileError::NoEvidence);
    }
    Ok(Some(Parsed { info, meta }))
}

/// Returns the value at `pointer`. An empty pointer refers to nothing, and null counts as absent.
pub(super) fn field<'a>(record: &'a Value, pointer: &str) -> Option<&'a Value> {
    if pointer.is_empty() {
        return None;
    }
    record.pointer(pointer).filter(|value| !value.is_null())
}

pub(super) fn wrong_field(pointer: &str, expected: &'static str) -> FileError {
    FileError::Field(pointer.to_owned(), expected)
}

/// Applies the registry's `supported`, `require`, `require_string` and `match`.
fn is_session(registry: &Registry, record: &Value) -> Result<bool, FileError> {
    let is_absent_or_among = |pointer: &str, allowed: &[Value]| {
        field(record, pointer).is_none_or(|value| allowed.contains(value))
    };
    for (pointer, allowed) in &registry.supported {
        if !is_absent_or_among(pointer, allowed) {
            return Err(FileError::Unsupported(pointer.clone()));
        }
    }
    let is_present = |pointer: &String| field(record, pointer).is_some();
    let is_string = |pointer: &String| field(record, pointer).is_some_and(Value::is_string);
    Ok(registry.require.iter().all(is_present)
        && registry.require_string.iter().all(is_string)
        && registry.matches.iter().all(|(pointer, allowed)| is_absent_or_among(pointer, allowed)))
}

/// Reads the fields that the registry points to. The id is left empty if the record has none.
fn read_fields(
    registry: &Registry,
    record: &Value,
    written: i64,
) -> Result<SessionInfo, FileError> {
    let mut info = SessionInfo::default();
    if let Some(pointer) = &registry.id
        && let Some(value) = field(record, pointer)
    {
        info.id = match value {
            Value::Number(id) => id.to_string().into(),
            Value::String(id) if (1..=ID_LIMIT).contains(&id.len()) => id.as_str().into(),
            _ => return Err(wrong_field(pointer, "an id of 1 to 255 bytes")),
        };
    }
    if let Some(value) = field(record, &registry.pid) {
        let pid = number(value, "").and_then(as_pid);
        info.pid = Some(pid.ok_or_else(|| wrong_field(&registry.pid, "a pid"))?);
    }
    info.host = provenance::read_host(registry, record)?;
    // The pid of another host's record is never looked for, and that host may not even run Linux.
    if info.host != NamedHost::Other {
        info.pid_namespace = provenance::read_pid_namespace(registry, record)?;
    }
    if let Some(pointer) = &registry.start_time
        && let Some(value) = field(record, pointer)
    {
        info.start_time = match read_start_time(value, pointer, written) {
            Err(_) if info.host == NamedHost::Other => None,
            ticks => Some(ticks?),
        };
    }
    if let Some(value) = field(record, &registry.endpoint) {
        info.endpoint = read_endpoint(value, &registry.endpoint)?;
    }
    info.starting = registry.starting.iter().any(|(pointer, values)| {
        field(record, pointer).is_some_and(|value| values.contains(value))
    });
    Ok(info)
}

/// Returns `Ok(None)` for text that names no socket file, such as a relative path or an HTTP URL.
fn read_endpoint(value: &Value, pointer: &str) -> Result<Option<FilePath>, FileError> {
    match value.as_str().map(without_scheme) {
        Some(path) if !path.starts_with('/') => Ok(None),
        Some(path) if is_endpoint(path) => Ok(Some(path.as_bytes().into())),
        _ => Err(wrong_field(pointer, "a path")),
    }
}

fn read_start_time(value: &Value, pointer: &str, written: i64) -> Result<u64, FileError> {
    let refuse = |why| Err(FileError::StartTime(pointer.to_owned(), why));
    let ticks = match provenance::split_boot_id(value) {
        Some((_, ticks)) => ticks.parse().ok(),
        None => number(value, "linux:"),
    };
    let Some(ticks) = ticks else {
        return refuse("it is not a whole number");
    };
    match start_time::judge(ticks, written) {
        Plausibility::UnixTime => refuse("it is a Unix time in seconds"),
        Plausibility::TooLarge => refuse("it is too large, like a Unix time in milliseconds"),
        Plausibility::Plausible | Plausibility::Doubtful | Plausibility::MaybeUnixTime => Ok(ticks),
    }
}

/// Returns the path in `unix:PATH` or `unix://PATH`. Any other text comes back as it is.
fn without_scheme(endpoint: &str) -> &str {
    match endpoint.trim().split_once(':') {
        Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => {
            path.strip_prefix("//").unwrap_or(path)
        }
        _ => endpoint,
    }
}

/// Whether `path` is absolute, and can be passed to the kernel.
pub fn is_endpoint(path: &str) -> bool {
    path.starts_with('/') && path.len() <= ENDPOINT_LIMIT && !path.contains('\0')
}

/// Reads a whole number that is not negative. It may be written as `42`, `42.0` or `"42"`, and in a
/// string it may follow `prefix`.
pub fn number(value: &Value, prefix: &str) -> Option<u64> {
    if let Value::String(text) = value {
        return text.trim().trim_start_matches(prefix).parse().ok();
    }
    if let Some(integer) = value.as_u64() {
        return Some(integer);
    }
    let float = value.as_f64()?;
    if float.fract() == 0.0 && float >= 0.0 { Some(float as u64) } else { None }
}

/// Returns `None` if no process can have this number as its pid.
pub fn as_pid(number: u64) -> Option<u32> {
    if (1..=PID_LIMIT).contains(&number) { Some(number as u32) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_content_gives_a_session_within_the_limits_or_an_error_that_quotes_nothing() {
        let samples = [
            r#"{"pid":42,"endpoint":"unix:///SECRET.sock","sessionId":"a","token":"SECRET"}"#,
            "\u{feff}{\"pid\": \"42\", \"start\": \"linux:7\", \"id\": 1.5, \"v\": [\"SECRET\"]}\r\n",
            "\"4242\"\n",
            "a SECRET-'42'\r\n/SECRET\r\n",
        ];
        let pointers = "id = '/id'\nstart_time = '/start'\nsupported = { '/v' = [['SECRET']] }";
        let text = r"format = 'text'
            pattern = '(?<id>.*) (?<host>\w*)-(?<pid>.*)\n(?<endpoint>.*)'";
        for keys in ["preset = 'gentle-pi'", "format = 'pidfile'", pointers, text] {
            let table = toml::from_str(&format!("name = 'r'\nrecords = ['/r/*']\n{keys}")).unwrap();
            let registry = Registry::from_table(table).unwrap();
            let mut sessions = 0;
            presenced_testkit::fuzz::fuzz(&samples, 10_000, |content| {
                let parse = |json| parse(&registry, "/r/a".as_ref(), &json, 0);
                match content_to_json(&registry, content).and_then(parse) {
                    Ok(Some(Parsed { info: SessionInfo { id, pid, endpoint, .. }, .. })) => {
                        assert!((1..=ID_LIMIT).contains(&id.len()));
                        assert!(pid.is_none_or(|pid| as_pid(pid.into()).is_some()));
                        assert!(endpoint.is_none_or(|e| is_endpoint(str::from_utf8(&e).unwrap())));
                        sessions += 1;
                    }
                    Ok(None) => {}
                    Err(file_error) => assert!(!file_error.to_string().contains("SECRET")),
                }
            });
            assert!(sessions > 0, "with {keys}");
        }
    }
}
