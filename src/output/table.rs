//! A table of text cells, and its aligned form for a terminal.

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, presets};

use super::terminal::WIDTH;
use crate::support::printable;

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub(super) struct Column {
    #[serde(rename = "name")]
    pub heading: String,
    /// Numbers stand to the right, and are never wrapped.
    pub numeric: bool,
}

/// Declare the columns with [`Self::left`] and [`Self::right`], then [`Self::push`] the rows.
/// Cells may hold any text: each renderer makes it safe.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    pub(super) columns: Vec<Column>,
    pub(super) rows: Vec<Vec<String>>,
}

impl Table {
    /// Adds columns of text.
    pub fn left(self, headings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.with_columns(headings, false)
    }

    /// Adds columns of numbers.
    pub fn right(self, headings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.with_columns(headings, true)
    }

    fn with_columns(
        mut self,
        headings: impl IntoIterator<Item = impl Into<String>>,
        numeric: bool,
    ) -> Self {
        let headings = headings.into_iter().map(Into::into);
        self.columns
            .extend(headings.map(|heading| Column { heading, numeric }));
        self
    }

    /// Adds a row, with a cell for each column.
    pub fn push(&mut self, cells: impl IntoIterator<Item = impl Into<String>>) {
        let cells: Vec<_> = cells.into_iter().map(Into::into).collect();
        assert_eq!(cells.len(), self.columns.len());
        self.rows.push(cells);
    }

    /// This table without the columns in which every cell is empty.
    pub fn without_empty_columns(mut self) -> Self {
        for index in (0..self.columns.len()).rev() {
            if self.rows.iter().all(|row| row[index].is_empty()) {
                self.columns.remove(index);
                self.rows.iter_mut().for_each(|row| _ = row.remove(index));
            }
        }
        self
    }

    /// Aligned lines, a row on each however long it is.
    pub fn lines(&self) -> String {
        self.layout(2).trim_fmt() + "\n"
    }

    /// Aligned lines that fit a terminal: columns move closer, and then text wraps.
    pub fn fitted(&self) -> String {
        let fits =
            |table: &comfy_table::Table| table.lines().all(|line| line.chars().count() <= WIDTH);
        let mut table = self.layout(2);
        if !fits(&table) {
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
        table.add_rows(
            self.rows
                .iter()
                .map(|row| row.iter().map(|cell| shortened(cell))),
        );
        for (index, (laid, column)) in table.column_iter_mut().zip(&self.columns).enumerate() {
            laid.set_padding((if index == 0 { 0 } else { gap }, 0));
            if column.numeric {
                laid.set_cell_alignment(CellAlignment::Right);
                laid.set_constraint(ColumnConstraint::ContentWidth);
            } else if self.rows.iter().all(|row| !row[index].contains(' ')) {
                laid.set_delimiter('-');
            }
        }
        table
    }
}

/// comfy-table wraps a cell in time that grows with the square of its length.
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
    fn columns_align_and_empty_ones_can_go() {
        let mut table = Table::default().left(["name", "note"]).right(["us"]);
        table.push(["a\x07", "", "1.5"]);
        table.push(["b", "", "100.0"]);
        let expected = "name       us\na\\u{7}    1.5\nb       100.0\n";
        assert_eq!(table.without_empty_columns().lines(), expected);
    }

    #[test]
    fn long_text_wraps_and_numbers_do_not() {
        let mut table = Table::default().left(["name"]).right(["bytes"]);
        table.push(["n".repeat(200), "123456789012".into()]);
        let text = table.fitted();
        assert!(text.lines().all(|line| line.len() <= WIDTH), "{text}");
        assert!(text.contains("123456789012"));
    }

    #[test]
    fn an_endless_cell_is_cut() {
        let mut table = Table::default().left(["kernel"]);
        table.push(["é".repeat(1 << 20)]);
        let text = table.fitted();
        assert!(text.len() < 3000 && text.ends_with("…\n"), "{text}");
    }

    #[test]
    fn a_name_wraps_at_its_hyphen() {
        let mut table = Table::default().left(["kernel"]).right(["us"]);
        table.push(["master-repacked".into(), "1".repeat(WIDTH - 11)]);
        let text = table.fitted();
        assert!(text.ends_with("\nrepacked\n"), "{text}");
    }
}
