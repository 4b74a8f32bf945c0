//! A table of text cells, and its aligned form for a terminal.

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, Width, presets};

use super::terminal::WIDTH;
use crate::support::printable;

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub(super) struct Column {
    #[serde(rename = "name")]
    pub heading: String,
    /// Numbers stand to the right, and are never wrapped.
    pub numeric: bool,
}

/// A row for each `T`. Every column is added with the function that gives its cells, and is left out
/// if they are all empty. Cells may hold any text: each renderer makes it safe.
#[derive(Clone, Debug, PartialEq)]
pub struct Table<T = ()> {
    items: Vec<T>,
    pub(super) columns: Vec<Column>,
    pub(super) rows: Vec<Vec<String>>,
}

impl<T: Copy> Table<T> {
    pub fn of(items: impl IntoIterator<Item = T>) -> Self {
        let items = Vec::from_iter(items);
        let (columns, rows) = (Vec::new(), vec![Vec::new(); items.len()]);
        Self {
            items,
            columns,
            rows,
        }
    }

    /// Adds a column of text.
    pub fn left<C: ToString>(self, heading: &str, cell: impl Fn(T) -> Option<C>) -> Self {
        self.column(heading, false, cell)
    }

    /// Adds a column of numbers.
    pub fn right<C: ToString>(self, heading: &str, cell: impl Fn(T) -> Option<C>) -> Self {
        self.column(heading, true, cell)
    }

    /// Adds a column of numbers for each key, under the heading that comes with it.
    pub fn across<K: Copy, C: ToString>(
        self,
        keys: impl IntoIterator<Item = (K, impl ToString)>,
        cell: impl Fn(T, K) -> Option<C>,
    ) -> Self {
        keys.into_iter().fold(self, |table, (key, heading)| {
            table.right(&heading.to_string(), |item| cell(item, key))
        })
    }

    /// Adds a column of text that names a group of rows only in the first of them.
    pub fn group(self, heading: &str, name: impl Fn(T) -> String) -> Self {
        let mut last = String::new();
        self.column(heading, false, |item| {
            (std::mem::replace(&mut last, name(item)) != last).then(|| last.clone())
        })
    }

    fn column<C: ToString>(
        mut self,
        heading: &str,
        numeric: bool,
        mut cell: impl FnMut(T) -> Option<C>,
    ) -> Self {
        let text = |&item: &T| cell(item).map_or(String::new(), |own| own.to_string());
        let cells = Vec::from_iter(self.items.iter().map(text));
        if cells.iter().any(|cell| !cell.is_empty()) {
            let heading = heading.to_owned();
            self.columns.push(Column { heading, numeric });
            (self.rows.iter_mut().zip(cells)).for_each(|(row, cell)| row.push(cell));
        }
        self
    }

    /// Drops the items, and keeps only the columns and their cells.
    pub(super) fn finished(self) -> Table {
        let (items, columns, rows) = (Vec::new(), self.columns, self.rows);
        Table {
            items,
            columns,
            rows,
        }
    }

    /// Aligned text with one line for each row, however long the line is.
    pub fn lines(&self) -> String {
        self.layout(2).trim_fmt() + "\n"
    }

    /// Aligned lines that fit a terminal: columns move closer, and then text wraps between words.
    /// Where that is not enough, the table stays too wide, since a split name cannot be searched for.
    pub fn fitted(&self) -> String {
        let mut table = self.layout(2);
        if table.lines().any(|line| line.chars().count() > WIDTH) {
            table = self.layout(1);
            table.set_content_arrangement(ContentArrangement::Dynamic);
            table.set_width(WIDTH as u16);
        }
        table.trim_fmt() + "\n"
    }

    fn layout(&self, gap: u16) -> comfy_table::Table {
        let mut table = comfy_table::Table::new();
        table.load_preset(presets::NOTHING);
        table.set_header(self.columns.iter().map(|column| printable(&column.heading)));
        table.add_rows((self.rows.iter()).map(|row| row.iter().map(|cell| shortened(cell))));
        for (index, (laid, column)) in table.column_iter_mut().zip(&self.columns).enumerate() {
            let gap = if index == 0 { 0 } else { gap };
            let cells = self
                .rows
                .iter()
                .map(|row| &row[index])
                .chain([&column.heading]);
            let words = cells.flat_map(|cell| cell.split(' '));
            // No tensor's name is longer than 64 bytes, so a longer word may be split.
            let lengths = words.map(str::len).filter(|&length| length <= 64);
            let longest = lengths.max().unwrap_or(0) as u16;
            laid.set_padding((gap, 0));
            laid.set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(longest + gap)));
            if column.numeric {
                laid.set_cell_alignment(CellAlignment::Right);
                laid.set_constraint(ColumnConstraint::ContentWidth);
            }
        }
        table
    }
}

/// Cuts a very long cell, because comfy-table's wrapping takes time quadratic in a cell's length.
fn shortened(cell: &str) -> String {
    const MOST_CHARS: usize = 1000;
    match cell.char_indices().nth(MOST_CHARS) {
        Some((end, _)) => printable(&cell[..end]) + "…",
        None => printable(cell),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_and_empty_ones_go() {
        let table = Table::of([("a\x07", "1.5"), ("b", "100.0")]).left("name", |row| Some(row.0));
        let table = table
            .left("note", |_| Some(""))
            .right("us", |row| Some(row.1));
        assert_eq!(
            table.lines(),
            "name       us\na\\u{7}    1.5\nb       100.0\n"
        );
    }

    #[test]
    fn text_wraps_between_words_and_an_endless_cell_is_cut() {
        let fitted = |cell: &str, digits| {
            let table = Table::of([cell]).left("kernel", Some).left("note", Some);
            table.right("us", |_| Some("1".repeat(digits))).fitted()
        };
        for digits in 30..90 {
            let text = fitted("ffn_gate_inp_shexp master-repacked", digits);
            let mut words = text.split_whitespace().filter(|word| word.len() != digits);
            let whole = [
                "kernel",
                "note",
                "us",
                "ffn_gate_inp_shexp",
                "master-repacked",
            ];
            assert!(words.all(|word| whole.contains(&word)), "{text}");
            assert!(
                digits > 40 || text.lines().all(|line| line.len() <= WIDTH),
                "{text}"
            );
        }
        let text = fitted(&"é".repeat(1 << 20), 1);
        assert!(text.len() < 6000 && text.ends_with("…\n"), "{text}");
    }
}
