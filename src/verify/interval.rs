//! Values with the error that a right kernel may have in them, and arithmetic that carries it on.

use super::reference::Expected;
use crate::backend::Precision;
use crate::step::{Op, Operation};

/// The NMSE allowed when nothing is rounded below f32.
const NMSE_F32: f64 = 1e-10;

/// The NMSE that llama.cpp's own tests allow.
pub const NMSE_ROUNDED: f64 = 5e-4;

/// The relative error of a GPU's fast exponential.
pub const FAST_EXP_ERROR: f64 = 1e-5;

pub const F32_STEP: f64 = f32::EPSILON as f64;

#[derive(Clone, Copy, Default)]
pub struct Interval {
    pub value: f64,
    pub bound: f64,
    /// The part of the value that is a bias or a residual. It is no work of the kernel's, so it
    /// must not make the NMSE smaller.
    pub added: f64,
}

/// What a y must hold.
#[derive(Clone, Default)]
pub struct Wanted {
    pub rows: Vec<Interval>,
    /// The largest NMSE allowed. It is infinite where the error comes from the rows' type, not the
    /// kernel.
    pub nmse: f64,
}

/// The NMSE over pairs of a result and its expected value. An NMSE that would be NaN is infinite.
pub fn nmse(pairs: impl Iterator<Item = (f64, f64)>) -> f64 {
    let (error, norm) = pairs.fold((0.0, 0.0), |(error, norm), (got, wanted)| {
        (error + (got - wanted).powi(2), norm + wanted * wanted)
    });
    Some(error / norm)
        .filter(|nmse| !nmse.is_nan())
        .unwrap_or(f64::INFINITY)
}

impl Wanted {
    pub fn exactly(values: &[f32]) -> Self {
        let exact = |&value: &f32| Interval::new(value.into(), 0.0);
        Self {
            rows: values.iter().map(exact).collect(),
            nmse: 0.0,
        }
    }

    /// A product computed with `precision`, from an x that is `exact` in int8 or not. A row may be
    /// off by a share of its magnitude and a share of its envelope, added up.
    pub fn product(rows: &[Expected], precision: Precision, exact: bool) -> Self {
        // Half a step of an int8 block, on every weight at once.
        const ROUNDED_X: f64 = 1.0 / 254.0;
        let (of_magnitude, of_envelope, nmse) = match (precision, exact) {
            (Precision::F32, _) | (Precision::Int8, true) => (2e-6, 2e-7, NMSE_F32),
            (Precision::Int8, false) => (2e-6, ROUNDED_X, NMSE_ROUNDED),
            (Precision::Half, true) => (2e-3, 2e-4, NMSE_ROUNDED),
            (Precision::Half, false) | (Precision::Unknown, _) => (2e-3, ROUNDED_X, NMSE_ROUNDED),
            // Three bits of mantissa lose up to a sixteenth, and give an NMSE of 7e-4.
            (Precision::Fp8, _) => (1.0 / 16.0, 2e-4, 2e-3),
        };
        let interval = |row: &Expected| {
            let (magnitude, envelope) = (f64::from(row.magnitude), f64::from(row.envelope));
            Interval::new(row.value, of_magnitude * magnitude + of_envelope * envelope)
        };
        Self {
            rows: rows.iter().map(interval).collect(),
            nmse,
        }
    }

    pub fn values(&self) -> Vec<f32> {
        self.rows.iter().map(|row| row.value as f32).collect()
    }

    /// Adds a bias or a residual.
    pub fn add(&mut self, addends: impl IntoIterator<Item = f32>) {
        for (row, addend) in self.rows.iter_mut().zip(addends) {
            let (value, added) = (addend.into(), addend.into());
            *row = row.plus(Interval {
                value,
                bound: 0.0,
                added,
            });
        }
    }
}

impl std::iter::Sum for Interval {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::default(), Self::plus)
    }
}

impl Interval {
    pub fn new(value: f64, bound: f64) -> Self {
        Self {
            value,
            bound,
            added: 0.0,
        }
    }

    /// A value that may be off by this share of itself.
    pub fn within(value: f64, share: f64) -> Self {
        Self::new(value, share * value.abs())
    }

    /// The sum, with the error of an addition in f32.
    pub fn plus(self, other: Self) -> Self {
        Self {
            value: self.value + other.value,
            bound: self.bound + other.bound + F32_STEP * (self.value.abs() + other.value.abs()),
            added: self.added + other.added,
        }
    }

    pub fn times(self, factor: Self) -> Self {
        Self {
            value: self.value * factor.value,
            bound: self.bound * (factor.value.abs() + factor.bound)
                + self.value.abs() * factor.bound,
            added: self.added * factor.value,
        }
    }

    /// The dot product, with the error of summing in f32.
    pub fn dot(a: &[Self], b: &[Self]) -> Self {
        a.iter().zip(b).map(|(a, &b)| a.times(b)).sum()
    }

    pub fn sigmoid(self) -> Self {
        let value = 1.0 / (1.0 + (-self.value).exp());
        Self::new(value, FAST_EXP_ERROR * value + self.bound / 4.0)
    }

    /// The activation of this gate, times `up`.
    pub fn gating(self, up: Self, op: &Operation) -> Self {
        // Each activation is the gate times the sigmoid of an argument, and has a steepest slope.
        let (mut gate, mut up) = (self.value, up);
        if op.limit > 0.0 {
            let limit = f64::from(op.limit);
            (gate, up) = (
                gate.min(limit),
                Self::new(up.value.clamp(-limit, limit), up.bound),
            );
        }
        let (argument, steepest) = match op.kind {
            Op::Silu => (gate, 1.1),
            Op::Gelu => {
                let factor = (8.0 / std::f64::consts::PI).sqrt();
                (factor * gate * (1.0 + 0.044715 * gate * gate), 1.13)
            }
            _ => {
                up = up.plus(Self::new(1.0, 0.0));
                (f64::from(op.alpha) * gate, 1.1)
            }
        };
        let mut active = Self::within(gate / (1.0 + (-argument).exp()), FAST_EXP_ERROR);
        active.bound += steepest * self.bound;
        active.times(up)
    }
}
