//! Takes over the terminal, reads its keys, and gives it back as it was.

use std::{io, mem::ManuallyDrop, sync::mpsc::Sender};

use ratatui::{
    DefaultTerminal, Frame,
    crossterm::event::{self, Event},
};
use rustix::process::{Signal, getpid, kill_process};

use crate::Message;

/// The terminal is restored when this is dropped.
///
/// ratatui's own terminal is never dropped, because that panics if the terminal has been hung up.
pub struct Terminal(ManuallyDrop<DefaultTerminal>);

impl Terminal {
    pub fn enter() -> io::Result<Self> {
        Ok(Self(ManuallyDrop::new(ratatui::try_init()?)))
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.0.draw(draw).map(drop)
    }

    /// Does what Ctrl-Z does outside raw mode, and returns once the shell has continued this process.
    pub fn suspend(&mut self) -> io::Result<()> {
        self.restore();
        kill_process(getpid(), Signal::TSTP)?;
        self.0 = ManuallyDrop::new(ratatui::try_init()?);
        Ok(())
    }

    /// Errors are ignored, since they mean that there is no terminal left to restore.
    fn restore(&mut self) {
        let _ = self.0.show_cursor();
        let _ = ratatui::try_restore();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.restore();
    }
}

/// Starts the thread that passes on keys and changes of size.
pub fn forward_input(sender: Sender<Message>) {
    std::thread::spawn(move || {
        loop {
            let message = match event::read() {
                Ok(Event::Key(key)) => Message::Key(key),
                Ok(Event::Resize(..)) => Message::Resized,
                Ok(_) => continue,
                Err(_) => Message::Quit,
            };
            if sender.send(message).is_err() {
                return;
            }
        }
    });
}
