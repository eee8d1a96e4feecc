//! What the user is looking at, and what each key does to that.

use presenced_api::Envelope;
use presenced_client::SessionKey;
use presenced_commands::kill_orphans::{Args, Targets};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::{
    feed::{Feed, Update},
    host::Host,
    panes::{Item, ItemId, PANES, Pane},
    session_page::SessionPage,
};

/// What the main loop is to do after a key.
pub enum Next {
    Draw,
    Suspend,
    Quit,
}

pub struct App {
    feed: Feed,
    pub host: Host,
    pub focus: Pane,
    /// There is one for each of `PANES`.
    pub selections: [Selection; 4],
    pub filter: String,
    pub is_typing_filter: bool,
    /// If this is set, it is shown in place of the lists.
    pub page: Option<SessionPage>,
    /// If this is set, it is shown on top, and gets the keys.
    pub kill: Option<KillDialog>,
    /// How many rows Page Up and Page Down move. It is set when the screen is drawn.
    pub page_height: usize,
    kills_begun: u64,
}

/// The selected item of one list, and the part of the list that is on the screen.
#[derive(Default)]
pub struct Selection {
    pub index: usize,
    pub first_visible: usize,
    /// The item that the selection follows. Until the user picks one, the first row is selected.
    item: Option<ItemId>,
    /// The session of the item that was last drawn as selected. Keys act on what the user has seen.
    pub drawn_session: Option<SessionKey>,
}

pub struct KillDialog {
    /// Each dialog has a number, so that late output for one that has been closed is ignored.
    number: u64,
    pub key: SessionKey,
    pub stage: KillStage,
    /// The output of `kill-orphans`, or of its dry run.
    pub lines: Vec<String>,
}

pub enum KillStage {
    Listing,
    /// The user is asked whether to kill these processes.
    Confirming(Targets),
    Killing,
    Done,
}

impl Selection {
    /// Finds the selected item again in a list that may have changed.
    pub fn follow(&mut self, items: &[Item]) {
        let is_selected = |item: &Item| Some(item.id()) == self.item;
        if !items.get(self.index).is_some_and(is_selected) {
            let nearest = self.index.min(items.len().saturating_sub(1));
            self.index = items.iter().position(is_selected).unwrap_or(nearest);
        }
    }

    /// Scrolls just enough to keep the selected item visible, in `height` rows of a list of this `length`.
    pub fn scroll(&mut self, length: usize, height: usize) {
        let lowest = (self.index + 1).saturating_sub(height.max(1));
        self.first_visible = self.first_visible.clamp(lowest, self.index);
        self.first_visible = self.first_visible.min(length.saturating_sub(height));
    }
}

impl App {
    pub fn new(feed: Feed) -> Self {
        Self {
            feed,
            host: Host::default(),
            focus: Pane::Agents,
            selections: Default::default(),
            filter: String::new(),
            is_typing_filter: false,
            page: None,
            kill: None,
            page_height: 1,
            kills_begun: 0,
        }
    }

    pub fn handle_update(&mut self, update: Update) {
        match update {
            Update::Sessions { listing, claims } => self.host.handle_sessions(listing, claims),
            Update::Processes(listing) => self.host.handle_processes(listing),
            Update::Unreachable(problem) => self.host.problem = Some(problem),
            Update::LogRestarted => self.host.forget_events(),
            Update::Event(envelope) => self.handle_event(&envelope),
            Update::Story(generation, story) => {
                if let Some(page) = &mut self.page
                    && page.generation() == generation
                {
                    page.story = Some(story);
                }
            }
            Update::KillOutput { number, lines, targets } => {
                self.handle_kill_output(number, lines, targets)
            }
        }
    }

    fn handle_event(&mut self, envelope: &Envelope) {
        self.host.handle_event(envelope);
        if let (Some(page), Some(about)) = (&self.page, &envelope.about)
            && about.generation == page.key.generation
        {
            self.feed.ask_why(page.key.clone());
        }
    }

    fn handle_kill_output(&mut self, number: u64, lines: Vec<String>, targets: Targets) {
        let Some(dialog) = self.kill.as_mut().filter(|dialog| dialog.number == number) else {
            return;
        };
        dialog.stage =
            if targets.count() > 0 { KillStage::Confirming(targets) } else { KillStage::Done };
        dialog.lines = lines;
        // The story says how many orphans still run.
        if let Some(page) = &self.page {
            self.feed.ask_why(page.key.clone());
        }
    }

