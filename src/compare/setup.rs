//! What differs between two runs besides the code under test.

use itertools::Itertools;

use crate::record::Run;

/// A roof that moved by more than this share is worth a warning.
const ROOF_MOVED: f64 = 0.02;

type Fact = fn(&Run) -> Option<String>;

const FACTS: &[(&str, Fact)] = &[
    ("device", |run| Some(run.device.name.clone())),
    ("architecture", |run| Some(run.device.arch.clone())),
    ("number of SMs or processors", |run| {
        Some(run.device.units.to_string())
    }),
    ("driver", |run| run.device.driver.clone()),
    ("compiler", |run| run.device.compiler.clone()),
    ("qgemv version", |run| Some(run.version.clone())),
    ("model", |run| Some(run.model.as_ref()?.name.clone())),
    ("kind of weights", |run| {
        Some(format!("{:?}", run.model.as_ref()?.weights).to_lowercase())
    }),
    ("clock", |run| Some(<&str>::from(run.settings.clock).into())),
    ("seed", |run| Some(run.settings.seed.to_string())),
    ("sample length", |run| {
        Some(format!("{} us", run.settings.sample_us))
    }),
    ("--tensor", |run| list(run.settings.tensors.iter())),
    ("--layers", |run| run.settings.layers.clone()),
    ("--as", |run| list(run.settings.requantized.iter())),
    ("--tokens", |run| {
        Some(run.settings.generation?.tokens.to_string())
    }),
    ("--depth", |run| {
        list(
            run.rows
                .iter()
                .filter_map(|row| Some(row.conditions.kv?.depth))
                .unique(),
        )
    }),
    ("--cache-type", |run| {
        let caches = run.rows.iter().filter_map(|row| row.conditions.kv);
        list(caches.map(|kv| kv.cache_type.name()).unique())
    }),
    ("--threads", |run| {
        list(run.roofs.iter().filter_map(|roof| roof.threads))
    }),
];

pub fn differences(old: &Run, new: &Run) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut check = |name: &str, was: Option<String>, is: Option<String>| {
        if was != is {
            let [was, is] = [was, is].map(|fact| fact.unwrap_or("none".into()));
            warnings.push(format!("{name} differs: {was}, then {is}"));
        }
    };
    for (name, fact) in FACTS {
        check(name, fact(old), fact(new));
    }
    for is in &new.peers {
        if let Some(was) = old.peers.iter().find(|was| was.label == is.label) {
            let name = format!("what {} was built with", is.label);
            check(&name, list(was.features.iter()), list(is.features.iter()));
        }
    }
    for is in &new.roofs {
        let was = old.roofs.iter().find(|was| was.threads == is.threads);
        if let Some(was) = was.filter(|was| (is.read_gbps / was.read_gbps - 1.0).abs() > ROOF_MOVED)
        {
            warnings.push(format!(
                "the roof moved from {:.1} to {:.1} GB/s",
                was.read_gbps, is.read_gbps
            ));
        }
    }
    for (side, run) in [("old", old), ("new", new)] {
        if run.interrupted {
            warnings.push(format!("the {side} run was interrupted"));
        }
        let own = run.warnings.iter();
        warnings.extend(own.map(|warning| format!("in the {side} run, {warning}")));
    }
    warnings
}

fn list(items: impl Iterator<Item = impl ToString>) -> Option<String> {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    (!items.is_empty()).then(|| items.join(", "))
}
