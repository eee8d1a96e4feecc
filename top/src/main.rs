//! `presenced-top`, one live screen of a host's agents, claims, deaths and orphans.
//!
//! The main thread only takes messages and draws, so a slow or absent monitor never holds up a key.
//! `feed.rs` asks the monitor on another thread, `host.rs` keeps what it has said, `app.rs` acts on the
//! keys, and `draw.rs` draws.

mod app;
mod args;
mod deaths;
mod draw;
mod feed;
mod host;
mod panes;
mod session_page;
mod table;
mod terminal;
mod usage;

use std::{
    io::{IsTerminal, Write, stderr, stdin, stdout},
    process::ExitCode,
    sync::mpsc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use clap::Parser;
use presenced_client::Client;
use presenced_commands::Exit;
use ratatui::crossterm::event::KeyEvent;

use crate::{
    app::{App, Next},
    args::Args,
    feed::{Feed, Update},
    terminal::Terminal,
};

/// The screen is drawn at least this often, so that the ages on it go on.
const REDRAW_INTERVAL: Duration = Duration::from_secs(1);
/// News from the monitor is gathered for this long, so that a burst of it is drawn once.
const REDRAW_DELAY: Duration = Duration::from_millis(30);

/// What the other threads tell the main one.
enum Message {
    Update(Update),
    Key(KeyEvent),
    Resized,
    Quit,
}

fn main() -> ExitCode {
    let args = Args::parse();
    if !stdin().is_terminal() || !stdout().is_terminal() {
        eprintln!(
            "presenced-top: this needs a terminal. `presenced list` prints the sessions once"
        );
        return ExitCode::from(Exit::Usage as u8);
    }
    // A panic in any thread ends the program. ratatui adds a hook before this one, to restore the terminal.
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        std::process::abort();
    }));
    match run(args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // The terminal may have gone, which must not turn this into a panic.
            let _ = writeln!(stderr(), "presenced-top: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: Args) -> Result<()> {
    let client = match args.socket {
        Some(socket) => Client::of_monitor(vec![socket]),
        None => Client::new(),
    };
    let (sender, messages) = mpsc::channel();
    let feed = Feed::start(client.for_user(args.uid), sender.clone()).context("cannot start")?;
    let mut app = App::new(feed);
    let mut terminal = Terminal::enter().context("cannot use the terminal")?;
    terminal::forward_input(sender);
    loop {
        terminal.draw(|frame| draw::draw(frame, &mut app)).context("cannot draw")?;

        let mut deadline = Instant::now() + REDRAW_INTERVAL;
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && let Ok(message) = messages.recv_timeout(left)
        {
            match message {
                Message::Update(update) => {
                    app.handle_update(update);
                    deadline = deadline.min(Instant::now() + REDRAW_DELAY);
                }
                Message::Key(key) => {
                    match app.handle_key(key) {
                        Next::Draw => {}
                        Next::Suspend => terminal.suspend().context("cannot use the terminal")?,
                        Next::Quit => return Ok(()),
                    }
                    break;
                }
                Message::Resized => break,
                Message::Quit => return Ok(()),
            }
        }
    }
}
