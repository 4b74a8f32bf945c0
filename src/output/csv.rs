//! One line for each row or paired comparison, in plain numbers.

use anyhow::Result;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::analysis::pj_per_byte;
use super::units::significant;
use crate::record::{Dimensions, Energy, Pairing, Pairings, Resources, Row, Run};
use crate::support::printable;

/// Escapes `text` so that a spreadsheet finds no formula in the cell, and a terminal no control code.
pub fn csv_cell(text: &str) -> String {
    let defuse = |part: &str| match part.trim_start_matches([' ', '"']).chars().next() {
        Some('=' | '+' | '-' | '@') => format!("'{part}"),
        _ => part.to_owned(),
    };
    // Spreadsheets also split at semicolons, so a formula could begin after any of them.
    let parts: Vec<_> = printable(text).split(';').map(defuse).collect();
    parts.join(";")
}

/// A column's name, and its cell in the line of a `T`.
type Column<T> = (&'static str, fn(&Run, &T) -> Option<String>);

/// Every CSV begins with these.
const OF_RUN: &[Column<()>] = &[
    ("model", |run, _| text(&run.model.as_ref()?.name)),
    ("device", |run, _| text(&run.device.name)),
    ("weights", |run, _| text(run.model.as_ref()?.weights.into())),
];

const OF_ROW: &[Column<Row>] = &[
    ("tensor", |_, row| text(row.subject.name())),
    ("layer", |_, row| whole(row.subject.layer()?)),
    ("role", |_, row| text(row.subject.role())),
    ("type", |_, row| text(&row.type_name)),
    ("rows", |_, row| whole(dimensions(row).rows)),
    ("cols", |_, row| whole(dimensions(row).cols)),
    ("bytes", |_, row| whole(row.bytes?)),
    ("kernel", |_, row| text(row.kernel_name())),
    ("cache", |_, row| text(row.conditions.cache.into())),
    ("status", |_, row| text(row.outcome.status())),
    ("note", |_, row| text(row.outcome.note())),
    ("us", |_, row| real(row.timing()?.us)),
    ("us_low", |_, row| real(row.timing()?.us_low)),
    ("us_high", |_, row| real(row.timing()?.us_high)),
    ("gbps", |_, row| real(row.gbps()?)),
    ("roof_gbps", |_, row| real(row.timing()?.roof_gbps)),
    ("pct_roof", |_, row| real(row.pct_roof()?)),
    ("read_us", |_, row| real(row.timing()?.read_us?)),
    ("nmse", |_, row| {
        Some(format!("{:.3e}", row.timing()?.nmse?))
    }),
    ("experts", |_, row| whole(dimensions(row).experts)),
    ("threads", |_, row| whole(row.conditions.threads?)),
    ("pct_pin", |run, row| {
        real(100.0 * row.gbps()? / run.device.pin_gbps?)
    }),
    ("limit", |_, row| {
        text(row.timing()?.diagnosis.as_ref()?.limit.into())
    }),
    ("registers", |_, row| whole(resources(row)?.registers)),
    ("spill_bytes", |_, row| whole(resources(row)?.spill_bytes)),
    ("occupancy", |_, row| real(resources(row)?.occupancy)),
    ("watts", |_, row| real(energy(row)?.watts)),
    ("idle_watts", |_, row| real(energy(row)?.idle_watts)),
    ("mj", |_, row| real(energy(row)?.millijoules)),
    ("pj_per_byte", |_, row| real(pj_per_byte(row)?)),
    ("tokens", |run, _| whole(run.settings.generation?.tokens)),
    ("depth", |_, row| whole(row.conditions.kv?.depth)),
    ("batch", |_, row| whole(row.conditions.batch)),
    ("started", |run, _| {
        let time = OffsetDateTime::from_unix_timestamp(run.started.try_into().ok()?);
        time.ok()?.format(&Rfc3339).ok()
    }),
    ("commit", |run, row| {
        let kernel = run.kernel(row.kernel_name())?;
        let build = run.peers.iter().find(|peer| kernel.is_in(&peer.label))?;
        text(build.commit.as_ref()?)
    }),
    ("cache_type", |_, row| {
        text(row.conditions.kv?.cache_type.name())
    }),
    ("draft", |_, row| whole(row.conditions.draft)),
];

const OF_PAIRING: &[Column<Pairing>] = &[
    ("threads", |_, line| whole(line.threads?)),
    ("subject", |_, line| text(&line.subject)),
    ("type", |_, line| text(&line.type_name)),
    ("batch", |_, line| whole(line.batch)),
    ("bytes", |_, line| whole(line.bytes)),
    ("base", |_, line| text(&line.base)),
    ("new", |_, line| text(&line.new)),
    ("verdict", |_, line| match &line.exclusion {
        Some(own) if own.is_fault() && !own.is_new => text(&format!("base {}", own.status)),
        Some(own) => text(&own.status),
        None => text(line.change.map_or("not reached", |own| own.verdict.into())),
    }),
    ("note", |_, line| text(&line.exclusion.as_ref()?.note)),
    ("base_us", |_, line| real(line.change?.base_us)),
    ("new_us", |_, line| real(line.change?.new_us)),
    ("change_pct", |_, line| real(line.change?.pct)),
    ("change_pct_low", |_, line| real(line.change?.pct_low)),
    ("change_pct_high", |_, line| real(line.change?.pct_high)),
    ("roof_gbps", |_, line| real(line.roof_gbps)),
    ("pct_roof", |_, line| real(line.pct_roof()?)),
    ("starts", |_, line| whole(line.starts_us.len())),
    ("pairs", |_, line| {
        whole(line.starts_us.iter().flatten().count())
    }),
    ("base_commit", |run, _| {
        text(run.peers.first()?.commit.as_ref()?)
    }),
    ("new_commit", |run, _| {
        text(run.peers.get(1)?.commit.as_ref()?)
    }),
    ("depth", |_, line| whole(line.kv?.depth)),
    ("cache_type", |_, line| text(line.kv?.cache_type.name())),
    ("draft", |_, line| whole(line.draft)),
    ("repeat", |_, line| text(line.repeat.as_ref()?)),
];

pub fn rows(run: &Run) -> Result<Vec<u8>> {
    render(run, OF_ROW, &run.rows)
}

/// The CSV of `ab`.
pub fn pairings(run: &Run, pairings: &Pairings) -> Result<Vec<u8>> {
    render(run, OF_PAIRING, &pairings.lines)
}

fn render<T>(run: &Run, columns: &[Column<T>], lines: &[T]) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let names = OF_RUN.iter().map(|(name, _)| name);
    writer.write_record(names.chain(columns.iter().map(|(name, _)| name)))?;
    for line in lines {
        let cells = OF_RUN.iter().map(|(_, cell)| cell(run, &()));
        let cells = cells.chain(columns.iter().map(|(_, cell)| cell(run, line)));
        writer.write_record(cells.map(Option::unwrap_or_default))?;
    }
    Ok(writer.into_inner()?)
}

fn text(value: &str) -> Option<String> {
    Some(csv_cell(value))
}

fn whole(value: impl ToString) -> Option<String> {
    Some(value.to_string())
}

fn real(value: f64) -> Option<String> {
    value.is_finite().then(|| significant(value, 7))
}

fn dimensions(row: &Row) -> Dimensions {
    row.subject.dimensions().unwrap_or(Dimensions::NONE)
}

fn resources(row: &Row) -> Option<Resources> {
    row.timing()?.resources
}

fn energy(row: &Row) -> Option<Energy> {
    row.timing()?.energy
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_begins_a_formula_or_an_escape() {
        for (name, cell) in [
            ("blk.0.attn-q", "blk.0.attn-q"),
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("a;-2+3", "a;'-2+3"),
            ("\t=1", r"\t=1"),
            ("\x1b[2J", r"\u{1b}[2J"),
        ] {
            assert_eq!(csv_cell(name), cell);
        }
    }
}
