//! Fits a table to a terminal's width, by shortening some columns and then leaving some out.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The table has this many spaces between two columns.
pub const GAP: usize = 2;
/// A column that is shortened keeps at least this much of its text.
const SHORTEST: usize = 12;

/// What a column gives up when the table is too wide.
#[derive(Clone, Copy, PartialEq)]
pub enum Shrink {
    Never,
    TruncateEnd,
    /// This suits a path, whose beginning matters least.
    TruncateStart,
    /// The column is left out, if truncating the others is not enough.
    DropColumn,
    /// Its cells are truncated only when nothing else is left, because they are typed into commands.
    TruncateEndLast,
}

pub struct Column {
    pub title: &'static str,
    pub cells: Vec<String>,
    shrink: Shrink,
    pub width: usize,
}

impl Column {
    /// The cells must already be safe to print.
    pub fn new(title: &'static str, cells: Vec<String>, shrink: Shrink) -> Self {
        let width = cells.iter().map(|cell| cell.width()).max().unwrap_or(0).max(title.len());
        Self { title, cells, shrink, width }
    }
}

pub fn fit(mut columns: Vec<Column>, terminal_width: usize) -> Vec<Column> {
    while columns.iter().map(|column| column.width + GAP).sum::<usize>() > terminal_width + GAP {
        if let Some(column) = widest(&mut columns, &[Shrink::TruncateEnd, Shrink::TruncateStart]) {
            column.width -= 1;
        } else if let Some(index) = columns.iter().rposition(|it| it.shrink == Shrink::DropColumn) {
            columns.remove(index);
        } else if let Some(column) = widest(&mut columns, &[Shrink::TruncateEndLast]) {
            column.width -= 1;
        } else if columns.len() > 1 {
            // A very narrow terminal loses columns from the right, whatever their kind.
            columns.pop();
        } else {
            break;
        }
    }
    for column in &mut columns {
        for cell in &mut column.cells {
            *cell = shortened(cell, column.width, column.shrink);
        }
    }
    columns
}

/// Returns the widest column that can still be truncated in one of these ways.
fn widest<'a>(columns: &'a mut [Column], ways: &[Shrink]) -> Option<&'a mut Column> {
    let candidates =
        columns.iter_mut().filter(|it| it.width > SHORTEST && ways.contains(&it.shrink));
    candidates.max_by_key(|column| column.width)
}

/// Returns the text with an ellipsis in place of what does not fit into `width`.
pub fn shortened(text: &str, width: usize, shrink: Shrink) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    // The ellipsis takes one place.
    let mut used = 1;
    let fits = |letter: &char| {
        used += letter.width().unwrap_or(0);
        used <= width
    };
    if shrink == Shrink::TruncateStart {
        let end: Vec<char> = text.chars().rev().take_while(fits).collect();
        format!("…{}", String::from_iter(end.iter().rev()))
    } else {
        format!("{}…", String::from_iter(text.chars().take_while(fits)))
    }
}
