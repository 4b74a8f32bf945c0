//! A document as GitHub's Markdown.

use itertools::Itertools;

use super::Table;
use super::document::{Block, Section};
use crate::support::printable;

pub fn render(sections: &[Section]) -> String {
    let mut parts = Vec::new();
    for (index, section) in sections.iter().enumerate() {
        let level = if index == 0 { "##" } else { "###" };
        parts.push(format!("{level} {}\n", escape(&section.title)));
        parts.extend(section.blocks.iter().map(block));
    }
    parts.join("\n")
}

fn block(block: &Block) -> String {
    let item = |text: &String| format!("- {}\n", escape(text));
    match block {
        Block::Text(text) => escape(text) + "\n",
        Block::List(items) => items.iter().map(item).collect(),
        Block::Table(cells) => table(cells),
    }
}

fn table(table: &Table) -> String {
    let line = |cells: &mut dyn Iterator<Item = String>| format!("| {} |\n", cells.join(" | "));
    let columns = table.columns.iter();
    let mut text = line(&mut columns.clone().map(|column| escape(&column.heading)));
    text += &line(&mut columns.map(|column| if column.numeric { "--:" } else { "---" }.into()));
    for row in &table.rows {
        text += &line(&mut row.iter().map(|cell| escape(cell)));
    }
    text
}

/// `text` with nothing in it that Markdown would take for markup.
fn escape(text: &str) -> String {
    let chars: Vec<char> = printable(text).chars().collect();
    let is_word = |index: usize| chars.get(index).is_some_and(|c| c.is_alphanumeric());
    let mut escaped = String::new();
    for (index, &c) in chars.iter().enumerate() {
        match c {
            // Markdown ignores an underscore within a word, and `q4_0` should read well unrendered too.
            '_' if index > 0 && is_word(index - 1) && is_word(index + 1) => escaped.push(c),
            // GitHub would make a mention or a link of these.
            '@' => escaped += "@&#8203;",
            ':' if chars[index..].starts_with(&[':', '/', '/']) => escaped += "\\:",
            '.' if chars[..index].ends_with(&['w'; 3]) => escaped += "\\.",
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '&' => escaped += "&amp;",
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' => escaped.extend(['\\', c]),
            _ => escaped.push(c),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_is_escaped_and_plain_names_are_not() {
        assert_eq!(escape("blk.0.attn_q.weight"), "blk.0.attn_q.weight");
        assert_eq!(escape("<b>|_a_\n![](x)"), r"&lt;b&gt;\|\_a\_\\n!\[\](x)");
        assert_eq!(escape("@a www.b http://c"), r"@&#8203;a www\.b http\://c");
    }
}
