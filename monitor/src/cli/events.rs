//! `presenced events`.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use http_body_util::BodyExt;
use hyper::{Method, Response, body::Incoming};
use jiff::{Timestamp, Zoned, civil, tz::TimeZone};

use super::{
    Completion, Exit, Failure,
    client::{ApiResponse, Client, RETRY, Route},
    narrate, usage,
};
use crate::{
    config::Period,
    events::{Filter, Header, log::Log},
};

#[derive(clap::Args)]
pub struct Args {
    /// Keep printing new events, across restarts of the monitor. Without --since, start now
    #[arg(long, short)]
    follow: bool,

    /// Start after this sequence number, this long ago (5m), or at this time (10:00, 2027-01-05T10:00:00Z)
    #[arg(long, value_name = "SEQ|TIME", value_parser = parse_since)]
    since: Option<Since>,

    #[command(flatten)]
    filter: Filter,

    /// As root, only this user's events
    #[arg(long)]
    uid: Option<u32>,

    /// Read the log in this state directory, with no monitor
    #[arg(long, value_name = "DIR", conflicts_with = "follow")]
    state_dir: Option<PathBuf>,

    /// Print the log's own JSON lines
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy)]
enum Since {
    Seq(u64),
    Time(Timestamp),
}

fn parse_since(text: &str) -> anyhow::Result<Since> {
    if let Ok(seq) = text.parse() {
        return Ok(Since::Seq(seq));
    }
    // To the parser of durations, 10:00:00 is ten hours.
    if let Some(Ok(Period(ago))) =
        (!text.contains(':')).then(|| text.trim_end_matches(" ago").parse())
    {
        return Ok(Since::Time(Timestamp::now().saturating_sub(ago)?));
    }
    if let Ok(time) = text.parse() {
        return Ok(Since::Time(time));
    }
    let today = |time: civil::Time| Zoned::now().date().to_datetime(time);
    let local = text.parse::<civil::DateTime>().or_else(|_| text.parse().map(today));
    let local = local
        .ok()
        .context("expected a sequence number, a duration such as 5m, or a time such as 10:00")?;
    Ok(Since::Time(local.to_zoned(TimeZone::system())?.timestamp()))
}

pub async fn run(client: &Client, args: Args) -> Completion {
    if let Some(message) = args.filter.unknown_type() {
        return Err(usage(anyhow!(message)));
    }
    let cursor = args.since.map(|since| if let Since::Seq(seq) = since { seq } else { 0 });
    let mut printer = Printer { args: &args, cursor, pending: Vec::new() };
    if let Some(dir) = &args.state_dir {
        return read_stored(dir, &mut printer);
    }
    let mut was_connected = false;
    loop {
        match printer.connect(client).await {
            Ok(response) => {
                let (is_retry, start) =
                    (std::mem::replace(&mut was_connected, true), printer.cursor);
                match printer.relay(response).await? {
                    _ if args.follow => {}
                    true => return Ok(Exit::Yes),
                    false if is_retry && printer.cursor == start => {
                        return Err(Failure(
                            Exit::CannotTell,
                            anyhow!("the monitor cannot read its log"),
                        ));
                    }
                    false => {}
                }
            }
            Err(Failure(Exit::CannotTell, _)) if was_connected && args.follow => {}
            Err(failure) => return Err(failure),
        }
        tokio::time::sleep(RETRY).await;
    }
}

fn read_stored(dir: &Path, printer: &mut Printer) -> Completion {
    let log = Log::open(dir)?;
    if log.is_absent() {
        return Err(usage(anyhow!("{} has no event log", dir.display())));
    }
    let since = printer.cursor.unwrap_or(0);
    if let Some(first) =
        log.first_seq().filter(|first| since != 0 && since < first.saturating_sub(1))
    {
        return Err(
            anyhow!("the events after {since} are not kept: the log starts at {first}").into()
        );
    }
    log.history(since).try_for_each(|batch| printer.print(&batch?))?;
    Ok(Exit::Yes)
}

struct Printer<'a> {
    args: &'a Args,
    /// Where a new connection takes up.
    cursor: Option<u64>,
    /// The start of a line whose end has not come yet.
    pending: Vec<u8>,
}

impl Printer<'_> {
    async fn connect(&mut self, client: &Client) -> Result<Response<Incoming>, Failure> {
        let Args { follow, filter, uid, .. } = self.args;
        let route = Route::new("/v1/events")
            .param("since", self.cursor.map(|seq| seq.to_string()))
            .param("follow", follow.then_some("true"))
            .param("registry", filter.registry.as_ref())
            .param("id", filter.id.as_ref())
            .param("type", filter.r#type.as_ref())
            .param("uid", uid.map(|uid| uid.to_string()));
        let response = client.send(Method::GET, &route, String::new()).await?;
        if !response.status().is_success() {
            return Err(ApiResponse::read(response).await?.failure());
        }
        self.cursor = response
            .headers()
            .get("presenced-since")
            .and_then(|seq| seq.to_str().ok()?.parse().ok());
        self.pending.clear();
        Ok(response)
    }

    /// Returns whether the stream came to its proper end.
    async fn relay(&mut self, mut response: Response<Incoming>) -> std::io::Result<bool> {
        while let Some(frame) = response.frame().await {
            let Ok(frame) = frame else { return Ok(false) };
            self.pending.extend(frame.data_ref().into_iter().flatten());
            let whole =
                self.pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            let lines: Vec<u8> = self.pending.drain(..whole).collect();
            self.print(&lines)?;
        }
        Ok(true)
    }

    fn print(&mut self, lines: &[u8]) -> std::io::Result<()> {
        let mut shown = Vec::new();
        for line in lines.split_inclusive(|byte| *byte == b'\n') {
            let Some(header) = Header::parse(line).filter(|header| Some(header.seq) > self.cursor)
            else {
                continue;
            };
            self.cursor = Some(header.seq);
            let event: serde_json::Value = serde_json::from_slice(line)?;
            let is_early = matches!(self.args.since, Some(Since::Time(since)) if narrate::time(&event["time"]) < Some(since));
            let is_others =
                self.args.uid.zip(header.uid).is_some_and(|(wanted, uid)| wanted != uid);
            match self.args.json {
                _ if is_early || is_others || !self.args.filter.admits(&header) => {}
                true => shown.extend(line),
                false => writeln!(shown, "{}", narrate::event(&event))?,
            }
        }
        anstream::stdout().write_all(&shown)
    }
}
