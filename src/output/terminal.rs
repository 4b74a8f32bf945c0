//! A document as plain text. It has no colour, so it is the same on a terminal and in a pipe.

use super::document::{Block, Detail, Section};
use crate::support::printable;
use itertools::Itertools;

pub(super) const WIDTH: usize = 80;

/// The lines of a tall terminal.
const SCREEN: usize = 52;

/// All of a document if `verbose`, and else as much as fits a screen.
pub fn fitted(verbose: bool, document: impl Fn(Detail) -> Vec<Section>) -> Vec<Section> {
    let fits = |sections: &Vec<_>| render(sections).lines().count() <= SCREEN;
    let full = document(Detail::Full);
    if verbose || fits(&full) {
        return full;
    }
    let mut shorter = [Detail::Main, Detail::Short].into_iter().map(&document);
    let mut sections = shorter
        .find(fits)
        .unwrap_or_else(|| document(Detail::Least));
    if sections != full
        && let Some(last) = sections.last_mut()
    {
        last.text("Add --verbose for every table.");
    }
    sections
}

pub fn render(sections: &[Section]) -> String {
    sections.iter().map(section).join("\n")
}

fn section(section: &Section) -> String {
    let item = |words: &String| paragraph(&format!("- {words}"), "  ");
    let mut text = paragraph(&format!("== {}", section.title), "   ");
    for (index, block) in section.blocks.iter().enumerate() {
        match block {
            Block::Text(words) => text += &paragraph(words, ""),
            Block::List(items) => text.extend(items.iter().map(item)),
            Block::Table(table) => {
                if matches!(section.blocks[..index].last(), Some(Block::Table(_))) {
                    text.push('\n');
                }
                text += &table.fitted();
            }
        }
    }
    text
}

fn paragraph(text: &str, indent: &str) -> String {
    wrapped(text, WIDTH, indent).join("\n") + "\n"
}

/// Breaks `text` at spaces into lines of `width`, and begins all but the first with `indent`.
pub(super) fn wrapped(text: &str, width: usize, indent: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in printable(text).split(' ') {
        match lines.last_mut() {
            None => lines.push(word.into()),
            Some(line) if line.chars().count() + word.chars().count() < width => {
                line.extend([" ", word]);
            }
            Some(_) => lines.push(format!("{indent}{word}")),
        }
    }
    lines
}
