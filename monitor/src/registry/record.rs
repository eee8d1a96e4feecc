//! Reading one record. Records are untrusted and hold secrets, so no error here quotes one.

use std::{ffi::OsStr, os::fd::OwnedFd, path::Path, sync::Arc};

use presenced_core::{Openers, Stamp, Statement};
use rustix::{
    buffer::spare_capacity,
    fs::{self, FileType, Mode, OFlags, Stat},
    io::{Errno, pread},
};
use serde_json::Value;

use super::{hidden::HiddenName, meta::Meta};
use crate::{
    config::{Format, Registry, Role},
    sys::{
        self,
        dir::{Dir, file_type, same_file},
        mounts::{self, Filesystem},
        raw,
    },
    text::digest,
};

pub const SIZE_LIMIT: usize = 256 << 10;
pub const ID_LIMIT: usize = 255;
pub const ENDPOINT_LIMIT: usize = 4095;
/// The kernel's `PID_MAX_LIMIT`.
const PID_LIMIT: u64 = 1 << 22;

/// A file as /proc/locks names it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

/// A record as it was read. The pin stays until this is dropped.
pub struct RecordFile {
    pub dir: Dir,
    pub stat: Stat,
    pub stamp: Stamp,
    pub filesystem: Filesystem,
    content: Vec<u8>,
    /// Open for reading, if it is regular.
    pin: OwnedFd,
}

fn is_readable(stat: &Stat) -> bool {
    file_type(stat) == FileType::RegularFile && stat.st_size <= SIZE_LIMIT as i64
}

/// Returns the file's stamp and content, and makes `stat` agree with what was read.
fn read(file: &OwnedFd, stat: &mut Stat) -> rustix::io::Result<(Stamp, Vec<u8>)> {
    let mut content = Vec::new();
    if is_readable(stat) {
        // With room for one more byte, a read of just the size that was stated has met the end.
        content.reserve(stat.st_size as usize + 1);
        while let length @ ..=SIZE_LIMIT = content.len()
            && pread(file, spare_capacity(&mut content), length as u64)? > 0
            && (content.len() as i64 != stat.st_size)
        {
            content.reserve(1);
        }
        stat.st_size = content.len() as i64;
    }
    let numbers = [stat.st_ino, stat.st_mtime as u64, stat.st_mtime_nsec, stat.st_size as u64];
    Ok((digest(&[numbers.map(u64::to_le_bytes).as_flattened(), &content]), content))
}

impl RecordFile {
    pub fn open(path: &Path) -> rustix::io::Result<Self> {
        let (dir, name) = Dir::containing(path)?;
        let (mut pin, mut stat) = dir.pin(name)?;
        // Opened through the pin and only if regular: opening a FIFO or a device has effects.
        if is_readable(&stat) {
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let open = |extra| fs::open(sys::fd_path(&pin), flags | extra, Mode::empty());
            // Only its owner may leave its access time alone.
            pin = open(OFlags::NOATIME).or_else(|_| open(OFlags::empty()))?;
        }
        let (stamp, content) = read(&pin, &mut stat)?;
        Ok(Self { dir, stat, stamp, filesystem: mounts::filesystem_of(&pin)?, content, pin })
    }

    /// Whether `name`, in its directory, is now this very version of this very file.
    pub fn is_at(&self, name: &OsStr) -> rustix::io::Result<bool> {
        let mut stat = self.dir.stat_of(name)?;
        Ok(same_file(&stat, &self.stat) && read(&self.pin, &mut stat)?.0 == self.stamp)
    }

    pub fn id(&self) -> FileId {
        FileId { device: self.filesystem.device, inode: self.stat.st_ino }
    }

