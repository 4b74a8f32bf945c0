//! `qgemv inspect`.

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::Result;
use itertools::iproduct;

use super::depth::DepthArgs;
use super::export::Sink;
use super::source::ModelArgs;
use super::{Status, Ui};
use crate::model::{MixerLayer, Model, Tensor, in_token_order};
use crate::output::units::{self, counted};
use crate::output::{Table, csv_cell};
use crate::quant::Types;
use crate::record::{Dimensions, KvCache, Scenario};
use crate::support::grouped;

/// Rows of a table in the summary, beyond which a reader is better served by the CSV.
const MAX_ROWS: usize = 40;

/// Show a model's types and shapes, and the bytes that a token reads
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  qgemv inspect llama-2-7b.q4_k_m.gguf
  qgemv inspect smollm2-135m --type q8_0
  qgemv inspect model-00001-of-00003.gguf --csv tensors.csv
  qgemv inspect qwen.gguf --depth 4096,131072 --cache-type f16,q8_0

Only the header is read, and no device is needed.")]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    depth: DepthArgs,
    /// Write every tensor as CSV; - for standard output
    #[arg(long, value_name = "PATH")]
    csv: Option<PathBuf>,
}

pub(super) fn run(args: Args, types: &Types, ui: &Ui) -> Result<Status> {
    let caches = args.depth.given()?;
    let model = args.model.open(types, ui)?;
    let inputs = [&model.files, args.model.catalogue_files()].concat();
    let sink = Sink::optional(&args.csv, &inputs)?;
    if let Some(sink) = &sink {
        sink.write(&csv(&model, &caches)?, ui)?;
    }
    if sink != Some(Sink::Stdout) {
        ui.print(summary(&model, &caches))?;
    }
    Ok(Status::Fine)
}

fn csv(model: &Model, caches: &[KvCache]) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(["tensor", "type", "rows", "cols", "experts", "bytes", "gemv"])?;
    for tensor in &model.tensors {
        let sizes = (tensor.rows, tensor.cols, tensor.experts, tensor.bytes);
        let name = csv_cell(&tensor.name);
        writer.serialize((name, &tensor.type_name, sizes, tensor.uses() > 0))?;
    }
    for (&kv, layer) in iproduct!(caches, &model.mixers) {
        let (at, name) = (
            Scenario::at_depth(kv),
            format!("{} at {}", layer.name, kv.depth),
        );
        let (form, bytes) = layer.sized(at).ok().unzip();
        let size = form.map_or(Dimensions::NONE, |form| form.dimensions(at));
        let type_name = form.map_or("unknown", |form| form.type_name(at));
        writer.serialize((name, type_name, (size.rows, size.cols, 1, bytes), false))?;
    }
    Ok(writer.into_inner()?)
}

fn summary(model: &Model, caches: &[KvCache]) -> String {
    let gemvs = in_token_order(&model.gemvs());
    let mut tables = vec![overview(model, &gemvs)];
    if !gemvs.is_empty() {
        tables.extend([by_type, by_role].map(|table| table(&gemvs, model.token_bytes())));
    }
    tables.extend((!caches.is_empty()).then(|| by_depth(model, caches)));
    tables.join("\n")
}

fn overview(model: &Model, gemvs: &[&Tensor]) -> String {
    let stored = units::bytes(model.tensors.iter().filter_map(|own| own.bytes).sum());
    let (read, files) = (
        units::bytes(model.token_bytes()),
        counted(model.files.len(), "file"),
    );
    let mut token = format!("{read} in {}", counted(gemvs.len(), "GEMV"));
    if let unknown @ 1.. = model.unsized_tensors() {
        token += &format!(", not counting {unknown} of unknown size");
    }
    let mut facts = vec![
        ("weights", units::whose_weights(model.weights).into()),
        (
            "tensors",
            format!("{}, {stored} in {files}", model.tensors.len()),
        ),
        ("a token reads", token),
    ];
    facts.extend(model.guess.clone().map(|guess| ("warning", guess)));
    let table = Table::of(&facts).left("model", |(name, _)| Some(name));
    table.left(&model.name, |(_, value)| Some(value)).fitted()
}

fn by_type(gemvs: &[&Tensor], token_bytes: u64) -> String {
    let mut groups = grouped(gemvs.iter().copied(), |own| {
        (&own.type_name, own.shape().err())
    });
    groups.sort_by_key(|(_, group)| Reverse(read_bytes(group)));
    let table = Table::of(groups.iter().take(MAX_ROWS)).left("type", |(key, _)| Some(key.0));
    (with_totals(table, token_bytes).left("skipped because", |(key, _)| key.1.as_ref())).fitted()
}

fn by_role(gemvs: &[&Tensor], token_bytes: u64) -> String {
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
    let table = Table::of(&groups)
        .left("role", |(key, _)| Some(&key[0]))
        .left("type", |(key, _)| Some(&key[1]))
        .right("rows x cols", |(key, _)| Some(&key[2]))
        .right("experts", |(key, _)| Some(&key[3]));
    with_totals(table, token_bytes).fitted()
}

/// The table of what a token reads from caches and states, for each depth and form of layer. A
/// share is of these bytes and the weights together.
fn by_depth(model: &Model, caches: &[KvCache]) -> String {
    let mut lines = Vec::new();
    for &kv in caches {
        let at = Scenario::at_depth(kv);
        let read = |own: &MixerLayer| Some(own.sized(at).ok()?.1 * own.uses() as u64);
        let all = model.token_bytes() + model.mixers.iter().filter_map(read).sum::<u64>();
        for ((kind, sized), layers) in grouped(&model.mixers, |own| (own.kind, own.sized(at))) {
            let bytes = layers.iter().filter_map(|own| read(own)).sum();
            let (type_name, form) = match sized {
                Ok((form, _)) => (form.type_name(at), form.to_string()),
                Err(why) => ("?", format!("skipped: {why}")),
            };
            let part = Some((layers.len(), all));
            lines.push((kv.depth, [kind.role(), type_name], form, bytes, part));
        }
        let names = ["token", kv.cache_type.name()];
        lines.push((kv.depth, names, "with the weights".into(), all, None));
    }
    let table = Table::of(&lines)
        .right("depth", |(depth, ..)| Some(depth))
        .left("role", |(_, [role, _], ..)| Some(role))
        .left("type", |(_, [_, type_name], ..)| Some(type_name))
        .left("form", |(_, _, form, ..)| Some(form))
        .right("layers", |&(.., part)| Some(part?.0))
        .right("a token reads", |&(.., bytes, _)| {
            known(bytes, units::bytes)
        })
        .right("share", |&(.., bytes, part)| {
            part.and_then(|(_, all)| known(bytes, |own| units::share(own, all)))
        });
    table.fitted()
}

type Groups<'a, K> = Table<&'a (K, Vec<&'a Tensor>)>;

fn with_totals<K>(table: Groups<K>, token_bytes: u64) -> Groups<K> {
    table
        .right("GEMVs", |(_, group)| Some(group.len()))
        .right("a token reads", |(_, group)| {
            known(read_bytes(group), units::bytes)
        })
        .right("share", |(_, group)| {
            known(read_bytes(group), |own| units::share(own, token_bytes))
        })
}

/// Formats `bytes` with `show`, or gives `?` for 0, which stands for an unknown size.
fn known(bytes: u64, show: impl Fn(u64) -> String) -> Option<String> {
    Some(if bytes > 0 { show(bytes) } else { "?".into() })
}

fn read_bytes(group: &[&Tensor]) -> u64 {
    group.iter().filter_map(|tensor| tensor.read_bytes()).sum()
}
