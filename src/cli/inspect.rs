//! `qgemv inspect`.

use itertools::Itertools;
use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::Result;

use super::export::Sink;
use super::source::ModelArgs;
use super::{Status, Ui};
use crate::model::{Model, Tensor, in_token_order};
use crate::output::{Table, csv_cell, units};
use crate::quant::Types;
use crate::support::grouped;

/// Rows of a table in the summary, beyond which a reader is better served by the CSV.
const MAX_ROWS: usize = 40;

/// Shows a model's types and shapes, and the bytes that a token reads
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  qgemv inspect llama-2-7b.q4_k_m.gguf
  qgemv inspect smollm2-135m --type q8_0
  qgemv inspect model-00001-of-00003.gguf --csv tensors.csv

Only the header is read, and no device is needed.")]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Write every tensor as CSV; - for standard output
    #[arg(long, value_name = "PATH")]
    csv: Option<PathBuf>,
}

pub(super) fn run(args: Args, types: &Types, ui: &Ui) -> Result<Status> {
    let model = args.model.open(types, ui)?;
    let inputs = [&model.files, args.model.catalogue_files()].concat();
    let sink = Sink::optional(&args.csv, &inputs)?;
    if let Some(sink) = &sink {
        sink.write(&csv(&model)?, ui)?;
    }
    if sink != Some(Sink::Stdout) {
        ui.print(summary(&model))?;
    }
    Ok(Status::Fine)
}

fn csv(model: &Model) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(["tensor", "type", "rows", "cols", "experts", "bytes", "gemv"])?;
    for tensor in &model.tensors {
        let sizes = (tensor.rows, tensor.cols, tensor.experts, tensor.bytes);
        let name = csv_cell(&tensor.name);
        writer.serialize((name, &tensor.type_name, sizes, tensor.uses() > 0))?;
    }
    Ok(writer.into_inner()?)
}

fn summary(model: &Model) -> String {
    let gemvs = in_token_order(&model.gemvs());
    let mut tables = vec![overview(model, &gemvs)];
    if !gemvs.is_empty() {
        let token_bytes = model.token_bytes();
        tables.extend([by_type(&gemvs, token_bytes), by_role(&gemvs, token_bytes)]);
    }
    let mut tables = tables
        .into_iter()
        .map(|table| table.without_empty_columns().fitted());
    tables.join("\n")
}

fn overview(model: &Model, gemvs: &[&Tensor]) -> Table {
    let stored = model.tensors.iter().filter_map(|tensor| tensor.bytes).sum();
    let mut token = format!(
        "{} in {}",
        units::bytes(model.token_bytes()),
        units::counted(gemvs.len(), "GEMV")
    );
    if let unknown @ 1.. = model.unsized_tensors() {
        token += &format!(", not counting {unknown} of unknown size");
    }
    let mut table = Table::default().left(["model", &model.name]);
    table.push(["weights", units::whose_weights(model.weights)]);
    let (tensors, bytes) = (model.tensors.len(), units::bytes(stored));
    let files = units::counted(model.files.len(), "file");
    table.push(["tensors", &format!("{tensors}, {bytes} in {files}")]);
    table.push(["a token reads", &token]);
    if let Some(guess) = &model.guess {
        table.push(["warning", guess]);
    }
    table
}

fn by_type(gemvs: &[&Tensor], token_bytes: u64) -> Table {
    let mut groups = grouped(gemvs.iter().copied(), |tensor| {
        (&tensor.type_name, tensor.shape().err())
    });
    groups.sort_by_key(|(_, group)| Reverse(read_bytes(group)));
    let mut table = Table::default()
        .left(["type"])
        .right(TOTALS)
        .left(["skipped because"]);
    for (_, group) in groups.iter().take(MAX_ROWS) {
        let [count, bytes, share] = totals(group, token_bytes);
        let skipped = group[0].shape().err().unwrap_or_default();
        table.push([group[0].type_name.clone(), count, bytes, share, skipped]);
    }
    table
}

fn by_role(gemvs: &[&Tensor], token_bytes: u64) -> Table {
    let mut table = Table::default()
        .left(["role", "type"])
        .right(["rows x cols", "experts"])
        .right(TOTALS);
    let roles = grouped(gemvs.iter().copied(), |tensor| &tensor.role);
    let described = |tensor: &&Tensor| {
        let experts = match (tensor.experts, tensor.experts_used) {
            (1, _) => String::new(),
            (all, 0) => format!("? of {all}"),
            (all, used) => format!("{used} of {all}"),
        };
        let sizes = format!("{}x{}", tensor.rows, tensor.cols);
        [&tensor.role, &tensor.type_name, &sizes, &experts].map(String::clone)
    };
    let groups = (roles.into_iter()).flat_map(|(_, role)| grouped(role, described));
    let mut groups = Vec::from_iter(groups);
    if groups.len() > MAX_ROWS {
        let rest = groups.drain(MAX_ROWS..).flat_map(|group| group.1).collect();
        groups.push((["others (see --csv)", "", "", ""].map(String::from), rest));
    }
    for (cells, group) in groups {
        table.push(cells.into_iter().chain(totals(&group, token_bytes)));
    }
    table
}

const TOTALS: [&str; 3] = ["GEMVs", "a token reads", "share"];

/// The cells under [`TOTALS`].
fn totals(group: &[&Tensor], token_bytes: u64) -> [String; 3] {
    let count = group.len().to_string();
    match read_bytes(group) {
        0 => [count, "?".into(), "?".into()],
        bytes => [count, units::bytes(bytes), units::share(bytes, token_bytes)],
    }
}

fn read_bytes(group: &[&Tensor]) -> u64 {
    group.iter().filter_map(|tensor| tensor.read_bytes()).sum()
}