    /// For a file that is about to be removed: the lease that tells can hold up an `open` of it for
    /// a microsecond. NFS and SMB refuse leases for reasons of their own.
    pub fn openers(&self) -> Openers {
        match self.filesystem.is_local.then(|| raw::try_lease(&self.pin, true)) {
            Some(Ok(())) => Openers::Nobody,
            Some(Err(Errno::AGAIN)) if raw::try_lease(&self.pin, false).is_ok() => Openers::Readers,
            Some(Err(Errno::AGAIN)) => Openers::Writers,
            _ => Openers::Untold,
        }
    }

    pub fn is_regular(&self) -> bool {
        file_type(&self.stat) == FileType::RegularFile
    }

    /// `Ok(None)` is a file that this registry says is not a session.
    pub fn parse(&self, registry: &Registry, path: &Path) -> Result<Option<Parsed>, Flaw> {
        if !self.is_regular() {
            return Err(Flaw::NotRegular);
        }
        if self.stat.st_size > SIZE_LIMIT as i64 {
            return Err(Flaw::TooLarge);
        }
        let hidden = path.file_name().and_then(HiddenName::parse);
        let name = hidden.map_or(path, |hidden| Path::new(hidden.original));
        parse(registry, &Registry::default_id(Role::Record, name).to_string_lossy(), &self.content)
    }
}

/// All that leaves a record.
pub struct Parsed {
    pub statement: Statement,
    pub meta: Option<Meta>,
}

