//! `events.jsonl` and the files that it rotates into.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use presenced_api::Header;

use super::files;
use crate::sys::dir::is_named;

/// The current file and three older ones share the size limit.
const FILES: u64 = 4;
/// Longer than any event.
const CHUNK: usize = 128 << 10;
/// Enough of an event to include its `seq`.
const OPENING: usize = 40;

/// One file of the log. It stays readable after it is rotated away.
#[derive(Clone)]
struct Segment {
    file: Arc<File>,
    length: u64,
    first_seq: Option<u64>,
    /// Its first bytes, which tell it from what is written after a truncation.
    opening: Vec<u8>,
    /// The number in its name, or 0 for the current file.
    age: u64,
}

impl Segment {
    fn new(file: File, age: u64) -> Self {
        Self { file: Arc::new(file), length: 0, first_seq: None, opening: Vec::new(), age }
    }

    /// Leaves out a torn last line. Also returns the last event's number.
    fn read(file: File, path: &Path, age: u64) -> Result<(Self, Option<u64>)> {
        let mut segment = Self { length: file.metadata()?.len(), ..Self::new(file, age) };
        let (mut start, mut tail) = (segment.length, Vec::new());
        while start > 0 && tail.iter().filter(|byte| **byte == b'\n').count() < 2 {
            let end = start;
            start = end.saturating_sub(CHUNK.max(tail.len()) as u64);
            tail.splice(..0, segment.bytes(start, end)?);
        }
        segment.length = start + whole_lines(&tail).len() as u64;
        let head = segment.bytes(0, segment.length.min(CHUNK as u64))?;
        let lines = |bytes| whole_lines(bytes).split(|byte: &u8| *byte == b'\n');
        for line in lines(&head).take(1).chain(lines(&tail).rev().take(2)) {
            files::check_format(line, path)?;
        }
        segment.first_seq = lines(&head).find_map(Header::parse).map(|event| event.seq);
        let last = lines(&tail).rev().find_map(Header::parse).map(|event| event.seq);
        files::check_seq(last.unwrap_or(0), "seq", path)?;
        segment.opening = head[..head.len().min(OPENING)].to_vec();
        Ok((segment, last))
    }

    fn is_uncut(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.len() >= self.length)
            && self.bytes(0, self.opening.len() as u64).is_ok_and(|bytes| bytes == self.opening)
    }

    fn bytes(&self, start: u64, end: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (end - start) as usize];
        self.file.read_exact_at(&mut bytes, start).map(|()| bytes)
    }
}

fn whole_lines(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1)]
}

pub struct Log {
    dir: PathBuf,
    /// Oldest first.
    segments: VecDeque<Segment>,
    /// Whether the last segment is `events.jsonl`, open for writing.
    writing: bool,
    pub last_seq: u64,
}

impl Log {
    /// Reads only, so it serves for a stopped monitor's log too.
    pub fn open(dir: &Path) -> Result<Self> {
        let mut log =
            Self { dir: dir.to_owned(), segments: VecDeque::new(), writing: false, last_seq: 0 };
        for age in (0..FILES).rev() {
            let path = log.path(age);
            let file = match File::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                opened => opened.with_context(|| format!("cannot read {}", path.display()))?,
            };
            let (segment, last) = Segment::read(file, &path, age)?;
            log.segments.push_back(segment);
            log.last_seq = last.unwrap_or(log.last_seq);
        }
        Ok(log)
    }

    fn path(&self, age: u64) -> PathBuf {
        self.dir.join(if age == 0 {
            "events.jsonl".to_owned()
        } else {
            format!("events.jsonl.{age}")
        })
    }

    pub fn is_absent(&self) -> bool {
        self.segments.is_empty()
    }

    pub fn first_seq(&self) -> Option<u64> {
        self.segments.iter().find_map(|segment| segment.first_seq)
    }

    pub fn append(&mut self, seq: u64, line: &str, size_limit: u64) -> io::Result<()> {
        let length = self.current()?.length;
        if length > 0 && length + line.len() as u64 > size_limit / FILES {
            self.rotate()?;
        }
        let segment = self.current()?;
        files::append(&segment.file, &mut segment.length, line)?;
        segment.first_seq.get_or_insert(seq);
        if segment.opening.is_empty() {
            segment.opening = line.bytes().take(OPENING).collect();
        }
        self.last_seq = seq;
        Ok(())
    }

    fn current(&mut self) -> io::Result<&mut Segment> {
        if !self.writing {
            let file = files::open_for_appending(&self.path(0))?;
            match self.segments.back_mut().filter(|segment| segment.age == 0) {
                Some(segment) => {
                    files::cut_back(&file, segment.length)?;
                    segment.file = file.into();
                }
                None => self.segments.push_back(Segment::new(file, 0)),
            }
            self.writing = true;
        }
        Ok(self.segments.back_mut().expect("a segment was just opened"))
    }

    fn rotate(&mut self) -> io::Result<()> {
        for age in (1..FILES).rev() {
            match fs::rename(self.path(age - 1), self.path(age)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        self.writing = false;
        self.segments.iter_mut().for_each(|segment| segment.age += 1);
        self.segments.retain(|segment| segment.age < FILES);
        Ok(())
    }

    /// False once another program has truncated, moved or deleted one of the files.
    pub fn is_whole(&self) -> bool {
        self.segments.iter().all(|s| is_named(&s.file, &self.path(s.age)) && s.is_uncut())
    }

    /// Writes the files out again, into a directory that has lost them. They are still open.
    pub fn copy_back(&mut self) -> io::Result<()> {
        self.writing = false;
        for index in 0..self.segments.len() {
            let segment = self.segments[index].clone();
            let mut options = File::options();
            options.read(true).write(true).create_new(true).mode(0o600);
            let copy = options.open(self.path(segment.age))?;
            for start in (0..segment.length).step_by(CHUNK) {
                let end = segment.length.min(start + CHUNK as u64);
                copy.write_all_at(&segment.bytes(start, end)?, start)?;
            }
            self.segments[index].file = copy.into();
        }
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.segments.back().map_or(Ok(()), |segment| segment.file.sync_data())
    }

    /// What is stored now, from the file that has the event after `since`.
    pub fn history(&self, since: u64) -> History {
        let starts_in_time = |segment: &Segment| {
            segment.first_seq.is_some_and(|first| first <= since.saturating_add(1))
        };
        let first = self.segments.iter().rposition(starts_in_time).unwrap_or(0);
        History { segments: self.segments.range(first..).cloned().collect(), offset: 0 }
    }
}

/// Yields the stored lines, a batch of whole ones at a time.
#[derive(Default)]
pub struct History {
    segments: VecDeque<Segment>,
    offset: u64,
}

impl Iterator for History {
    type Item = io::Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.offset >= self.segments.front()?.length {
            self.segments.pop_front();
            self.offset = 0;
        }
        let segment = &self.segments[0];
        let batch = segment.bytes(self.offset, segment.length.min(self.offset + CHUNK as u64));
        if !segment.is_uncut() {
            return Some(Err(io::Error::other("the log was truncated while it was read")));
        }
        Some(batch.map(|mut bytes| {
            let whole = whole_lines(&bytes).len();
            // Damage with no newline in it is stepped over.
            self.offset += if whole == 0 { bytes.len() } else { whole } as u64;
            bytes.truncate(whole);
            bytes
        }))
    }
}
