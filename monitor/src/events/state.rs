//! `sessions.jsonl`: a snapshot of the sessions, and each change since.
//!
//! A change is written here together with its event, before the event goes to the log. So a crash
//! between the two writes neither loses the event nor lets it happen twice. Room is reserved past
//! the file's end for a short line on each session's ending, so that a full disk does not either.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, BufWriter, ErrorKind, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use presenced_api::{Header, State};
use rustix::{
    fs::{FallocateFlags, fallocate},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use super::{Row, event::FORMAT, files, table::Table};
use crate::sys::dir::is_named;

/// More than a line with `ended` takes.
const ENDING_BYTES: u64 = 64;
/// Less than a line with a row takes.
const ROW_BYTES: u64 = 512;
/// Room is reserved in steps of this much.
const STRIDE: u64 = 16 << 10;
/// How far the file may grow past twice what it has to hold.
const SLACK: u64 = 4 << 20;

#[derive(Default, Serialize, Deserialize)]
struct StateLine<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    v: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    row: Option<Cow<'a, Row>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    event: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lineage: Option<(u64, u64)>,
    /// A generation, and the reason that it ended for.
    #[serde(skip_serializing_if = "Option::is_none")]
    ended: Option<(u64, Option<Cow<'static, str>>)>,
}

impl<'a> StateLine<'a> {
    fn of(row: &'a Row) -> Self {
        Self { row: Some(Cow::Borrowed(row)), ..Self::default() }
    }

    fn line(&self) -> io::Result<String> {
        Ok(serde_json::to_string(self)? + "\n")
    }
}

/// One version of the file.
pub struct Sheet {
    file: File,
    length: u64,
    /// Where the reserved room ends.
    room: u64,
    /// Its length when it was a snapshot.
    floor: u64,
    /// It knows no later session.
    last_generation: u64,
}

impl Sheet {
    /// Makes room for `bytes`, and beyond those for the endings of `sessions`.
    fn reserve(&mut self, bytes: usize, sessions: usize) -> io::Result<()> {
        let needed = bytes as u64 + sessions as u64 * ENDING_BYTES;
        if self.length + needed > self.room {
            let (start, end) = (self.room.max(self.length), self.length + needed + STRIDE);
            match fallocate(&self.file, FallocateFlags::KEEP_SIZE, start, end - start) {
                Ok(()) | Err(Errno::OPNOTSUPP) => self.room = end,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn append(&mut self, row: &Row, event: Option<&str>, sessions: usize) -> io::Result<()> {
        let line = StateLine { event: event.map(Cow::Borrowed), ..StateLine::of(row) }.line()?;
        self.reserve(line.len(), sessions)?;
        files::append(&self.file, &mut self.length, &line)?;
        self.last_generation = self.last_generation.max(row.session.generation);
        Ok(())
    }
}

pub struct StateFile {
    path: PathBuf,
    sheet: Option<Sheet>,
    /// It lacks a change, until a rewrite succeeds.
    pub is_behind: bool,
    /// While a rewrite is under way, the rows that have changed since its snapshot, by generation.
    changed: Option<BTreeMap<u64, Arc<Row>>>,
}

/// What a rewrite begins with.
pub struct Snapshot {
    draft: PathBuf,
    rows: Vec<Arc<Row>>,
    lineage: Vec<(u64, u64)>,
}

impl StateFile {
    /// Fills `table`, and returns the last event that was stored with a change.
    pub fn open(dir: &Path, table: &mut Table) -> Result<(Self, Option<(u64, String)>)> {
        let path = dir.join("sessions.jsonl");
        let unreadable = || format!("cannot read {}", path.display());
        let mut reader = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Ok((Self { path, sheet: None, is_behind: true, changed: None }, None));
            }
            opened => BufReader::new(opened.with_context(unreadable)?),
        };
        let (mut rows, mut last_event) = (BTreeMap::<u64, Row>::new(), None);
        let (mut line, mut count, mut length, mut damaged) = (Vec::new(), 0, 0, None);
        // A torn last line is what a crash leaves.
        while reader.read_until(b'\n', &mut line).with_context(unreadable)? > 0 {
            count += 1;
            if count == 1 {
                files::check_format(&line, &path)?;
            }
            let is_whole = line.ends_with(b"\n");
            length += if is_whole { line.len() as u64 } else { 0 };
            match serde_json::from_slice(&std::mem::take(&mut line)) {
                Ok(StateLine { row, event, lineage, ended, .. }) => {
                    rows.extend(row.map(|row| (row.session.generation, row.into_owned())));
                    table.lineage.extend(lineage);
                    last_event = event.map(Cow::into_owned).or(last_event);
                    if let Some((generation, reason)) = ended
                        && let Some(Row { session, .. }) = rows.get_mut(&generation)
                    {
                        (session.state, session.reason) = (State::Dead, reason);
                        session.unresponsive = None;
                    }
                }
                Err(_) if is_whole => damaged = damaged.or(Some(count)),
                Err(_) => {}
            }
        }
        if let Some(line) = damaged {
            let copy = path.with_extension("damaged");
            fs::copy(&path, &copy).with_context(|| format!("cannot write {}", copy.display()))?;
            let (path, copy) = (path.display(), copy.display());
            log::warn!("line {line} of {path} is damaged; the file is copied to {copy}");
        }
        let last_generation = rows.last_key_value().map_or(0, |(generation, _)| *generation);
        let last_event =
            last_event.and_then(|line| Some((Header::parse(line.as_bytes())?.seq, line)));
        files::check_seq(last_generation, "generation", &path)?;
        files::check_seq(last_event.as_ref().map_or(0, |(seq, _)| *seq), "seq", &path)?;
        let mut rows: Vec<_> = rows.into_values().map(Arc::new).collect();
        rows.sort_by_key(|row| row.memory.finished);
        rows.into_iter().for_each(|row| table.put(row));
        // It takes endings even if there is no room for the rewrite that every start makes.
        let file = files::open_for_appending(&path).ok();
        let sheet = file.filter(|file| files::cut_back(file, length).is_ok());
        let sheet = sheet.map(|file| Sheet { file, length, room: 0, floor: 0, last_generation });
        Ok((Self { path, sheet, is_behind: true, changed: None }, last_event))
    }

    /// `sessions` is how many may yet end.
    pub fn append(
        &mut self,
        row: &Arc<Row>,
        event: Option<&str>,
        sessions: usize,
    ) -> io::Result<()> {
        if let Some(changed) = &mut self.changed {
            changed.insert(row.session.generation, row.clone());
        }
        let Some(sheet) = &mut self.sheet else { return Err(ErrorKind::NotFound.into()) };
        let appended = match self.is_behind {
            true => Err(ErrorKind::StorageFull.into()),
            false => sheet.append(row, event, sessions),
        };
        self.is_behind = appended.is_err();
        let Row { session, .. } = &**row;
        let is_ending = event.is_some() && session.state == State::Dead;
        if self.is_behind && is_ending && session.generation <= sheet.last_generation {
            let ended = Some((session.generation, session.reason.clone()));
            let line = StateLine { ended, ..StateLine::default() }.line()?;
            files::append(&sheet.file, &mut sheet.length, &line)?;
        }
        appended
    }

    /// Notices that another program has deleted, replaced or truncated the file.
    pub fn inspect(&mut self) {
        let is_ours = |Sheet { file, length, .. }: &Sheet| {
            is_named(file, &self.path) && file.metadata().is_ok_and(|file| file.len() == *length)
        };
        self.is_behind |= self.sheet.take_if(|sheet| !is_ours(sheet)).is_some();
    }

    /// Begins a rewrite, if the file is behind or mostly out of date.
    pub fn snapshot(&mut self, table: &Table) -> Option<Snapshot> {
        let is_bloated = |sheet: &Sheet| {
            sheet.length > 2 * sheet.floor.max(table.len() as u64 * ROW_BYTES) + SLACK
        };
        (self.is_behind || self.sheet.as_ref().is_some_and(is_bloated)).then(|| {
            self.changed = Some(BTreeMap::new());
            Snapshot {
                draft: self.path.with_extension("new"),
                rows: table.rows(None).cloned().collect(),
                lineage: table.lineage.iter().map(|(name, last)| (*name, *last)).collect(),
            }
        })
    }

    /// Ends a rewrite. Returns the old version, which takes a while to drop.
    pub fn replace(
        &mut self,
        draft: io::Result<Sheet>,
        table: &Table,
    ) -> io::Result<Option<Sheet>> {
        let (changed, path) =
            (self.changed.take().unwrap_or_default(), self.path.with_extension("new"));
        let finished = draft.and_then(|mut sheet| {
            changed.values().try_for_each(|row| sheet.append(row, None, 0))?;
            sheet.reserve(0, table.len())?;
            fs::rename(&path, &self.path).map(|()| sheet)
        });
        let sheet = finished.inspect_err(|_| drop(fs::remove_file(&path)))?;
        self.is_behind = false;
        Ok(self.sheet.replace(sheet))
    }

    pub fn sync(&self) -> io::Result<()> {
        self.sheet.as_ref().map_or(Ok(()), |sheet| sheet.file.sync_data())
    }
}

impl Snapshot {
    /// The slow part of a rewrite, which needs no lock.
    pub fn write(self) -> io::Result<Sheet> {
        let file = files::open_for_appending(&self.draft)?;
        files::cut_back(&file, 0)?;
        let header = StateLine { v: Some(FORMAT), ..StateLine::default() };
        let rows = self.rows.iter().map(|row| StateLine::of(row));
        let lineage = (self.lineage.iter())
            .map(|entry| StateLine { lineage: Some(*entry), ..StateLine::default() });
        let mut writer = BufWriter::with_capacity(64 << 10, file);
        for entry in [header].into_iter().chain(rows).chain(lineage) {
            writer.write_all(entry.line()?.as_bytes())?;
        }
        let file = writer.into_inner()?;
        file.sync_data()?;
        let length = file.metadata()?.len();
        let last_generation = self.rows.iter().map(|row| row.session.generation).max().unwrap_or(0);
        Ok(Sheet { file, length, room: 0, floor: length, last_generation })
    }
}