    pub fn handle_key(&mut self, key: KeyEvent) -> Next {
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return match key.code {
                KeyCode::Char('c') => Next::Quit,
                KeyCode::Char('z') => Next::Suspend,
                _ => Next::Draw,
            };
        }
        if self.kill.is_some() {
            self.key_in_kill_dialog(key.code);
        } else if self.is_typing_filter {
            self.key_in_filter(key.code);
        } else if key.code == KeyCode::Char('q') {
            return Next::Quit;
        } else if self.page.is_some() {
            self.key_on_page(key.code);
        } else {
            self.key_in_lists(key.code);
        }
        Next::Draw
    }

    /// Only `y` kills, and only once the processes have been shown. Any other key closes the dialog.
    fn key_in_kill_dialog(&mut self, key: KeyCode) {
        let Some(dialog) = &mut self.kill else { return };
        match &dialog.stage {
            KillStage::Confirming(targets) if matches!(key, KeyCode::Char('y' | 'Y')) => {
                self.feed
                    .kill_orphans(dialog.number, Args::confirmed_for(&dialog.key, targets.clone()));
                dialog.stage = KillStage::Killing;
            }
            KillStage::Killing => {}
            _ => self.kill = None,
        }
    }

    fn key_in_filter(&mut self, key: KeyCode) {
        match key {
            KeyCode::Char(letter) => self.filter.push(letter),
            KeyCode::Backspace => {
                self.filter.pop();
            }
            KeyCode::Enter => self.is_typing_filter = false,
            KeyCode::Esc => {
                self.filter.clear();
                self.is_typing_filter = false;
            }
            _ => {}
        }
    }

    fn key_on_page(&mut self, key: KeyCode) {
        let Some(page) = &mut self.page else { return };
        match key {
            KeyCode::Esc | KeyCode::Backspace | KeyCode::Left => self.page = None,
            KeyCode::Char('k') => {
                let session = page.key.clone();
                self.begin_kill(session);
            }
            _ => {
                let length = self.host.usage.tree(page.generation()).len();
                let last = length.saturating_sub(self.page_height);
                page.first_visible = moved(page.first_visible, key, self.page_height, last);
            }
        }
    }

    fn key_in_lists(&mut self, key: KeyCode) {
        let pane = self.focus as usize;
        let session = self.selections[pane].drawn_session.clone();
        match (key, session) {
            (KeyCode::Tab, _) => self.focus = PANES[(pane + 1) % PANES.len()],
            (KeyCode::BackTab, _) => self.focus = PANES[(pane + PANES.len() - 1) % PANES.len()],
            (KeyCode::Char('/'), _) => {
                self.focus = Pane::Agents;
                self.is_typing_filter = true;
            }
            (KeyCode::Esc, _) => self.filter.clear(),
            (KeyCode::Enter | KeyCode::Right, Some(session)) => {
                self.feed.ask_why(session.clone());
                self.page = Some(SessionPage::new(session));
            }
            (KeyCode::Char('k'), Some(session)) => self.begin_kill(session),
            _ => {
                let items = self.focus.items(&self.host, &self.filter);
                let selection = &mut self.selections[pane];
                selection.follow(&items);
                let last = items.len().saturating_sub(1);
                selection.index = moved(selection.index, key, self.page_height, last);
                selection.item = items.get(selection.index).map(|item| item.id());
            }
        }
    }

    fn begin_kill(&mut self, key: SessionKey) {
        self.kills_begun += 1;
        let number = self.kills_begun;
        self.feed.kill_orphans(number, Args::dry_run_for(&key));
        self.kill = Some(KillDialog { number, key, stage: KillStage::Listing, lines: Vec::new() });
    }
}

/// Returns the row that a key leads to from `row`, among those from 0 to `last`.
fn moved(row: usize, key: KeyCode, page_height: usize, last: usize) -> usize {
    let target = match key {
        KeyCode::Up => row.saturating_sub(1),
        KeyCode::Down => row + 1,
        KeyCode::PageUp => row.saturating_sub(page_height),
        KeyCode::PageDown => row + page_height,
        KeyCode::Home => 0,
        KeyCode::End => last,
        _ => row,
    };
    target.min(last)
}
