//! `sessions.jsonl`: a snapshot of the sessions, and each change since.
//!
//! A change is written here together with its event, before the event goes to the log. So a crash
//! between the two writes neither loses the event nor lets it happen twice.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, BufWriter, ErrorKind, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Header, Row, event::FORMAT, files, table::Table};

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
}

impl StateLine<'_> {
    fn line(&self) -> io::Result<String> {
        Ok(serde_json::to_string(self)? + "\n")
    }
}

pub struct StateFile {
    path: PathBuf,
    /// `None` while the file is behind the table, until a rewrite succeeds.
    file: Option<File>,
    length: u64,
    entries: usize,
}

impl StateFile {
    /// Fills `table`, and returns the last event that was stored with a change.
    pub fn open(dir: &Path, table: &mut Table) -> Result<(Self, Option<(u64, String)>)> {
        let state = Self { path: dir.join("sessions.jsonl"), file: None, length: 0, entries: 0 };
        let unreadable = || format!("cannot read {}", state.path.display());
        let file = match File::open(&state.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok((state, None)),
            opened => opened.with_context(unreadable)?,
        };
        let (mut rows, mut last_event, mut damaged) = (BTreeMap::new(), None, Vec::new());
        let mut count = 0;
        for line in BufReader::new(file).split(b'\n') {
            let line = line.with_context(unreadable)?;
            count += 1;
            if count == 1 {
                files::check_format(&line, &state.path)?;
            }
            let Ok(StateLine { row, event, lineage, .. }) = serde_json::from_slice(&line) else {
                damaged.push(count);
                continue;
            };
            rows.extend(row.map(|row| (row.session.generation, Arc::new(row.into_owned()))));
            table.lineage.extend(lineage);
            last_event = event.map(Cow::into_owned).or(last_event);
        }
        // A torn last line is what a crash leaves. Anything else is worth keeping for a look.
        if let Some(line) = damaged.first().filter(|line| **line != count) {
            let copy = state.path.with_extension("damaged");
            fs::copy(&state.path, &copy)
                .with_context(|| format!("cannot write {}", copy.display()))?;
            log::warn!(
                "line {line} of {} is damaged; the file is copied to {}",
                state.path.display(),
                copy.display()
            );
        }
        let mut rows: Vec<_> = rows.into_values().collect();
        rows.sort_by_key(|row| row.memory.finished.map(|time| time.0));
        rows.into_iter().for_each(|row| table.put(row));
        let last_event =
            last_event.and_then(|line| Some((Header::parse(line.as_bytes())?.seq, line)));
        Ok((state, last_event))
    }

    pub fn is_current(&self) -> bool {
        self.file.is_some()
    }

    pub fn append(&mut self, row: &Row, event: Option<&str>) -> io::Result<()> {
        let file = self.file.take().ok_or(ErrorKind::StorageFull)?;
        let entry = StateLine {
            row: Some(Cow::Borrowed(row)),
            event: event.map(Cow::Borrowed),
            ..StateLine::default()
        };
        files::append(&file, &mut self.length, &entry.line()?)?;
        self.file = Some(file);
        self.entries += 1;
        Ok(())
    }

    /// Notes that a change was not appended.
    pub fn fall_behind(&mut self) {
        self.file = None;
    }

    pub fn is_bloated(&self, table: &Table) -> bool {
        self.entries > 4 * table.len() + 4096
    }

    pub fn rewrite(&mut self, table: &Table) -> io::Result<()> {
        let draft = self.path.with_extension("new");
        let written = write_snapshot(&draft, table)
            .and_then(|file| fs::rename(&draft, &self.path).map(|()| file));
        let file = written.inspect_err(|_| drop(fs::remove_file(&draft)))?;
        (self.length, self.entries) = (file.metadata()?.len(), table.len());
        self.file = Some(file);
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.as_ref().map_or(Ok(()), File::sync_data)
    }
}

fn write_snapshot(path: &Path, table: &Table) -> io::Result<File> {
    let file = files::open(path)?;
    file.set_len(0)?;
    let header = StateLine { v: Some(FORMAT), ..StateLine::default() };
    let rows =
        table.rows().map(|row| StateLine { row: Some(Cow::Borrowed(row)), ..StateLine::default() });
    let lineage = table
        .lineage
        .iter()
        .map(|(name, last)| StateLine { lineage: Some((*name, *last)), ..StateLine::default() });
    let mut writer = BufWriter::new(file);
    for entry in [header].into_iter().chain(rows).chain(lineage) {
        writer.write_all(entry.line()?.as_bytes())?;
    }
    let file = writer.into_inner()?;
    file.sync_data().map(|()| file)
}
