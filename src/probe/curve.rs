//! Measuring curves, and finding their plateaus, which are called levels.

use std::ops::Range;

use anyhow::Result;

use crate::stats::median;

pub type Point = (f64, f64);

/// Multiples of `unit` from `first` to `last`, with about `per_octave` to each doubling.
pub fn sizes(first: usize, last: usize, per_octave: u32, unit: usize) -> Vec<usize> {
    let size = |i| first as f64 * (f64::from(i) / f64::from(per_octave)).exp2();
    let sizes = (0_u32..).map(|i| (size(i) / unit as f64).round() as usize * unit);
    let mut sizes: Vec<_> = sizes.take_while(|&size| size <= last).collect();
    sizes.dedup();
    sizes
}

/// The curve of `measure` over `xs`.
pub fn trace(
    xs: impl IntoIterator<Item = usize>,
    mut measure: impl FnMut(usize) -> Result<f64>,
) -> Result<Vec<Point>> {
    let point = |x| Ok((x as f64, measure(x)?));
    xs.into_iter().map(point).collect()
}

pub fn zip(xs: &[usize], ys: Vec<f64>) -> Vec<Point> {
    xs.iter().map(|&x| x as f64).zip(ys).collect()
}

pub fn highest(curve: &[Point]) -> f64 {
    curve.iter().map(|point| point.1).fold(0.0, f64::max)
}

/// The median y of the points from `from` to `to`, if there are any.
pub fn typical(curve: &[Point], from: f64, to: f64) -> Option<f64> {
    let within = curve.iter().filter(|(x, _)| (from..=to).contains(x));
    let ys: Vec<_> = within.map(|point| point.1).collect();
    (!ys.is_empty()).then(|| median(&ys))
}

/// The first x at which the curve reaches `y`, interpolated on a logarithmic x axis.
pub fn crossing(curve: &[Point], y: f64) -> Option<f64> {
    let index = curve.iter().position(|point| point.1 >= y)?;
    let ((x0, y0), (x1, y1)) = (curve[index.saturating_sub(1)], curve[index]);
    let share = if index == 0 {
        0.0
    } else {
        (y - y0) / (y1 - y0)
    };
    Some(x0 * (x1 / x0).powf(share))
}

/// The thresholds that define a plateau of a rising curve. All three are ratios.
#[derive(Clone, Copy)]
pub struct Staircase {
    /// The least ratio of a plateau's last x to its first.
    pub width: f64,
    /// Within any window of `width` on a plateau, y varies by less than this factor.
    pub flatness: f64,
    /// A plateau that is less than this factor above the previous plateau is merged with it.
    pub rise: f64,
}

/// A plateau.
#[derive(Clone, Copy, Debug)]
pub struct Level {
    /// The median y.
    pub height: f64,
    /// The first and last x.
    pub span: (f64, f64),
    /// The x at which the curve is halfway up to the next level; `None` for the last level.
    pub size: Option<f64>,
}

impl Staircase {
    pub fn levels(self, curve: &[Point]) -> Vec<Level> {
        let curve = without_spikes(curve);
        let height =
            |run: &Range<usize>| median(&Vec::from_iter(curve[run.clone()].iter().map(|p| p.1)));
        let mut runs: Vec<Range<usize>> = Vec::new();
        for mut run in self.plateaus(&curve) {
            while let Some(before) = runs.pop_if(|last| height(&run) < self.rise * height(last)) {
                run.start = before.start;
            }
            runs.push(run);
        }
        let level = |(index, run): (usize, &Range<usize>)| Level {
            height: height(run),
            span: (curve[run.start].0, curve[run.end - 1].0),
            size: runs.get(index + 1).and_then(|next| {
                let from = &curve[run.start.midpoint(run.end)..];
                crossing(from, height(run).midpoint(height(next))).map(f64::round)
            }),
        };
        runs.iter().enumerate().map(level).collect()
    }

    /// Finds the windows in which the curve is flat, and joins consecutive windows into plateaus.
    fn plateaus(self, curve: &[Point]) -> Vec<Range<usize>> {
        let mut plateaus: Vec<Range<usize>> = Vec::new();
        let mut was_flat = false;
        for (start, &(x, _)) in curve.iter().enumerate() {
            let Some(last) = curve.iter().position(|point| point.0 >= x * self.width) else {
                break;
            };
            let window = &curve[start..=last];
            let top = highest(window);
            let flat = window.iter().all(|point| point.1 * self.flatness > top);
            match plateaus.last_mut() {
                Some(plateau) if flat && was_flat => plateau.end = last + 1,
                _ if flat => plateaus.push(start..last + 1),
                _ => {}
            }
            was_flat = flat;
        }
        plateaus
    }
}

/// Replaces each y by the median of itself and its neighbours, which leaves a rising curve as it is.
fn without_spikes(curve: &[Point]) -> Vec<Point> {
    let mut smooth = curve.to_vec();
    for (point, three) in smooth.iter_mut().skip(1).zip(curve.windows(3)) {
        point.1 = median(&[three[0].1, three[1].1, three[2].1]);
    }
    smooth
}

/// A made-up curve through `corners`, with 1% of noise and a spike now and then.
#[cfg(test)]
pub fn made_up(corners: &[Point], per_octave: u32, seed: u64) -> Vec<Point> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (first, last) = (corners[0].0, corners[corners.len() - 1].0);
    let point = |(index, x): (usize, usize)| {
        let x = x as f64;
        let pair = corners.windows(2).find(|pair| x <= pair[1].0).unwrap();
        let ((x0, y0), (x1, y1)) = (pair[0], pair[1]);
        let y = y0 + (y1 - y0) * (x / x0).ln() / (x1 / x0).ln();
        let spike = if index as u64 % 23 == 1 + seed % 22 {
            1.5
        } else {
            1.0
        };
        (x, y * spike * (0.99 + 0.02 * rng.f64()))
    };
    let xs = sizes(first as usize, last as usize, per_octave, 1);
    xs.into_iter().enumerate().map(point).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_distinct_multiples_that_include_both_ends() {
        assert_eq!(sizes(2, 16, 4, 2), [2, 4, 6, 8, 10, 12, 14, 16]);
    }

    #[test]
    fn a_crossing_lies_between_points_on_a_logarithmic_axis() {
        let curve = [(1.0, 10.0), (4.0, 20.0), (16.0, 20.0)];
        let crossings = [5.0, 15.0, 25.0].map(|y| crossing(&curve, y));
        assert_eq!(crossings, [Some(1.0), Some(2.0), None]);
    }

    #[test]
    fn a_slope_has_no_level_and_a_small_step_makes_none() {
        let stairs = Staircase {
            width: 1.4,
            flatness: 1.05,
            rise: 1.3,
        };
        assert!(stairs.levels(&[]).is_empty());
        let slope = trace(sizes(64, 4096, 4, 1), |x| Ok(x as f64)).unwrap();
        assert!(stairs.levels(&slope).is_empty());
        let corners = [(64.0, 10.0), (500.0, 10.0), (520.0, 12.0), (4096.0, 12.0)];
        assert_eq!(stairs.levels(&made_up(&corners, 4, 0)).len(), 1);
    }
}
