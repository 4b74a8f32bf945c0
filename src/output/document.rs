//! Words and tables, before the terminal, Markdown or HTML gives them a look.

use super::Table;

/// The first section of a document bears its title.
#[derive(Clone, Debug, PartialEq)]
pub struct Section {
    pub(super) title: String,
    pub(super) blocks: Vec<Block>,
}

/// How much of a summary is shown, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// Like `Short`, but also without the table of shapes and the slower variants of the user's kernel.
    Least,
    /// Like `Main`, but also without the lower rungs and the lines that did not change.
    Short,
    /// Leaves out what another section or the opening lines sum up.
    Main,
    Full,
}

/// Text is raw: each renderer makes it safe.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Block {
    Text(String),
    List(Vec<String>),
    Table(Table),
}

impl Section {
    pub(super) fn new(title: impl Into<String>) -> Self {
        Self {
            title: title.into(),
            blocks: Vec::new(),
        }
    }

    pub(super) fn text(&mut self, text: impl Into<String>) {
        self.blocks.push(Block::Text(text.into()));
    }

    /// Adds a list, unless it is empty.
    pub(super) fn list(&mut self, items: impl IntoIterator<Item = String>) {
        let items: Vec<_> = items.into_iter().collect();
        if !items.is_empty() {
            self.blocks.push(Block::List(items));
        }
    }

    /// Adds the first `shown` items of a list, and says how many are left.
    pub(super) fn short_list(&mut self, items: impl IntoIterator<Item = String>, shown: usize) {
        let mut items: Vec<_> = items.into_iter().collect();
        if items.len() > shown + 1 {
            let left = items.split_off(shown).len();
            items.push(format!("and {left} more"));
        }
        self.list(items);
    }

    /// Adds a table, unless it is empty.
    pub(super) fn table(&mut self, table: Table<impl Copy>) {
        if !table.columns.is_empty() {
            self.blocks.push(Block::Table(table.finished()));
        }
    }

    /// This section with a table, unless the table is empty.
    pub(super) fn with_table(mut self, table: Table<impl Copy>) -> Option<Self> {
        self.table(table);
        self.filled()
    }

    /// This section with a list, unless the list is empty.
    pub(super) fn with_list(mut self, items: impl IntoIterator<Item = String>) -> Option<Self> {
        self.list(items);
        self.filled()
    }

    /// This section, unless it has nothing to say.
    pub(super) fn filled(self) -> Option<Self> {
        (!self.blocks.is_empty()).then_some(self)
    }
}
