//! A machine whose speed moves.

use crate::model::Model;
use crate::quant::Q4_0;
use crate::record::{Limit, Run, SLOW_MOMENT};
use crate::run::fake::{Drift, ROOF_GBPS, Slowness, drifting};
use crate::run::{Plan, measure_on};
use crate::support::Silent;

/// Measures twenty layers of one shape and their token, at two batches, with a kernel that takes
/// half of the roof. Returns the run, and how often the device ran.
fn measure(slowness: Option<Slowness>) -> (Run, usize) {
    measure_with(Drift {
        slowness,
        ..Drift::default()
    })
}

fn measure_with(drift: Drift) -> (Run, usize) {
    let mut model = Model::generated(&[(32, 64); 1], &[&Q4_0]).unwrap();
    for layer in 1..20 {
        let mut tensor = Model::generated(&[(32, 64)], &[&Q4_0]).unwrap().tensors;
        tensor[0].name = format!("layer {layer:02}");
        model.tensors.append(&mut tensor);
    }
    let plan = Plan {
        models: vec![model],
        each_tensor: true,
        token: true,
        batches: "1,2".parse().unwrap(),
        ..Plan::default()
    };
    let harness = drifting(&["half-roof"], 1 << 30, drift.clone());
    let run = measure_on(&plan, [Ok(harness)], &Silent).unwrap();
    (run, drift.runs.get())
}

fn assert_all_at_half_of_the_roof(run: &Run) {
    assert_eq!(run.rows.len(), 42);
    for row in &run.rows {
        assert!((row.pct_roof().unwrap() - 50.0).abs() < 0.1, "{row:?}");
    }
    assert_eq!(run.roofs.len(), 1);
    assert!((run.roofs[0].read_gbps - ROOF_GBPS).abs() < 0.1);
    assert_eq!(run.warnings, [""; 0]);
}

#[test]
fn a_slow_spell_anywhere_in_a_run_leaves_no_trace() {
    let spells: [Slowness; 4] = [
        |run| [if run < 300 { 2.0 } else { 1.0 }; 2],
        // The whole first batch, with its token.
        |run| [if run < 700 { 2.0 } else { 1.0 }; 2],
        |run| [if (400..1200).contains(&run) { 2.0 } else { 1.0 }; 2],
        // A neighbour that takes bandwidth, which this kernel does not miss.
        |run| [if run < 700 { 2.0 } else { 1.0 }, 1.0],
    ];
    let (steady, _) = measure(None);
    for spell in spells {
        let (run, _) = measure(Some(spell));
        assert_all_at_half_of_the_roof(&run);
        for (row, steady) in run.rows.iter().zip(&steady.rows) {
            assert_eq!(row.subject, steady.subject);
            assert!((row.gbps().unwrap() / steady.gbps().unwrap() - 1.0).abs() < 0.001);
            assert_eq!(row.outcome.note(), "");
        }
        let best = run.roofs[0].readers.iter().map(|reader| reader.gbps);
        assert!((best.fold(0.0, f64::max) - ROOF_GBPS).abs() < 0.1);
    }
}

#[test]
fn a_disturbance_that_the_roof_misses_shows_against_the_other_layers() {
    let spell: Slowness = |run| [1.0, if (200..300).contains(&run) { 1.3 } else { 1.0 }];
    assert_all_at_half_of_the_roof(&measure(Some(spell)).0);
}

#[test]
fn rows_of_a_spell_that_never_ends_are_held_to_their_own_roof_and_say_so() {
    let (run, _) = measure(Some(|run| [if run < 300 { 1.0 } else { 2.0 }; 2]));
    for row in &run.rows {
        // Only the first batch's tensors show what the kernel reaches on a quiet machine.
        let is_shown = row.is_tensor() && row.conditions.batch == 1;
        let wanted = if is_shown { 50.0 } else { 25.0 };
        assert!((row.pct_roof().unwrap() - wanted).abs() < 0.1, "{row:?}");
        let (timing, usual_us) = (row.timing().unwrap(), row.bytes.unwrap() as f64 / 500e3);
        match timing.note.as_str() {
            SLOW_MOMENT => assert!(timing.us_high > 1.9 * usual_us, "{row:?}"),
            _ => assert!(timing.us < 1.01 * usual_us, "{row:?}"),
        }
    }
    // The quiet start did not go to the first layers.
    let is_quiet = Vec::from_iter(
        run.rows[..20]
            .iter()
            .map(|row| row.outcome.note().is_empty()),
    );
    assert!(!is_quiet.iter().rev().is_sorted());
}

#[test]
fn a_spell_that_slows_the_reader_more_than_the_kernel_flatters_no_row() {
    let (run, _) = measure(Some(|run| if run < 300 { [1.0; 2] } else { [3.0, 1.0] }));
    assert_all_at_half_of_the_roof(&run);
    for row in &run.rows {
        let diagnosis = row.timing().unwrap().diagnosis.as_ref();
        assert_ne!(diagnosis.unwrap().limit, Limit::Memory, "{row:?}");
    }
}

#[test]
fn a_core_that_is_shared_for_the_whole_run_does_not_lower_the_roof() {
    let (run, _) = measure_with(Drift {
        slowness: Some(|_| [1.0; 2]),
        shares_core: true,
        ..Drift::default()
    });
    assert_all_at_half_of_the_roof(&run);
    assert!(
        run.rows
            .last()
            .unwrap()
            .outcome
            .note()
            .contains(SLOW_MOMENT)
    );
}

#[test]
fn a_steady_device_samples_no_roof_beside_its_rows() {
    let (run, runs) = measure(None);
    assert_all_at_half_of_the_roof(&run);
    // A row has six samples, as has its read-only kernel, and two runs that are checked.
    assert!(runs < 42 * 14 + 100, "{runs}");
}
