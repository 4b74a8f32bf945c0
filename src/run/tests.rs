//! The run layer, on the fake device.

mod drift;

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::anyhow;

use super::candidate::TOO_EARLY;
use super::fake::{ROOF_GBPS, harness};
use super::{Filter, Plan, Unfinished, check, measure_on};
use crate::files::Destination;
use crate::model::{Catalogue, Mix, Model, synth};
use crate::quant::{Q4_0, Q8_0, Types};
use crate::record::{Cache, Row, Run};
use crate::support::{Observer, Silent, Unit};
use crate::verify::cases::cases;

/// Measures three q4_0 tensors of 9,216 bytes and a q8_0 one of 8,704, then their token.
fn measure(kernels: &[&str], free_bytes: usize) -> Run {
    let mut model = Model::generated(&[(64, 256), (128, 128), (256, 64)], &[&Q4_0]).unwrap();
    model
        .tensors
        .extend(Model::generated(&[(32, 256)], &[&Q8_0]).unwrap().tensors);
    let plan = Plan {
        models: vec![model],
        each_tensor: true,
        token: true,
        ..Plan::default()
    };
    measure_on(&plan, [Ok(harness(kernels, free_bytes))], &Silent).unwrap()
}

fn checked(kernels: &[&str], names: &[&str]) -> Vec<check::CaseResult> {
    let (harness, mut cases) = (harness(kernels, 1 << 30), cases(&Q4_0));
    cases.retain(|case| names.contains(&case.name.as_str()));
    let kernels = Vec::from_iter(harness.competing());
    check::check(&harness, &kernels, &cases, 0, &Silent)
}

fn rows<'a>(run: &'a Run, kernel: &'a str) -> impl Iterator<Item = &'a Row> {
    run.rows
        .iter()
        .filter(move |row| row.kernel_name() == kernel)
}

fn token<'a>(run: &'a Run, kernel: &'a str) -> &'a Row {
    rows(run, kernel).find(|row| row.is_token()).unwrap()
}

#[test]
fn wrong_kernels_are_caught_and_have_no_time() {
    let run = measure(&[], 1 << 30);
    for (kernel, status, note) in [
        ("nan", "wrong", "got NaN"),
        ("nothing", "wrong", "row 0: got nothing"),
        ("last-row", "wrong", "got nothing"),
        ("nibbles", "wrong", "row 0: got"),
        ("overrun", "wrong", "wrote outside y"),
        ("decays", "wrong", "row 0: got"),
        ("crashes", "failed", "illegal address"),
    ] {
        assert_eq!(rows(&run, kernel).count(), 5);
        for row in rows(&run, kernel) {
            let found = (row.outcome.status(), row.pct_roof());
            assert_eq!(found, (status, None), "{kernel}");
            assert!(row.outcome.note().contains(note), "{kernel}: {row:?}");
        }
    }
    for kernel in ["half-roof", "patient"] {
        assert!(rows(&run, kernel).all(|row| row.timing().is_some()));
    }
}

#[test]
fn a_kernel_that_skips_its_wait_on_one_shape_is_wrong_there_and_in_the_token() {
    let run = measure(&["hasty"], 1 << 30);
    let ends = rows(&run, "hasty").map(|row| row.timing().ok_or(row.outcome.note()).err());
    let in_token = format!("256x64: {TOO_EARLY}");
    assert_eq!(
        Vec::from_iter(ends),
        [None, None, Some(TOO_EARLY), None, Some(&in_token)]
    );

    let results = checked(&["hasty"], &["first", "1025x96"]);
    let notes = (results.iter()).map(|result| Some(result.outcome.as_ref()?.note()));
    assert_eq!(Vec::from_iter(notes), [None, Some(TOO_EARLY)]);
}

#[test]
fn a_fault_on_one_type_fails_the_token_and_does_not_shorten_it() {
    let run = measure(&["half-roof", "uncompiled"], 1 << 30);
    assert_eq!(token(&run, "uncompiled").outcome.status(), "failed");
    assert_eq!(token(&run, "half-roof").bytes, Some(3 * 9216 + 8704));
}

