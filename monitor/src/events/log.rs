//! `events.jsonl` and the files that it rotates into.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};

use super::{Header, files};

/// The current file and three older ones share the size limit.
const FILES: u64 = 4;
/// Longer than any event.
const CHUNK: usize = 64 << 10;

/// One file of the log. It stays readable after it is rotated away.
#[derive(Clone)]
struct Segment {
    file: Arc<File>,
    length: u64,
    first_seq: Option<u64>,
}

impl Segment {
    /// Leaves out a torn last line. Also returns the last event's number.
    fn read(file: File, path: &Path) -> Result<(Self, Option<u64>)> {
        let mut segment =
            Self { length: file.metadata()?.len(), file: Arc::new(file), first_seq: None };
        let (mut start, mut tail) = (segment.length, Vec::new());
        while start > 0 && tail.iter().filter(|byte| **byte == b'\n').count() < 2 {
            let end = start;
            start = end.saturating_sub(CHUNK as u64);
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
        Ok((segment, last))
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
            let (segment, last) = Segment::read(file, &path)?;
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
        self.last_seq = seq;
        Ok(())
    }

    fn current(&mut self) -> io::Result<&mut Segment> {
        if !self.writing {
            let existed = self.path(0).exists();
            let file = Arc::new(files::open(&self.path(0))?);
            match self.segments.back_mut().filter(|_| existed) {
                Some(segment) => {
                    file.set_len(segment.length)?;
                    segment.file = file;
                }
                None => self.segments.push_back(Segment { file, length: 0, first_seq: None }),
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
        self.segments.drain(..self.segments.len().saturating_sub(FILES as usize - 1));
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.segments.back().map_or(Ok(()), |segment| segment.file.sync_data())
    }

    /// What is stored now, from the file that has the event after `since`.
    pub fn history(&self, since: u64) -> History {
        let starts_in_time =
            |segment: &Segment| segment.first_seq.is_some_and(|first| first <= since + 1);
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
        Some(batch.map(|mut bytes| {
            let whole = whole_lines(&bytes).len();
            // Damage with no newline in it is stepped over.
            self.offset += if whole == 0 { bytes.len() } else { whole } as u64;
            bytes.truncate(whole);
            bytes
        }))
    }
}
