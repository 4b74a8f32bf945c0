//! Text from a file: reading it, and making it safe to show.

use itertools::Itertools;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;

/// A text file, without the byte order mark that an editor on Windows may have added.
pub fn open_text(path: &Path) -> io::Result<impl Read + use<>> {
    File::open(path).map(DecodeReaderBytes::new)
}

pub fn read_text(path: &Path) -> io::Result<String> {
    io::read_to_string(open_text(path)?)
}

/// Whether a terminal shows `c`. False for the control and direction-changing characters that it obeys.
pub fn is_printable(c: char) -> bool {
    !c.is_control() && !matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with the characters that a terminal would obey spelt out.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match is_printable(c) {
            true => shown.push(c),
            false => shown.extend(c.escape_default()),
        }
    }
    shown
}

/// [`printable`] for a message of several lines.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).join("\n")
}

/// Joins `words` into a command line, quoted for a shell.
pub fn shell_line(words: impl IntoIterator<Item = String>) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_./=,:".contains(c);
    let quoted = |word: String| match word.chars().all(plain) {
        true => word,
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    words.into_iter().map(quoted).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_spelt_out_and_letters_kept() {
        assert_eq!(printable("é\x1b[31m\n\u{202e}"), r"é\u{1b}[31m\n\u{202e}");
    }
}
