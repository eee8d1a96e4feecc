//! `sessions.jsonl`: a snapshot of the table of sessions, followed by each change since.
//!
//! The writer appends a change here, together with its event, before the event goes to the log. So
//! a crash between the two writes neither loses the event nor lets it happen twice. Room is reserved
//! past the file's end for a short line on each session's ending, so that a full disk cannot make an
//! ending happen twice either.
//!
//! When the file has missed a change or is mostly out of date, it is rewritten: a new snapshot is
//! written to `sessions.new` on another thread, and the writer renames that over the file.

use std::{
    borrow::Cow,
    collections::{BTreeMap, VecDeque},
    fs::{self, File},
    io::{self, BufRead, BufReader, BufWriter, ErrorKind, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use arcstr::ArcStr;
use presenced_api::{FORMAT, Header, State};
use rustix::{
    fs::{FallocateFlags, fallocate},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use super::{
    Row, WaiterRow, files,
    last_holders::EndedClaim,
    queue::{Entry, EventLine, WaiterKey},
    table::{Snapshot, Table, TableSize},
};
use crate::sys::dir::is_still_at;

/// The most entries that are appended here before their events go to the log. So a start after a
/// crash has to look at no more than this many of the last events.
pub const ENTRIES_PER_WRITE: usize = 256;
/// A line with `ended` takes less than this.
const ENDING_BYTES: u64 = 64;
/// A line with a row takes more than this.
const ROW_BYTES: u64 = 512;
/// A line with `lineage` takes about this much.
const FORGOTTEN_ID_BYTES: u64 = 40;
/// Room is reserved in steps of this much.
const RESERVE_STEP: u64 = 16 << 10;
/// How far the file may grow past twice its last snapshot.
const GROWTH_SLACK: u64 = 4 << 20;
/// After sessions are forgotten, the file may stay half again as large as it must be, plus this.
const SHRINK_SLACK: u64 = 64 << 10;
/// A rewrite that only shrinks the file comes at most this often.
const SHRINK_PERIOD: Duration = Duration::from_secs(60);

/// One line of the file. It has one of these fields, except that `row` may come with `event`. An
/// earlier release passes over a line whose field it does not know.
#[derive(Default, Serialize, Deserialize)]
struct Line<'a> {
    /// The format version, on the first line.
    #[serde(skip_serializing_if = "Option::is_none")]
    v: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    row: Option<Cow<'a, Row>>,
    /// The log's line for the event that reports this row.
    #[serde(skip_serializing_if = "Option::is_none")]
    event: Option<Cow<'a, str>>,
    /// The digest of a forgotten session's name, and its generation.
    #[serde(rename = "lineage", skip_serializing_if = "Option::is_none")]
    forgotten_id: Option<(u64, u64)>,
    /// The generation of a session that ended while the disk was full, and the reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    ended: Option<(u64, Option<ArcStr>)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waiter: Option<Arc<WaiterRow>>,
    /// This waiter has left the queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    left: Option<WaiterKey>,
    /// Only a snapshot has these. Until the next one, they follow from the rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    last_holder: Option<Arc<EndedClaim>>,
}

impl<'a> Line<'a> {
    fn of_row(row: &'a Row, event: Option<&'a EventLine>) -> Self {
        let event = event.map(|event| String::from_utf8_lossy(&event.line));
        Self { row: Some(Cow::Borrowed(row)), event, ..Self::default() }
    }

    fn of_waiter(key: WaiterKey, row: Option<Arc<WaiterRow>>) -> Self {
        let left = if row.is_none() { Some(key) } else { None };
        Self { waiter: row, left, ..Self::default() }
    }

    fn write_to(&self, mut out: impl Write) -> io::Result<()> {
        serde_json::to_writer(&mut out, self)?;
        out.write_all(b"\n")
    }
}

/// The file, or the copy that is about to replace it, open for appending.
pub struct OpenFile {
    file: File,
    length: u64,
    /// Where the reserved room ends.
    reserved_end: u64,
    /// The file mentions no session with a higher generation.
    last_generation: u64,
    /// How many lines have a row, and how long those lines are together.
    row_lines: u64,
    row_bytes: u64,
    snapshot_length: u64,
    snapshot_time: Instant,
    /// `TableSize::forgotten` at the time of the snapshot.
    forgotten_before: u64,
}

impl OpenFile {
    fn new(file: File, length: u64, last_generation: u64) -> Self {
        Self {
            file,
            length,
            reserved_end: 0,
            last_generation,
            row_lines: 0,
            row_bytes: 0,
            snapshot_length: length,
            snapshot_time: Instant::now(),
            forgotten_before: 0,
        }
    }

    /// Makes room for `bytes`, and beyond those for the endings of this many sessions.
    fn reserve(&mut self, bytes: usize, sessions: usize) -> io::Result<()> {
        let needed_end = self.length + bytes as u64 + sessions as u64 * ENDING_BYTES;
        if needed_end <= self.reserved_end {
            return Ok(());
        }
        let start = self.reserved_end.max(self.length);
        let end = needed_end + RESERVE_STEP;
        match fallocate(&self.file, FallocateFlags::KEEP_SIZE, start, end - start) {
            Ok(()) | Err(Errno::OPNOTSUPP) => self.reserved_end = end,
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Appends all of the lines in one write, or none of them.
    fn append_rows(&mut self, lines: &[Line], sessions: usize) -> io::Result<()> {
        let mut text = Vec::with_capacity(lines.len() * 3 * ROW_BYTES as usize);
        for line in lines {
            line.write_to(&mut text)?;
        }
        self.reserve(text.len(), sessions)?;
        files::append(&self.file, &mut self.length, &text)?;
        self.row_lines += lines.len() as u64;
        self.row_bytes += text.len() as u64;
        for row in lines.iter().filter_map(|line| line.row.as_ref()) {
            self.last_generation = self.last_generation.max(row.session.generation);
        }
        Ok(())
    }

    /// Appends a short line for each ending of a session that the file knows, into the reserved room.
    fn append_endings(&mut self, entries: &[Entry]) -> io::Result<()> {
        let mut text = Vec::new();
        for entry in entries {
            if let Some(row) = &entry.row
                && entry.is_ending
                && row.session.generation <= self.last_generation
            {
                let ended = Some((row.session.generation, row.session.reason.clone()));
                Line { ended, ..Line::default() }.write_to(&mut text)?;
            }
        }
        files::append(&self.file, &mut self.length, &text)
    }

    fn is_mostly_out_of_date(&self, table: TableSize, now: Instant) -> bool {
        if self.length > 2 * self.snapshot_length.max(table.rows * ROW_BYTES) + GROWTH_SLACK {
            return true;
        }
        // The file need not grow to become too large: the table may have shrunk instead.
        let average_row = self.row_bytes / self.row_lines.max(1);
        let needed = table.rows * average_row + table.forgotten_ids * FORGOTTEN_ID_BYTES;
        table.forgotten > self.forgotten_before
            && now >= self.snapshot_time + SHRINK_PERIOD
            && self.length > needed + needed / 2 + SHRINK_SLACK
    }
}

pub struct SessionFile {
    path: PathBuf,
    /// `None` if the file is missing, or another program has changed it.
    open: Option<OpenFile>,
    /// The file may lack a change. It takes nothing but endings until a rewrite succeeds.
    is_incomplete: bool,
    rewrite: Option<Rewrite>,
}

/// A rewrite whose snapshot is still being written.
#[derive(Default)]
struct Rewrite {
    /// The rows that have changed since it began, by generation. They are added to the snapshot.
    changed: BTreeMap<u64, Arc<Row>>,
    changed_waiters: BTreeMap<WaiterKey, Option<Arc<WaiterRow>>>,
    /// Some changes never reached `changed`, so the new file will be incomplete too.
    has_missed_changes: bool,
}

impl SessionFile {
    /// Fills `table`. Also returns the stored events that come after the log's last, `logged_seq`.
    pub fn open(dir: &Path, table: &mut Table, logged_seq: u64) -> Result<(Self, Vec<EventLine>)> {
        let path = dir.join("sessions.jsonl");
        // Every start rewrites the file, which drops torn and damaged lines.
        let mut this = Self { path: path.clone(), open: None, is_incomplete: true, rewrite: None };
        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok((this, Vec::new())),
            opened => opened.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let contents = Contents::read(file, &path)?;
        if let Some(line) = contents.first_damaged_line {
            let copy = path.with_extension("damaged");
            fs::copy(&path, &copy).with_context(|| format!("cannot write {}", copy.display()))?;
            log::warn!(
                "line {line} of {} is damaged; the file is copied to {}",
                path.display(),
                copy.display()
            );
        }
        let unlogged = contents.events_after(logged_seq);
        let last_generation = contents.rows.keys().next_back().copied().unwrap_or(0);
        files::check_seq(last_generation, "generation", &path)?;
        let last_place = contents.waiters.keys().map(|(_, place)| *place).max().unwrap_or(0);
        files::check_seq(last_place, "place", &path)?;
        files::check_seq(unlogged.last().map_or(0, |event| event.seq), "seq", &path)?;

        // The table forgets finished sessions in the order in which it is given them.
        let mut rows: Vec<_> = contents.rows.into_values().map(Arc::new).collect();
        rows.sort_by_key(|row| row.memory.finished());
        table.restore(Snapshot {
            rows,
            forgotten_ids: contents.forgotten_ids,
            waiters: contents.waiters.into_values().collect(),
            last_holders: contents.last_holders,
            forgotten: 0,
        });

        // The old file must take endings even if the disk has no room for the rewrite.
        if let Ok(file) = files::open_for_appending(&path)
            && files::cut_back(&file, contents.length).is_ok()
        {
            this.open = Some(OpenFile::new(file, contents.length, last_generation));
        }
        Ok((this, unlogged))
    }

    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    /// Stops appending, except for endings, until a rewrite has succeeded.
    pub fn require_rewrite(&mut self) {
        self.is_incomplete = true;
    }

    /// Notes that the table has changes which `append` will never be given.
    pub fn note_missed_changes(&mut self) {
        self.is_incomplete = true;
        if let Some(rewrite) = &mut self.rewrite {
            rewrite.has_missed_changes = true;
        }
    }

    /// Appends the entries' rows, with their events if `with_events`. `sessions` is how many
    /// sessions may still end. If this fails, the endings among the entries are still stored.
    pub fn append(
        &mut self,
        entries: &[Entry],
        with_events: bool,
        sessions: usize,
    ) -> io::Result<()> {
        let mut lines = Vec::new();
        for entry in entries {
            if let Some((key, row)) = &entry.waiter {
                if let Some(rewrite) = &mut self.rewrite {
                    rewrite.changed_waiters.insert(*key, row.clone());
                }
                lines.push(Line::of_waiter(*key, row.clone()));
            }
            let Some(row) = &entry.row else { continue };
            if let Some(rewrite) = &mut self.rewrite {
                rewrite.changed.insert(row.session.generation, row.clone());
            }
            let event = if with_events { entry.event.as_ref() } else { None };
            lines.push(Line::of_row(row, event));
        }
        if lines.is_empty() {
            return Ok(());
        }
        let Some(open) = &mut self.open else {
            return Err(io::Error::other("sessions.jsonl is missing"));
        };
        let appended = if self.is_incomplete {
            Err(io::Error::other("sessions.jsonl has missed a change"))
        } else {
            open.append_rows(&lines, sessions)
        };
        if appended.is_err() {
            self.is_incomplete = true;
            open.append_endings(entries)?;
        }
        appended
    }

    /// Notices if another program has deleted, replaced or truncated the file.
    pub fn check(&mut self) {
        let Some(open) = &self.open else { return };
        let is_intact = is_still_at(&open.file, &self.path)
            && open.file.metadata().is_ok_and(|file| file.len() == open.length);
        if !is_intact {
            self.open = None;
            self.is_incomplete = true;
        }
    }

    /// Begins a rewrite if one is needed, and returns the path to give to [`write_snapshot`].
    pub fn begin_rewrite_if_due(&mut self, table: TableSize, now: Instant) -> Option<PathBuf> {
        let is_too_large =
            self.open.as_ref().is_some_and(|open| open.is_mostly_out_of_date(table, now));
        if self.rewrite.is_some() || !(self.is_incomplete || is_too_large) {
            return None;
        }
        self.rewrite = Some(Rewrite::default());
        Some(self.new_path())
    }

    pub fn cancel_rewrite(&mut self) {
        self.rewrite = None;
    }

    /// Puts the file from [`write_snapshot`] in place, and returns the file that it replaces.
    pub fn finish_rewrite(
        &mut self,
        snapshot: io::Result<OpenFile>,
        sessions: usize,
    ) -> io::Result<Option<File>> {
        let rewrite = self.rewrite.take().expect("a snapshot is written only for a rewrite");
        let installed = snapshot.and_then(|mut new| {
            let mut lines: Vec<_> =
                rewrite.changed.values().map(|row| Line::of_row(row, None)).collect();
            for (key, row) in &rewrite.changed_waiters {
                lines.push(Line::of_waiter(*key, row.clone()));
            }
            new.append_rows(&lines, sessions)?;
            fs::rename(self.new_path(), &self.path)?;
            Ok(new)
        });
        match installed {
            Ok(new) => {
                self.is_incomplete = rewrite.has_missed_changes;
                Ok(self.open.replace(new).map(|old| old.file))
            }
            Err(error) => {
                let _ = fs::remove_file(self.new_path());
                Err(error)
            }
        }
    }

    fn new_path(&self) -> PathBuf {
        self.path.with_extension("new")
    }

    pub fn sync(&self) -> io::Result<()> {
        match &self.open {
            Some(open) => open.file.sync_data(),
            None => Ok(()),
        }
    }
}

/// Writes and syncs a snapshot. This is the slow part of a rewrite, which the writer leaves to
/// another thread.
pub fn write_snapshot(path: &Path, snapshot: Snapshot) -> io::Result<OpenFile> {
    let file = files::open_for_appending(path)?;
    files::cut_back(&file, 0)?;
    let mut out = BufWriter::with_capacity(64 << 10, file);
    Line { v: Some(FORMAT), ..Line::default() }.write_to(&mut out)?;
    for row in &snapshot.rows {
        Line::of_row(row, None).write_to(&mut out)?;
    }
    out.flush()?;
    let row_bytes = out.get_ref().metadata()?.len();
    for row in snapshot.waiters {
        Line { waiter: Some(row), ..Line::default() }.write_to(&mut out)?;
    }
    for claim in snapshot.last_holders {
        Line { last_holder: Some(claim), ..Line::default() }.write_to(&mut out)?;
    }
    for id in snapshot.forgotten_ids {
        Line { forgotten_id: Some(id), ..Line::default() }.write_to(&mut out)?;
    }
    let file = out.into_inner()?;
    file.sync_data()?;
    let length = file.metadata()?.len();
    let last_generation = snapshot.rows.iter().map(|row| row.session.generation).max().unwrap_or(0);
    Ok(OpenFile {
        row_lines: snapshot.rows.len() as u64,
        row_bytes,
        forgotten_before: snapshot.forgotten,
        ..OpenFile::new(file, length, last_generation)
    })
}

/// What a start finds in the file.
#[derive(Default)]
struct Contents {
    /// Each session's latest row, by generation.
    rows: BTreeMap<u64, Row>,
    forgotten_ids: Vec<(u64, u64)>,
    waiters: BTreeMap<WaiterKey, Arc<WaiterRow>>,
    last_holders: Vec<Arc<EndedClaim>>,
    /// The last `ENTRIES_PER_WRITE` events, oldest first.
    last_events: VecDeque<String>,
    /// The file's length, without the torn last line that a crash can leave.
    length: u64,
    first_damaged_line: Option<usize>,
}

impl Contents {
    fn read(file: File, path: &Path) -> Result<Self> {
        let mut contents = Self::default();
        let mut reader = BufReader::new(file);
        let mut text = Vec::new();
        for number in 1.. {
            text.clear();
            let read = reader.read_until(b'\n', &mut text);
            if read.with_context(|| format!("cannot read {}", path.display()))? == 0 {
                break;
            }
            if number == 1 {
                files::check_format(&text, path)?;
            }
            let is_whole = text.ends_with(b"\n");
            if is_whole {
                contents.length += text.len() as u64;
            }
            if let Ok(line) = serde_json::from_slice(&text) {
                contents.apply(line);
            } else if is_whole {
                contents.first_damaged_line.get_or_insert(number);
            }
        }
        Ok(contents)
    }

    fn apply(&mut self, line: Line) {
        if let Some(row) = line.row {
            self.rows.insert(row.session.generation, row.into_owned());
        }
        if let Some(id) = line.forgotten_id {
            self.forgotten_ids.push(id);
        }
        if let Some(row) = line.waiter {
            self.waiters.insert((row.uid, row.waiter.place), row);
        }
        if let Some(key) = line.left {
            self.waiters.remove(&key);
        }
        self.last_holders.extend(line.last_holder);
        if let Some(event) = line.event {
            if self.last_events.len() == ENTRIES_PER_WRITE {
                self.last_events.pop_front();
            }
            self.last_events.push_back(event.into_owned());
        }
        if let Some((generation, reason)) = line.ended
            && let Some(row) = self.rows.get_mut(&generation)
        {
            row.session.state = State::Dead;
            row.session.reason = reason;
            row.session.unresponsive = None;
        }
    }

    /// Returns the events that come after `seq`, with numbers that only rise.
    fn events_after(&self, mut seq: u64) -> Vec<EventLine> {
        let mut events = Vec::new();
        for line in &self.last_events {
            if let Some(header) = Header::parse(line.as_bytes())
                && header.seq > seq
                && line.ends_with('\n')
            {
                seq = header.seq;
                events.push(EventLine { seq, line: line.clone().into() });
            }
        }
        events
    }
}
