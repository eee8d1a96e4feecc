//! Asks the monitor for all that the screen shows, on a thread of its own.
//!
//! Events tell of a death at once. But no event tells of a new status, a waiter or a tree's memory, so the
//! listings are also read again every second, and whenever an event comes. On a large host they are read
//! less often, in proportion to the time that they take.

use std::{
    io,
    sync::{Arc, mpsc::Sender},
    time::{Duration, Instant},
};

use presenced_api::{
    Envelope, Event, Filter, Processes,
    reply::{Claim, Listing},
    request::{Position, ProcessQuery},
};
use presenced_client::{Client, Cursor, Error, SessionKey};
use presenced_commands::{
    Failure,
    kill_orphans::{self, Targets},
    narrate, why,
};
use tokio::{
    runtime::{Builder, Handle},
    signal::unix::{SignalKind, signal},
    sync::Notify,
    time::{sleep, timeout},
};

use crate::Message;

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
/// The pause after a listing is at least this many times as long as that took, to spare the monitor.
const BUSY_PAUSE_FACTOR: u32 = 4;
/// If no event comes, the pause is this many times as long.
const QUIET_PAUSE_FACTOR: u32 = 20;
/// The screen says that it is out of date if a listing takes longer than this.
const SLOW_REPLY: Duration = Duration::from_secs(3);

pub enum Update {
    Sessions {
        listing: Listing,
        claims: Vec<Claim>,
    },
    /// This is `None` if they could not be listed.
    Processes(Option<Processes>),
    /// The monitor gives no answer, for this reason.
    Unreachable(String),
    /// The events that follow begin at the start of the log, which may be a new one.
    LogRestarted,
    Event(Box<Envelope>),
    /// The story of the session with this generation, or why there is none.
    Story(u64, Result<why::Answer, Error>),
    /// The `kill-orphans` with this number has finished. After a dry run, it has `targets`.
    KillOutput {
        number: u64,
        lines: Vec<String>,
        targets: Targets,
    },
}

#[derive(Clone)]
pub struct Feed {
    client: Client,
    sender: Sender<Message>,
    runtime: Handle,
    sessions_changed: Arc<Notify>,
    processes_changed: Arc<Notify>,
}

impl Feed {
    pub fn start(client: Client, sender: Sender<Message>) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let feed = Self {
            client,
            sender,
            runtime: runtime.handle().clone(),
            sessions_changed: Arc::default(),
            processes_changed: Arc::default(),
        };
        feed.quit_on_signals()?;
        runtime.spawn(feed.clone().read_sessions());
        runtime.spawn(feed.clone().read_processes());
        runtime.spawn(feed.clone().read_events());
        std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
        Ok(feed)
    }

    /// These signals would otherwise end the program with the terminal still in raw mode.
    fn quit_on_signals(&self) -> io::Result<()> {
        let _inside = self.runtime.enter();
        for kind in [
            SignalKind::terminate(),
            SignalKind::interrupt(),
            SignalKind::hangup(),
            SignalKind::quit(),
        ] {
            let mut signals = signal(kind)?;
            let sender = self.sender.clone();
            self.runtime.spawn(async move {
                signals.recv().await;
                sender.send(Message::Quit).ok()
            });
        }
        Ok(())
    }

    /// Asks how a session ended. The answer comes as an [`Update::Story`].
    pub fn ask_why(&self, key: SessionKey) {
        let feed = self.clone();
        self.runtime.spawn(async move {
            let answer = why::ask(&feed.client, &key).await;
            feed.send(Update::Story(key.generation.unwrap_or_default(), answer));
        });
    }

    /// Runs `kill-orphans`. Its output comes as an [`Update::KillOutput`] with `number`.
    pub fn kill_orphans(&self, number: u64, args: kill_orphans::Args) {
        let feed = self.clone();
        self.runtime.spawn(async move {
            let mut lines = Vec::new();
            let mut targets = Targets::default();
            match kill_orphans::kill(&feed.client, args, &mut |line| lines.push(line)).await {
                Ok((_, found)) => targets = found,
                Err(Failure(_, error)) => lines.push(narrate::text(format!("{error:#}"))),
            }
            feed.send(Update::KillOutput { number, lines, targets });
            feed.processes_changed.notify_one();
        });
    }

    fn send(&self, update: Update) {
        // This fails only while the program exits.
        let _ = self.sender.send(Message::Update(update));
    }

    async fn read_sessions(self) {
        loop {
            let began = Instant::now();
            let mut listings = std::pin::pin!(self.list_sessions_and_claims());
            let result = match timeout(SLOW_REPLY, &mut listings).await {
                Ok(result) => result,
                Err(_) => {
                    self.send(Update::Unreachable("the monitor has not answered yet".to_owned()));
                    listings.await
                }
            };
            match result {
                Ok(update) => {
                    self.send(update);
                    pause(began.elapsed(), &self.sessions_changed).await;
                }
                Err(error) => {
                    self.send(Update::Unreachable(error.to_string()));
                    pause(Duration::ZERO, &self.sessions_changed).await;
                }
            }
        }
    }

    async fn list_sessions_and_claims(&self) -> Result<Update, Error> {
        let listing = self.client.list(None, None).await?.value;
        let claims = match self.client.claims().await {
            Ok(reply) => reply.value.claims,
            // A monitor of an earlier release has no such listing.
            Err(error) if error.has_code("unknown-route") => Vec::new(),
            Err(error) => return Err(error),
        };
        Ok(Update::Sessions { listing, claims })
    }

    async fn read_processes(self) {
        loop {
            let began = Instant::now();
            let listing = self.client.processes(&ProcessQuery::default()).await.ok();
            let took = if listing.is_some() { began.elapsed() } else { Duration::ZERO };
            self.send(Update::Processes(listing.map(|reply| reply.value)));
            pause(took, &self.processes_changed).await;
        }
    }

    async fn read_events(self) {
        loop {
            // This returns if the monitor is not there yet, or if events were lost.
            let _ = self.read_log_and_follow().await;
            sleep(REFRESH_INTERVAL).await;
        }
    }

    async fn read_log_and_follow(&self) -> Result<(), Error> {
        let status = self.client.status().await?;
        let now = Cursor { seq: status.value.seq, log: status.log };
        let endings =
            Filter { r#type: Some("dead,withdrawn,exited".to_owned()), ..Filter::default() };
        let mut past =
            self.client.events(Position { since: Some(0), follow: false }, &endings).await?;
        self.send(Update::LogRestarted);
        while let Some(line) = past.next_line().await? {
            if let Ok(envelope) = Envelope::parse(&line)
                && envelope.seq <= now.seq
            {
                self.send(Update::Event(Box::new(envelope)));
            }
        }

        let mut events = self.client.follow(Some(now), Filter::default()).await?;
        loop {
            let envelope = events.next().await?;
            // The removal of a file changes nothing on the screen.
            if !matches!(envelope.event, Event::Removed { .. } | Event::Kept { .. }) {
                self.send(Update::Event(Box::new(envelope)));
                self.sessions_changed.notify_one();
                self.processes_changed.notify_one();
            }
        }
    }
}

/// Waits until a listing that has taken this long is to be read again.
async fn pause(took: Duration, changed: &Notify) {
    let shortest = (took * BUSY_PAUSE_FACTOR).max(SHORTEST_PAUSE);
    let longest = (took * QUIET_PAUSE_FACTOR).max(REFRESH_INTERVAL);
    sleep(shortest).await;
    let _ = timeout(longest - shortest, changed.notified()).await;
}
