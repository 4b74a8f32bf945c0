//! A range of values, and the round numbers along it.

use crate::output::units::binary_bytes;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scale {
    /// From zero.
    Linear,
    /// Logarithmic, with ticks at powers of two.
    Log2,
    /// Like `Log2`, with the ticks labelled as sizes such as `4 KiB`.
    Bytes,
}

impl Scale {
    pub fn holds(self, value: f64) -> bool {
        value.is_finite() && (self == Self::Linear || value > 0.0)
    }
}

pub struct Axis {
    scale: Scale,
    /// At least two, in order. The first and last are the ends.
    ticks: Vec<f64>,
}

impl Axis {
    /// The shortest axis with round ends that spans `values` in about `most` steps.
    pub fn over(values: impl IntoIterator<Item = f64>, scale: Scale, most: usize) -> Self {
        let values = values.into_iter().filter(|&value| scale.holds(value));
        let range = values
            .map(|value| (value, value))
            .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let (low, high) = range.unwrap_or((1.0, 1.0));
        let ticks = match scale {
            Scale::Linear => linear(low.min(0.0), high.max(0.0), most),
            Scale::Log2 | Scale::Bytes => powers(low, high, most),
        };
        Self { scale, ticks }
    }

    pub fn ends(&self) -> (f64, f64) {
        (self.ticks[0], self.ticks[self.ticks.len() - 1])
    }

    /// How far along the axis `value` lies, from 0 to 1.
    pub fn share(&self, value: f64) -> f64 {
        let (low, high) = self.ends();
        match self.scale {
            Scale::Linear => (value - low) / (high - low),
            _ => (value / low).ln() / (high / low).ln(),
        }
    }

    pub fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        self.ticks.iter().map(|&tick| match self.scale {
            Scale::Bytes => (tick, binary_bytes(tick)),
            _ => (tick, ((tick * 1e9).round() / 1e9).to_string()),
        })
    }
}

fn linear(low: f64, high: f64, most: usize) -> Vec<f64> {
    let high = if high > low { high } else { low + 1.0 };
    let least = (high - low) / most as f64;
    let decade = 10f64.powf(least.log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|step| step * decade);
    let step = steps.find(|&step| step >= least).unwrap_or(10.0 * decade);
    let first = (low / step).floor() as i32;
    let last = ((high / step).ceil() as i32).max(first + 1);
    (first..=last)
        .map(|index| f64::from(index) * step)
        .collect()
}

fn powers(low: f64, high: f64, most: usize) -> Vec<f64> {
    // The slack keeps an exact power from being rounded outwards.
    let first = (low.log2() + 1e-9).floor() as i32;
    let span = ((high.log2() - 1e-9).ceil() as i32 - first).max(1) as usize;
    let step = span.div_ceil(most);
    (0..=span.div_ceil(step))
        .map(|index| 2f64.powi(first + (index * step) as i32))
        .collect()
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn labels(values: &[f64], scale: Scale) -> String {
        let axis = Axis::over(values.iter().copied(), scale, 6);
        axis.ticks().map(|(_, label)| label).join(",")
    }

    #[test]
    fn ticks_are_round_and_span_the_values() {
        assert_eq!(
            labels(&[3.0, 101.0], Scale::Linear),
            "0,20,40,60,80,100,120"
        );
        assert_eq!(
            labels(&[0.29], Scale::Linear),
            "0,0.05,0.1,0.15,0.2,0.25,0.3"
        );
        assert_eq!(labels(&[0.6, 7.0], Scale::Log2), "0.5,1,2,4,8");
        assert_eq!(labels(&[1024.0, 4000.0], Scale::Bytes), "1 KiB,2 KiB,4 KiB");
    }

    #[test]
    fn an_axis_has_length_whatever_it_is_given() {
        for scale in [Scale::Linear, Scale::Log2] {
            for values in [&[][..], &[0.0], &[8.0], &[10.0], &[f64::NAN, -1.0]] {
                let (low, high) = Axis::over(values.iter().copied(), scale, 6).ends();
                assert!(low < high, "{scale:?} {values:?}");
            }
        }
    }
}
