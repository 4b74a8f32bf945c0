//! The saved form of a run: writing it, and loading it again.

use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::Value;
use serde_json::error::Category;

use crate::record::{Run, SCHEMA};
use crate::support::{is_printable, open_text};

pub fn render(run: &impl Serialize) -> Result<Vec<u8>> {
    Ok((lines(&serde_json::to_value(run)?, "") + "\n").into())
}

/// Formats JSON with a line for each field of the run and for each item within such a field.
/// Anything nested deeper stays on its parent's line.
fn lines(value: &Value, indent: &str) -> String {
    const DEEPEST_INDENT: usize = 4;
    let inner = format!("{indent}  ");
    let field = |(key, value): (&String, _)| format!("{key:?}: {}", lines(value, &inner));
    let (items, [open, close]): (Vec<_>, _) = match value {
        _ if inner.len() > DEEPEST_INDENT => return compact(value),
        Value::Array(items) => (
            items.iter().map(|own| lines(own, &inner)).collect(),
            ['[', ']'],
        ),
        Value::Object(fields) => (fields.iter().map(field).collect(), ['{', '}']),
        _ => return compact(value),
    };
    match items.join(&format!(",\n{inner}")) {
        items if items.is_empty() => compact(value),
        items => format!("{open}\n{inner}{items}\n{indent}{close}"),
    }
}

/// Formats JSON on one line, and escapes every unprintable character. JSON demands escapes only
/// below U+0020, but a terminal obeys more characters than those.
fn compact(value: &Value) -> String {
    let mut text = String::new();
    for c in value.to_string().chars() {
        match is_printable(c) {
            true => text.push(c),
            false => text += &format!("\\u{:04x}", u32::from(c)),
        }
    }
    text
}

/// Reads a run that `--json` saved. An error names the file and the cause.
pub fn load(path: &Path) -> Result<Run> {
    let open = || parse(BufReader::new(open_text(path)?));
    open().with_context(|| format!("cannot read {}", path.display()))
}

fn parse(mut file: impl Read) -> Result<Run> {
    const REMEDY: &str = "give a file that qgemv wrote with --json";
    let mut start = Vec::new();
    file.by_ref().take(16).read_to_end(&mut start)?;
    ensure!(!start.is_empty(), "it is empty");
    ensure!(
        !start.starts_with(b"model,device,"),
        "it is a CSV; {REMEDY}"
    );
    ensure!(!start.starts_with(b"GGUF"), "it is a model; {REMEDY}");
    // The schema is read first, since a newer file need not fit today's types.
    let value: Value = match serde_json::from_reader(start.chain(file)) {
        Ok(value) => value,
        Err(error) => match error.classify() {
            Category::Eof => bail!("it is cut short, at line {}", error.line()),
            Category::Io => bail!(error),
            _ => bail!("it is not JSON ({error}); {REMEDY}"),
        },
    };
    let Some(schema) = value["schema"].as_u64().filter(|&schema| schema > 0) else {
        bail!("it is JSON, but not a qgemv run: it has no schema number; {REMEDY}");
    };
    ensure!(
        schema <= SCHEMA.into(),
        "it has schema {schema}, newer than the {SCHEMA} that this qgemv reads; update qgemv"
    );
    let run = serde_path_to_error::deserialize(value).map(Run::with_caches_named);
    run.context("it is not a whole qgemv run")
}

#[cfg(test)]
mod tests {
    use proptest::option;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use strum::VariantArray;

    use super::*;
    use crate::record::*;

    /// Arbitrary text, or often a name that looks like one of qgemv's special names.
    fn name() -> impl Strategy<Value = String> {
        prop_oneof![
            "(?s).{1,12}",
            "(token|decode|rope|pr|repack)(-repacked|-fused)?"
        ]
    }

    prop_compose! {
        fn kernel()(
            (name, about) in (name(), name()),
            variant in prop::sample::select(&[Variant::Plain, Variant::Repacked, Variant::Fused][..]),
            (of_build, converts_to) in (any::<bool>(), option::of(name())),
        ) -> Kernel {
            match of_build {
                true => Kernel::of_build(&name, &about, variant),
                false => Kernel { converts_to, ..Kernel::new(&name, &about, Origin::User, variant) },
            }
        }
    }

    prop_compose! {
        fn tensor()(
            (name, role, layer) in (name(), name(), any::<Option<u32>>()),
            [experts, rows, cols] in [1..usize::MAX, 1..usize::MAX, 1..usize::MAX],
        ) -> Subject {
            let dimensions = Dimensions { experts, rows, cols };
            Subject::Tensor(TensorInfo { name, layer, role, dimensions })
        }
    }

    prop_compose! {
        fn timed()(
            [us, us_low, us_high, roof_gbps] in prop::array::uniform4(1e-3..1e9),
            samples_us in prop::collection::vec(prop::num::f64::NORMAL, 0..4),
            (passes, note) in (any::<usize>(), name()),
            [read_us, nmse] in [option::of(0.0..1e9), option::of(0.0..1e-3)],
        ) -> Outcome {
            Outcome::Ok(Box::new(Timing {
                us, us_low, us_high, roof_gbps, samples_us, passes, note, read_us, nmse,
                ..Timing::default()
            }))
        }
    }

    prop_compose! {
        fn row()(
            subject in prop_oneof![
                Just(Subject::Token),
                Just(Subject::Decode),
                prop::sample::select(Overhead::VARIANTS).prop_map(Subject::Overhead),
                tensor(),
            ],
            (type_name, kernel, bytes) in (name(), option::of(name()), any::<Option<u64>>()),
            cache in prop::sample::select(&[Cache::Cold, Cache::Hot, Cache::Decode][..]),
            threads in any::<Option<usize>>(),
            (batch, draft) in (1..=32_usize, 1..=32_usize),
            kv in option::of((prop::sample::select(CacheType::VARIANTS), any::<usize>())),
            outcome in prop_oneof![
                timed(),
                name().prop_map(Outcome::Wrong),
                name().prop_map(Outcome::Skipped),
                name().prop_map(Outcome::Failed),
            ],
        ) -> Row {
            let kv = kv.map(|(cache_type, depth)| KvCache { cache_type, depth });
            let conditions = Conditions { cache, threads, batch, draft, kv };
            Row { subject, type_name, bytes, kernel, conditions, outcome }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_saved_run_loads_as_it_was(
            kernels in prop::collection::vec(kernel(), 0..4),
            rows in prop::collection::vec(row(), 0..6),
        ) {
            let released = parse(&include_bytes!("../../tests/release/probe.json")[..]).unwrap();
            let run = Run { kernels, rows, ..released };
            prop_assert_eq!(parse(&render(&run).unwrap()[..]).unwrap(), run);
        }
    }
}