/// Why a file is left alone.
#[derive(Clone, Debug, PartialEq, strum::Display)]
pub enum Flaw {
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
    /// A syntax error's text gives its position, never the input.
    #[strum(to_string = "not valid JSON: {0}")]
    Syntax(String),
    #[strum(to_string = "not a pidfile, which holds one pid and nothing else")]
    NotPidfile,
    #[strum(to_string = "{0} is not {1}")]
    Field(String, &'static str),
    #[strum(to_string = "has neither a pid nor an endpoint")]
    NoEvidence,
}

fn parse(registry: &Registry, stem: &str, content: &[u8]) -> Result<Option<Parsed>, Flaw> {
    let text = String::from_utf8_lossy(content);
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.is_empty() {
        return Err(Flaw::Empty);
    }
    match registry.format {
        Format::Json => {
            let record = serde_json::from_str(text).map_err(|e| Flaw::Syntax(e.to_string()))?;
            let with_meta =
                |statement| Parsed { statement, meta: Meta::of_record(&record, &registry.fields) };
            Ok(parse_json(registry, stem, &record)?.map(with_meta))
        }
        Format::Pidfile => {
            let pid =
                text.trim_matches('"').parse().ok().and_then(as_pid).ok_or(Flaw::NotPidfile)?;
            let statement = Statement { id: stem.into(), pid: Some(pid), ..Statement::default() };
            Ok(Some(Parsed { statement, meta: None }))
        }
    }
}

fn parse_json(registry: &Registry, stem: &str, record: &Value) -> Result<Option<Statement>, Flaw> {
    let at =
        |pointer: &str| record.pointer(pointer).filter(|v| !pointer.is_empty() && !v.is_null());
    let wrong = |pointer: &str, expected| Flaw::Field(pointer.to_owned(), expected);
    let differs = |(pointer, allowed): &(&String, &Vec<Value>)| {
        at(pointer).is_some_and(|value| !allowed.contains(value))
    };

    if let Some((pointer, _)) = registry.supported.iter().find(differs) {
        return Err(wrong(pointer, "a supported value"));
    }
    if registry.require.iter().any(|pointer| at(pointer).is_none())
        || registry.require_string.iter().any(|pointer| !at(pointer).is_some_and(Value::is_string))
        || registry.matches.iter().any(|condition| differs(&condition))
    {
        return Ok(None);
    }

    let id: Arc<str> = match registry.id.as_deref().map(|pointer| (pointer, at(pointer))) {
        None | Some((_, None)) => stem.into(),
        Some((_, Some(Value::Number(id)))) => id.to_string().into(),
        Some((_, Some(Value::String(id)))) if (1..=ID_LIMIT).contains(&id.len()) => (**id).into(),
        Some((pointer, _)) => return Err(wrong(pointer, "an id of 1 to 255 bytes")),
    };
    let pid = at(&registry.pid)
        .map(|pid| number(pid, "").and_then(as_pid).ok_or_else(|| wrong(&registry.pid, "a pid")))
        .transpose()?;
    let start_time = (registry.start_time.as_deref())
        .and_then(|p| Some(number(at(p)?, "linux:").ok_or_else(|| wrong(p, "a start time"))))
        .transpose()?;
    let endpoint = match at(&registry.endpoint).map(|value| value.as_str().map(without_scheme)) {
        None => None,
        Some(Some(path)) if !path.starts_with('/') => None,
        Some(Some(path)) if is_endpoint(path) => Some(path.as_bytes().into()),
        Some(_) => return Err(wrong(&registry.endpoint, "a path")),
    };
    if pid.is_none() && endpoint.is_none() && registry.owner_env.is_none() {
        return Err(Flaw::NoEvidence);
    }
    let starting = registry
        .starting
        .iter()
        .any(|(pointer, values)| at(pointer).is_some_and(|v| values.contains(v)));
    Ok(Some(Statement { id, pid, start_time, endpoint, starting }))
}

/// The path in `unix:PATH` or `unix://PATH`. Any other text comes back as it is.
fn without_scheme(endpoint: &str) -> &str {
    match endpoint.trim().split_once(':') {
        Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => {
            path.strip_prefix("//").unwrap_or(path)
        }
        _ => endpoint,
    }
}

pub fn is_endpoint(path: &str) -> bool {
    path.starts_with('/') && path.len() <= ENDPOINT_LIMIT && !path.contains('\0')
}

/// A whole number, bare or in quotes.
pub fn number(value: &Value, prefix: &str) -> Option<u64> {
    match value {
        Value::String(text) => text.trim().trim_start_matches(prefix).parse().ok(),
        _ => value
            .as_u64()
            .or(value.as_f64().filter(|n| n.fract() == 0.0 && *n >= 0.0).map(|n| n as u64)),
    }
}

pub fn as_pid(number: u64) -> Option<u32> {
    (1..=PID_LIMIT).contains(&number).then_some(number as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_content_gives_a_statement_within_the_limits_or_a_flaw_that_quotes_nothing() {
        let samples = [
            r#"{"pid":42,"endpoint":"unix:///SECRET.sock","sessionId":"a","token":"SECRET"}"#,
            "\u{feff}{\"pid\": \"42\", \"start\": \"linux:7\", \"id\": 1.5, \"v\": [\"SECRET\"]}\r\n",
            "\"4242\"\n",
        ];
        let pointers = "id = '/id'\nstart_time = '/start'\nsupported = { '/v' = [['SECRET']] }";
        for keys in ["preset = 'gentle-pi'", "format = 'pidfile'", pointers] {
            let table = toml::from_str(&format!("name = 'r'\nrecords = ['/r/*']\n{keys}")).unwrap();
            let (registry, mut statements) = (Registry::from_table(table).unwrap(), 0);
            presenced_testkit::fuzz::fuzz(&samples, 10_000, |content| {
                match parse(&registry, "stem", content) {
                    Ok(Some(Parsed { statement: Statement { id, pid, endpoint, .. }, .. })) => {
                        assert!((1..=ID_LIMIT).contains(&id.len()));
                        assert!(pid.is_none_or(|pid| as_pid(pid.into()).is_some()));
                        assert!(endpoint.is_none_or(|e| is_endpoint(str::from_utf8(&e).unwrap())));
                        statements += 1;
                    }
                    Ok(None) => {}
                    Err(flaw) => assert!(!flaw.to_string().contains("SECRET")),
                }
            });
            assert!(statements > 0, "with {keys}");
        }
    }
}
