//! Lays out the screen: a line of totals, the four lists or one session's page, and a line of keys.

use presenced_commands::narrate::{self, text};
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::Style,
    text::Line,
    widgets::{Block, Borders, Clear, Padding, Paragraph, Wrap},
};

use crate::{
    app::{App, KillDialog, KillStage},
    host::Host,
    panes::{Item, PANES, Pane},
    session_page::{self, SessionPage},
    table::{self, Tone},
};

/// The list that has the focus gets this many rows for each row of another list.
const FOCUS_SHARE: usize = 3;
/// The reason why the monitor cannot be reached may take this many lines.
const PROBLEM_HEIGHT: u16 = 3;

pub fn draw(frame: &mut Frame, app: &mut App) {
    let area = frame.area();
    let top_lines = top_lines(&app.host);
    let top_height = height_of(&top_lines, area.width).min(1 + PROBLEM_HEIGHT);
    let [top, middle, bottom] = Layout::vertical([
        Constraint::Length(top_height),
        Constraint::Fill(1),
        Constraint::Length(1),
    ])
    .areas(area);
    frame.render_widget(Paragraph::new(top_lines).wrap(Wrap { trim: false }), top);
    match &mut app.page {
        Some(page) => app.page_height = draw_page(frame, middle, page, &app.host),
        None => draw_lists(frame, middle, app),
    }
    frame.render_widget(Line::from(keys(app)), bottom);
    if let Some(dialog) = &app.kill {
        draw_kill_dialog(frame, middle, dialog);
    }
}

fn top_lines(host: &Host) -> Vec<Line<'static>> {
    if let Some(problem) = &host.problem {
        let warning = "presenced  OUT OF DATE: waiting for the monitor";
        return vec![
            Line::styled(warning, Tone::Bad.style().bold()),
            Line::styled(text(problem), Tone::Bad.style()),
        ];
    }
    let mut living = 0;
    let mut orphaned = 0;
    for listed in host.usage.processes() {
        let total = if listed.process.orphan { &mut orphaned } else { &mut living };
        *total += listed.process.rss_bytes.unwrap_or(0);
    }
    let mut line = format!("presenced  {} in agents' trees", narrate::bytes(living));
    if orphaned > 0 {
        line += &format!(", {} in orphans", narrate::bytes(orphaned));
    }
    if host.may_lack_processes {
        line += " (some may be missing)";
    }
    vec![Line::styled(line, Style::new().bold())]
}

fn keys(app: &App) -> String {
    if let Some(dialog) = &app.kill {
        match dialog.stage {
            KillStage::Listing => "Esc cancel",
            KillStage::Confirming(_) => "y kill them   any other key: leave them",
            KillStage::Killing => "",
            KillStage::Done => "any key: close",
        }
        .to_owned()
    } else if app.is_typing_filter {
        format!("filter: {}_   Enter keep   Esc clear", text(&app.filter))
    } else if app.page.is_some() {
        "↑↓ scroll   k kill orphans   Esc back   q quit".to_owned()
    } else {
        "↑↓ move   Tab next list   Enter open   k kill orphans   / filter   q quit".to_owned()
    }
}

fn draw_lists(frame: &mut Frame, area: Rect, app: &mut App) {
    let host = &app.host;
    let lists = PANES.map(|pane| pane.items(host, &app.filter));
    let lengths = lists.each_ref().map(Vec::len);
    let heights = share_rows(lengths, app.focus, area.height.into());
    // The agents get what is left over, so that the other lists stay at the bottom.
    let mut constraints = [Constraint::Fill(1); 4];
    for index in 1..PANES.len() {
        constraints[index] =
            Constraint::Length((header_height(lengths[index]) + heights[index]) as u16);
    }
    let areas: [Rect; 4] = Layout::vertical(constraints).areas(area);
    let agents = host.agents_of_claimants();

    for (index, pane) in PANES.into_iter().enumerate() {
        let items = &lists[index];
        let height = heights[index];
        let selection = &mut app.selections[index];
        selection.follow(items);
        selection.scroll(items.len(), height);
        let first = selection.first_visible;
        let visible: Vec<Item> = items.iter().skip(first).take(height).copied().collect();

        let mut title = format!("{} ({})", pane.title(), items.len());
        if pane == Pane::Agents && !app.filter.is_empty() {
            title += &format!(" with \"{}\"", text(&app.filter));
        }
        let mut selected = None;
        if pane == app.focus {
            selected = Some(selection.index - first);
            selection.drawn_session = items.get(selection.index).and_then(|it| it.session(host));
            app.page_height = height.max(1);
        }
        let inside = draw_title_line(frame, areas[index], &title, pane == app.focus);
        draw_position(frame, areas[index], first, visible.len(), items.len());
        if !visible.is_empty() {
            let rows: Vec<_> = visible.iter().map(|item| item.row(host, &agents)).collect();
            table::draw(frame, inside, pane.headings(), &rows, selected);
        }
    }
}

