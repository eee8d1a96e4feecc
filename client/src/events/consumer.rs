//! What becomes of each event that is read: it is printed, counted, or given to a hook.

use std::{
    ffi::OsStr,
    io::Write,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use presenced_api::{Header, text::parse_own_json};

use super::{Args, cursor::Cursor, since::Since, summary::Summary};
use crate::{Failure, narrate};

pub struct Consumer<'a> {
    pub args: &'a Args,
    /// The last event that was read.
    pub position: Option<u64>,
    /// Earlier events are passed over.
    earliest: Option<Timestamp>,
    cursor: Option<Cursor>,
    summary: Summary,
}

impl<'a> Consumer<'a> {
    pub fn new(args: &'a Args) -> Result<Self, Failure> {
        let cursor = args.cursor.as_deref().map(Cursor::open).transpose()?;
        let stored = cursor.as_ref().and_then(|cursor| cursor.seq).map(Since::Seq);
        let (position, earliest) = match stored.or(args.since) {
            None => (None, None),
            Some(Since::Seq(seq)) => (Some(seq), None),
            Some(Since::Time(time)) => (Some(0), Some(time)),
        };
        Ok(Self { args, position, earliest, cursor, summary: Summary::default() })
    }

    /// The events to come are those after `seq`.
    pub fn begin_after(&mut self, seq: u64) -> Result<()> {
        self.position = Some(seq);
        self.move_cursor(Some(seq).filter(|_| self.earliest.is_none()))
    }

    /// For when the events after `position` are not kept. A hook that stopped here would never start again.
    pub fn skip_to_oldest(&mut self) {
        let seq = self.position.replace(0).unwrap_or(0);
        log::warn!(
            "events were lost: those after {seq} are no longer all kept. Going on from the oldest"
        );
    }

    pub fn consume(&mut self, lines: &[u8]) -> Result<()> {
        let (args, mut shown, mut done) = (self.args, Vec::new(), None);
        for line in lines.split_inclusive(|byte| *byte == b'\n') {
            let Some(header) = Header::parse(line).filter(|h| Some(h.seq) > self.position) else {
                continue;
            };
            let is_first = self.position.replace(header.seq) == Some(0);
            let event = parse_own_json(line)?;
            if self.earliest.is_some_and(|earliest| narrate::time(&event["time"]) < Some(earliest))
            {
                continue;
            }
            if is_first && header.seq > 1 && args.summary && self.earliest.is_some() {
                let time = narrate::text(&event["time"]);
                log::warn!("the counts may be short: the oldest event that is kept is from {time}");
            }
            if header.r#type == "gap" && (args.is_hook() || args.summary) {
                log::warn!("events were lost: {}", narrate::account(&event));
            }
            let is_others = args.uid.zip(header.uid).is_some_and(|(wanted, uid)| wanted != uid);
            match &args.exec {
                _ if is_others || !args.filter.admits(&header) => {}
                Some(command) => {
                    self.move_cursor(header.seq.checked_sub(1))?;
                    run_hook(command, line).with_context(|| format!("at event {}", header.seq))?;
                    self.move_cursor(self.position)?;
                }
                None if args.summary => self.summary.count(header, &event),
                None if args.json => shown.extend(line),
                None => writeln!(shown, "{}", narrate::event(&event))?,
            }
            done = self.position;
        }
        anstream::stdout().write_all(&shown)?;
        self.move_cursor(done)
    }

    pub fn finish(self) -> std::io::Result<()> {
        if self.args.summary { self.summary.print(self.args.json) } else { Ok(()) }
    }

    fn move_cursor(&mut self, seq: Option<u64>) -> Result<()> {
        self.cursor.as_mut().zip(seq).map_or(Ok(()), |(cursor, seq)| cursor.move_to(seq))
    }
}

/// The event goes in on standard input alone, so no shell ever reads it as code.
fn run_hook(command: &OsStr, event: &[u8]) -> Result<()> {
    let shell = Command::new("/bin/sh").arg("-c").arg(command).stdin(Stdio::piped()).spawn();
    let mut shell = shell.context("cannot run /bin/sh")?;
    // It need not read the event.
    let _ = shell.stdin.take().map(|mut input| input.write_all(event));
    let status = shell.wait()?;
    ensure!(status.success(), "the command failed ({status})");
    Ok(())
}
