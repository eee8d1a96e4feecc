//! Draws rows as a table that fits the terminal's width, and chooses their colours.

use std::sync::LazyLock;

use presenced_api::ListedProcess;
use presenced_commands::{
    list::fit::{Column, GAP, Shrink, fit},
    narrate,
};
use ratatui::{
    Frame,
    layout::{Constraint, Flex, Rect},
    style::{Color, Style},
    widgets::{self, HighlightSpacing, TableState},
};

/// This marks the selected row, also in a terminal that cannot show it in reverse.
const MARKER: &str = "> ";

/// The convention at no-color.org is that any value but an empty one turns colour off.
static HAS_COLOUR: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()));

/// How much attention something needs.
#[derive(Clone, Copy)]
pub enum Tone {
    Plain,
    Heading,
    Warning,
    Bad,
}

impl Tone {
    pub fn style(self) -> Style {
        match self {
            _ if !*HAS_COLOUR => Style::new(),
            Self::Plain => Style::new(),
            Self::Heading => Style::new().fg(Color::Cyan),
            Self::Warning => Style::new().fg(Color::Yellow),
            Self::Bad => Style::new().fg(Color::Red),
        }
    }
}

/// A column's title, and what it gives up in a narrow terminal.
pub type Heading = (&'static str, Shrink);

pub struct Row {
    /// These must be safe to print. `None` is shown as a dash.
    pub cells: Vec<Option<String>>,
    pub tone: Tone,
}

/// Draws the headings and the rows. A column that may be dropped is also dropped if it is empty.
pub fn draw(
    frame: &mut Frame,
    area: Rect,
    headings: &[Heading],
    rows: &[Row],
    selected: Option<usize>,
) {
    let mut columns = Vec::new();
    for (index, (title, shrink)) in headings.iter().enumerate() {
        let cells = rows.iter().map(|row| row.cells[index].clone());
        if *shrink != Shrink::DropColumn || cells.clone().any(|cell| cell.is_some()) {
            let cells = cells.map(|cell| cell.unwrap_or("-".to_owned())).collect();
            columns.push(Column::new(title, cells, *shrink));
        }
    }
    let columns = fit(columns, usize::from(area.width).saturating_sub(MARKER.len()));

    let widths = columns.iter().map(|column| Constraint::Length(column.width as u16));
    let titles = widgets::Row::new(columns.iter().map(|column| column.title));
    let lines = rows.iter().enumerate().map(|(index, row)| {
        widgets::Row::new(columns.iter().map(|column| column.cells[index].as_str()))
            .style(row.tone.style())
    });
    let table = widgets::Table::new(lines, widths)
        .header(titles.style(Style::new().bold()))
        .flex(Flex::Start)
        .column_spacing(GAP as u16)
        .highlight_symbol(MARKER)
        .highlight_spacing(HighlightSpacing::Always)
        .row_highlight_style(Style::new().reversed());
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(selected));
}

/// The memory and CPU cells have a fixed width, so that the columns stay put as the figures change.
pub fn memory_cell(bytes: Option<u64>) -> Option<String> {
    Some(format!("{:>6}", narrate::bytes(bytes?)))
}

pub fn cpu_cell(percent: Option<u64>) -> Option<String> {
    Some(format!("{:>3}%", percent?))
}

pub fn ports_cell<'a>(processes: impl IntoIterator<Item = &'a ListedProcess>) -> Option<String> {
    let ports = narrate::tcp_ports(processes.into_iter().map(|listed| &listed.process));
    if ports.is_empty() {
        return None;
    }
    Some(Vec::from_iter(ports.iter().map(u16::to_string)).join(","))
}
