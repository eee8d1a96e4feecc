//! Fits a table to a terminal's width, by shortening some columns and then leaving some out.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The table has this many spaces between two columns.
const GAP: usize = 2;
/// A column that is shortened keeps at least this much of its text.
const SHORTEST: usize = 12;

/// What a column gives up when the table is too wide.
#[derive(Clone, Copy, PartialEq)]
pub enum Cut {
    Nothing,
    /// Its cells lose their ends.
    End,
    /// Its cells lose their beginnings, which matter less in a path.
    Start,
    /// It is left out, if shortening the others is not enough.
    Whole,
    /// Its cells lose their ends only when nothing else is left, because they are typed into commands.
    EndAtLast,
}

pub struct Column {
    pub title: &'static str,
    /// These must already be safe to print.
    pub cells: Vec<String>,
    pub cut: Cut,
}

impl Column {
    fn width(&self) -> usize {
        self.cells.iter().map(|cell| cell.width()).max().unwrap_or(0).max(self.title.len())
    }
}

pub fn fit(columns: Vec<Column>, terminal_width: usize) -> Vec<Column> {
    let mut sized: Vec<(usize, Column)> = columns.into_iter().map(|it| (it.width(), it)).collect();
    while sized.iter().map(|(width, _)| width + GAP).sum::<usize>() > terminal_width + GAP {
        if let Some(index) = widest(&sized, &[Cut::End, Cut::Start]) {
            sized[index].0 -= 1;
        } else if let Some(index) = sized.iter().rposition(|(_, it)| it.cut == Cut::Whole) {
            sized.remove(index);
        } else if let Some(index) = widest(&sized, &[Cut::EndAtLast]) {
            sized[index].0 -= 1;
        } else if sized.len() > 1 {
            sized.pop();
        } else {
            break;
        }
    }
    for (width, column) in &mut sized {
        for cell in &mut column.cells {
            if cell.width() > *width {
                *cell = shortened(cell, *width, column.cut);
            }
        }
    }
    sized.into_iter().map(|(_, column)| column).collect()
}

/// Returns the index of the widest column that can still be shortened in one of these ways.
fn widest(sized: &[(usize, Column)], cuts: &[Cut]) -> Option<usize> {
    let can_be_cut =
        |index: &usize| sized[*index].0 > SHORTEST && cuts.contains(&sized[*index].1.cut);
    (0..sized.len()).filter(can_be_cut).max_by_key(|index| sized[*index].0)
}

fn shortened(text: &str, width: usize, cut: Cut) -> String {
    // The ellipsis takes one place.
    let mut used = 1;
    let fits = |letter: &char| {
        used += letter.width().unwrap_or(0);
        used <= width
    };
    if cut == Cut::Start {
        let end: Vec<char> = text.chars().rev().take_while(fits).collect();
        format!("…{}", String::from_iter(end.iter().rev()))
    } else {
        format!("{}…", String::from_iter(text.chars().take_while(fits)))
    }
}
