//! Text from a file: reading it, and making it safe to show.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// A text file as UTF-8, without any byte order mark.
pub fn open_text(path: &Path) -> io::Result<impl Read + use<>> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    let decoder = decoder
        .encoding(Some(encoding_rs::UTF_8))
        .bom_override(true);
    Ok(decoder.build(File::open(path)?))
}

pub fn read_text(path: &Path) -> io::Result<String> {
    io::read_to_string(open_text(path)?)
}

/// `text` with control and direction-changing characters spelt out, so that a terminal shows them
/// and does not obey them.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// [`printable`] for a message of several lines.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_spelt_out_and_letters_kept() {
        assert_eq!(printable("é\x1b[31m\n\u{202e}"), r"é\u{1b}[31m\n\u{202e}");
    }
}