/// Returns how many lines a list takes besides its rows: its title, and its headings if it has rows.
fn header_height(length: usize) -> usize {
    if length == 0 { 1 } else { 2 }
}

/// Returns how many rows each list shows, out of `height` lines. They take turns until all have enough.
fn share_rows(lengths: [usize; 4], focus: Pane, height: usize) -> [usize; 4] {
    let mut left = height.saturating_sub(lengths.into_iter().map(header_height).sum());
    let mut shares = [0; 4];
    while left > 0 && shares != lengths {
        for index in 0..PANES.len() {
            // Each list gets its first row before any gets more.
            let turn = if PANES[index] == focus && shares[index] > 0 { FOCUS_SHARE } else { 1 };
            let more = turn.min(left).min(lengths[index] - shares[index]);
            shares[index] += more;
            left -= more;
        }
    }
    shares
}

/// Draws a line with a title at the top of `area`, and returns the rest of the area.
fn draw_title_line(frame: &mut Frame, area: Rect, title: &str, has_focus: bool) -> Rect {
    let mut style = Tone::Heading.style().bold();
    if has_focus {
        style = style.reversed();
    }
    let block = Block::new()
        .borders(Borders::TOP)
        .border_style(Tone::Heading.style())
        .title(Line::styled(format!(" {title} "), style));
    frame.render_widget(&block, area);
    block.inner(area)
}

/// Says at the end of the title's line which rows are shown, unless all are.
fn draw_position(frame: &mut Frame, area: Rect, first: usize, shown: usize, length: usize) {
    if shown > 0 && shown < length {
        let position = format!(" {} to {} of {length} ", first + 1, first + shown);
        frame.render_widget(Line::from(position).right_aligned(), area);
    }
}

/// Returns how many rows of the tree fit.
fn draw_page(frame: &mut Frame, area: Rect, page: &mut SessionPage, host: &Host) -> usize {
    let lines = Vec::from_iter(page.lines(host).into_iter().map(Line::from));
    let story_height = (1 + height_of(&lines, area.width)).min(area.height * 2 / 3);
    let [upper, lower] =
        Layout::vertical([Constraint::Length(story_height), Constraint::Fill(1)]).areas(area);
    let inside = draw_title_line(frame, upper, &page.name(), true);
    frame.render_widget(Paragraph::new(lines).wrap(Wrap { trim: false }), inside);

    let length = host.usage.tree(page.generation()).len();
    let inside = draw_title_line(frame, lower, &format!("Processes ({length})"), false);
    let height = usize::from(inside.height).saturating_sub(1);
    page.first_visible = page.first_visible.min(length.saturating_sub(height));
    let rows = page.rows(host, height);
    draw_position(frame, lower, page.first_visible, rows.len(), length);
    if length == 0 {
        frame.render_widget(
            Line::from("  None runs, or its registry does not have `tree = true`."),
            inside,
        );
    } else {
        table::draw(frame, inside, &session_page::HEADINGS, &rows, None);
    }
    height.max(1)
}

fn draw_kill_dialog(frame: &mut Frame, area: Rect, dialog: &KillDialog) {
    let name = narrate::name(&dialog.key.registry, Some(&dialog.key.id));
    let title = match &dialog.stage {
        KillStage::Listing => format!(" Listing the orphans of {name}… "),
        KillStage::Confirming(targets) if targets.count() == 1 => {
            format!(" Kill 1 orphan of {name}? ")
        }
        KillStage::Confirming(targets) => format!(" Kill {} orphans of {name}? ", targets.count()),
        KillStage::Killing => format!(" Killing the orphans of {name}… "),
        KillStage::Done => format!(" The orphans of {name} "),
    };
    let block = Block::bordered()
        .border_style(Tone::Warning.style())
        .title(Line::styled(title, Style::new().bold()))
        .padding(Padding::horizontal(1));
    let room = block.inner(area);
    let mut lines = Vec::from_iter(dialog.lines.iter().map(|line| Line::from(line.as_str())));
    // The last lines say what is spared or has survived, so it is the first ones that give way.
    if lines.len() > room.height.into() {
        let hidden = lines.len() + 1 - usize::from(room.height.max(1));
        lines.splice(..hidden, [Line::from(format!("({hidden} more lines)"))]);
    }
    let popup = area.centered_vertically(Constraint::Length(2 + height_of(&lines, room.width)));
    frame.render_widget(Clear, popup);
    frame.render_widget(Paragraph::new(lines).wrap(Wrap { trim: false }).block(block), popup);
}

/// Returns how many rows are enough for these lines, when they are wrapped between words.
fn height_of(lines: &[Line], width: u16) -> u16 {
    let width = usize::from(width).max(1);
    let mut rows = 0;
    for line in lines {
        // Wrapping leaves room unused at the end of each row, so a line that wraps gets one more.
        rows += if line.width() <= width { 1 } else { line.width().div_ceil(width) + 1 };
    }
    rows.min(1000) as u16
}
