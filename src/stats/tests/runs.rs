//! The false alarms and missed changes of `compare`, on simulated runs.

use fastrand::Rng;

use crate::record::{Cache, Conditions, Outcome, Row, Scenario, Subject, Verdict};
use crate::stats::{Drift, timing};
use crate::support::normal;

/// Standard deviations, as shares of the time.
struct Noise {
    /// The noise of a whole run. Two runs differ by 1.4 times this, and at worst by three times that.
    run: f64,
    sample: f64,
}

/// Runs that lie up to about 1% apart, with intervals of 0.1% to 0.5%.
const GPU: Noise = Noise {
    run: 0.0025,
    sample: 0.006,
};

/// Runs of a 2 us kernel, which lie up to about 3% apart.
const SHORT: Noise = Noise {
    run: 0.007,
    sample: 0.006,
};

fn measure(rng: &mut Rng, us: f64, tensors: usize, noise: &Noise) -> Vec<Row> {
    let us = us * (1.0 + noise.run * f64::from(normal(rng)));
    let row = |_| {
        let spread = noise.sample * (0.2 + 0.8 * rng.f64());
        let samples: Vec<_> = (0..12)
            .map(|_| us * (1.0 + spread * f64::from(normal(rng))))
            .collect();
        Row {
            subject: Subject::Token,
            type_name: "q4_0".into(),
            bytes: Some(18),
            kernel: None,
            conditions: Conditions::new(Cache::Cold, None, Scenario::default()),
            outcome: Outcome::Ok(Box::new(timing(samples, 1, 3000.0))),
        }
    };
    (0..tensors).map(row).collect()
}

fn verdict(old: &[Row], new: &[Row]) -> Verdict {
    let [old, new] = [old, new].map(|rows| rows.iter().collect::<Vec<_>>());
    Drift::STEADY.change(&old, &new).unwrap().verdict
}

/// How many of 1000 comparisons on a GPU come out slower, faster, unclear and the same.
fn tally(us: f64, factor: f64, tensors: usize, noise: &Noise) -> [usize; 4] {
    let rng = &mut Rng::with_seed(7);
    let mut counts = [0; 4];
    for _ in 0..1000 {
        let [old, new] = [us, us * factor].map(|us| measure(rng, us, tensors, noise));
        counts[verdict(&old, &new) as usize] += 1;
    }
    counts
}

#[test]
fn ten_comparisons_of_a_hundred_unchanged_lines_call_nothing() {
    for (us, tensors) in [(4.2, 1), (9.0, 1), (9.0, 32), (1500.0, 1)] {
        let [slower, faster, _, same] = tally(us, 1.0, tensors, &GPU);
        assert_eq!((slower, faster), (0, 0), "{us} us");
        assert!(same > 950, "{us} us: {same}");
    }
}

#[test]
fn the_shortest_kernels_are_miscalled_at_most_once_in_a_thousand() {
    let [slower, faster, ..] = tally(2.0, 1.0, 8, &SHORT);
    assert!(slower + faster <= 1, "{slower} {faster}");
}

#[test]
fn three_percent_is_flagged_nine_times_in_ten_and_never_called_the_same() {
    for (us, tensors) in [(4.2, 1), (9.0, 1), (9.0, 32), (1500.0, 1)] {
        let [slower, _, _, same] = tally(us, 1.03, tensors, &GPU);
        assert!(slower >= 900 && same == 0, "{us} us: {slower} {same}");
        let [_, faster, ..] = tally(us, 0.97, tensors, &GPU);
        assert!(faster >= 900, "{us} us: {faster}");
    }
}

#[test]
fn noisy_samples_are_unclear_and_not_the_same() {
    let [slower, faster, unclear, _] = tally(
        9.0,
        1.0,
        1,
        &Noise {
            run: 0.0,
            sample: 0.1,
        },
    );
    assert!(
        unclear > 980 && slower + faster < 15,
        "{slower} {faster} {unclear}"
    );
}
