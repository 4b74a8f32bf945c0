//! The table of every row, as JSON for the page's script. As markup it would make the page slow to open.

use std::collections::HashMap;

use serde_json::json;

use crate::output::analysis::distinct;
use crate::output::markup::{div, element};
use crate::output::summary::row_table;
use crate::record::Run;
use crate::support::printable;

pub fn render(run: &Run) -> String {
    if run.rows.is_empty() {
        return String::new();
    }
    let table = row_table(run);
    // Most cells repeat, so each text is stored once and the rows hold its number.
    let texts = distinct(table.rows.iter().flatten());
    let numbers: HashMap<_, _> = texts.iter().copied().zip(0_usize..).collect();
    let numbered = |row: &Vec<String>| Vec::from_iter(row.iter().map(|cell| numbers[cell]));
    let data = json!({
        "columns": table.columns,
        "texts": texts.iter().map(|text| printable(text)).collect::<Vec<_>>(),
        "rows": table.rows.iter().map(numbered).collect::<Vec<_>>(),
    });
    // With no `<` in it, nothing can end the script early.
    let data = data.to_string().replace('<', "\\u003c");
    let data = element(r#"script type="application/json""#, &data);
    div("rows card", &(data + include_str!("rows.html")))
}
