//! Text inside HTML and SVG.

use crate::support::printable;

/// `text` as the content of an element or a quoted attribute.
pub fn escape(text: &str) -> String {
    let entities = [
        ('&', "&amp;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('"', "&quot;"),
    ];
    // XML has no way to hold these two.
    let text = printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    (entities.iter()).fold(text, |text, (c, entity)| text.replace(*c, entity))
}

/// An element that holds `text`. A `tag` may bring attributes: `p class="note"`.
pub fn leaf(tag: &str, text: &str) -> String {
    element(tag, &escape(text))
}

/// An element for each of `texts`.
pub fn leaves(tag: &str, texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let each = texts.into_iter().map(|text| leaf(tag, text.as_ref()));
    each.collect()
}

/// An element that holds markup.
pub fn element(tag: &str, markup: &str) -> String {
    let name = tag.split(' ').next().unwrap_or(tag);
    format!("<{tag}>{markup}</{name}>")
}

/// A `div` of this class that holds markup.
pub fn div(class: &str, markup: &str) -> String {
    element(&format!(r#"div class="{class}""#), markup)
}