#[test]
fn a_later_setup_s_error_keeps_the_rows_so_far() {
    let plan = Plan {
        models: vec![Model::generated(&[(64, 256)], &[&Q4_0]).unwrap()],
        token: true,
        hot: true,
        ..Plan::default()
    };
    let harnesses = [
        Ok(harness(&["half-roof"], 1 << 30)),
        Err(anyhow!("no threads")),
    ];
    let error = measure_on(&plan, harnesses, &Silent).unwrap_err();
    let Unfinished(run) = error.downcast_ref().unwrap();
    let caches: Vec<_> = run.rows.iter().map(|row| row.conditions.cache).collect();
    assert_eq!(
        (run.interrupted, caches),
        (true, vec![Cache::Cold, Cache::Hot])
    );
}

#[test]
fn a_model_that_changes_ends_the_run_and_keeps_the_rows_before() {
    /// Writes to the file once a tensor has been measured.
    struct Writer(std::fs::File, AtomicBool);
    impl Observer for Writer {
        fn stage(&self, title: &str, _: u64, _: Unit) {
            self.1.store(title == "tensors", Ordering::Relaxed);
        }
        fn advance(&self, _: u64) {
            if self.1.load(Ordering::Relaxed) {
                self.0.set_modified(std::time::UNIX_EPOCH).unwrap();
            }
        }
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let catalogue = Catalogue::load(&[]).unwrap();
    let plan = catalogue.find("smollm2-135m").unwrap().plan().cut(Some(1));
    let destination = Destination::check(file.path(), &[]).unwrap();
    synth(
        plan.unwrap(),
        Some(Mix::Plain(&Q4_0)),
        0,
        &destination,
        &Silent,
    )
    .unwrap();
    let plan = Plan {
        models: vec![Model::open(file.path(), &Types::default()).unwrap()],
        each_tensor: true,
        ..Plan::default()
    };
    let writer = Writer(
        std::fs::File::open(file.path()).unwrap(),
        AtomicBool::new(false),
    );
    let error = measure_on(&plan, [Ok(harness(&["half-roof"], 1 << 30))], &writer).unwrap_err();
    assert!(format!("{error:#}").contains("has changed"), "{error:#}");
    let Unfinished(run) = error.downcast_ref().unwrap();
    assert!(matches!(&run.rows[..], [first] if first.timing().is_some()));
}

#[test]
fn rows_are_held_to_the_best_reader() {
    let run = measure(&["half-roof"], 1 << 30);
    assert_eq!(run.roofs[0].read_gbps, ROOF_GBPS);
    assert_eq!(run.rows.len(), 5);
    for row in &run.rows {
        assert!((row.pct_roof().unwrap() - 50.0).abs() < 0.01);
        let read_us = row.timing().unwrap().read_us.unwrap();
        assert!((row.roof_us().unwrap() / read_us - 0.8).abs() < 0.001);
    }
    assert!(run.warnings.is_empty());
}

#[test]
fn a_cold_row_above_the_roof_is_kept_as_it_is_with_a_warning() {
    let run = measure(&["cached"], 1 << 30);
    assert!((run.rows[0].pct_roof().unwrap() - 200.0).abs() < 0.1);
    assert!(run.rows[0].outcome.note().contains("faster than the roof"));
    assert_eq!(run.warnings.len(), 1);
}

#[test]
fn a_row_that_often_waited_for_the_host_says_so() {
    let run = measure(&["half-roof", "starved"], 1 << 30);
    assert!(rows(&run, "starved").all(|row| row.outcome.note() == "timed from an idle GPU"));
    assert!(rows(&run, "half-roof").all(|row| row.outcome.note().is_empty()));
    assert!(run.warnings[0].contains("ratios to them too high"));
}

#[test]
fn a_token_is_compared_over_what_all_support_and_best_takes_no_wrong_kernel() {
    let run = measure(&["half-roof", "q4-only", "nibbles"], 1 << 30);
    for kernel in ["half-roof", "q4-only", "best"] {
        assert_eq!(token(&run, kernel).bytes, Some(3 * 9216));
        assert_eq!(
            token(&run, kernel).outcome.note(),
            "76.1% of a token's bytes"
        );
    }
    assert!((token(&run, "best").pct_roof().unwrap() - 80.0).abs() < 0.01);
}

#[test]
fn a_fused_token_is_held_to_all_that_its_kernel_says_it_fuses() {
    let mut model = Model::generated(&[(64, 256), (128, 256), (256, 64)], &[&Q4_0]).unwrap();
    for (tensor, role) in model
        .tensors
        .iter_mut()
        .zip(["attn_q", "attn_k", "ffn_down"])
    {
        tensor.role = role.into();
    }
    let plan = Plan {
        models: vec![model],
        token: true,
        ..Plan::default()
    };
    let harness = harness(&["half-roof", "fusing", "forgetful"], 1 << 30);
    let run = measure_on(&plan, [Ok(harness)], &Silent).unwrap();
    let note = |kernel| token(&run, kernel).outcome.note();
    assert_eq!(note("half-roof"), "");
    assert!(note("fusing").starts_with("includes residuals, norms"));
    assert!(note("forgetful").starts_with("256x64: row 0: got"));
}

#[test]
fn a_fused_kernel_sits_out_rather_than_shorten_the_bare_token() {
    let run = measure(&["half-roof", "forgetful"], 1 << 30);
    assert_eq!(token(&run, "forgetful").outcome.status(), "skipped");
    assert_eq!(token(&run, "half-roof").bytes, Some(3 * 9216 + 8704));
}

#[test]
fn fused_cases_go_to_fused_kernels_alone() {
    let results = checked(&["half-roof", "fusing"], &["fused-residual"]);
    let ends = results
        .iter()
        .map(|r| (&*r.kernel.name, r.outcome.is_none()));
    assert_eq!(Vec::from_iter(ends), [("fusing", true)]);
}

#[test]
fn each_requantized_model_s_replay_is_a_share_of_its_own_token() {
    let model = |format| Model::generated(&[(64, 256), (192, 256)], &[format]).unwrap();
    let plan = Plan {
        models: vec![model(&Q4_0), model(&Q8_0)],
        tensors: Filter::new(&["64x256".into()]).unwrap(),
        token: true,
        ..Plan::default()
    };
    let run = measure_on(&plan, [Ok(harness(&["half-roof"], 1 << 30))], &Silent).unwrap();
    let notes: Vec<_> = run.rows.iter().map(|row| row.outcome.note()).collect();
    assert_eq!(notes, ["25.0% of a token's bytes"; 2]);
}

#[test]
fn a_model_that_does_not_fit_is_replayed_in_part_and_says_so() {
    let run = measure(&["half-roof"], 45_000);
    let row = token(&run, "half-roof");
    assert_eq!(row.bytes, Some(2 * 9216));
    assert!(
        row.outcome
            .note()
            .contains("does not fit in memory: replayed up to 128x128")
    );
}

#[test]
fn a_kernel_that_does_not_repack_needs_room_for_the_model_once() {
    let run = measure(&["cached"], 45_000);
    assert_eq!(token(&run, "cached").bytes, Some(3 * 9216 + 8704));
}

#[test]
fn only_the_chain_shows_a_build_that_reads_x_too_early() {
    let results = checked(&["half-roof", "early"], &["first", "one-hot-16", "chain"]);
    let faults = results.iter().filter(|result| result.is_fatal());
    let faults: Vec<_> = faults
        .map(|fault| (&*fault.kernel.name, &*fault.case))
        .collect();
    assert_eq!((results.len(), faults), (6, vec![("early", "chain")]));
}
