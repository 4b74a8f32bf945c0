//! How much of a token a run measured.

use crate::record::{Cache, Row, Run};
use crate::support::{distinct, grouped};

pub struct Coverage {
    /// Distinct tensors with a checked, cold time.
    pub tensors: usize,
    pub bytes: u64,
    /// The bytes that a whole token reads. If the model was requantized to several types, this and
    /// `bytes` are sums over the types.
    pub token_bytes: u64,
}

impl Coverage {
    /// Returns the coverage at `batch`, or `None` unless the run is of `qgemv model`.
    pub(super) fn of(run: &Run, batch: usize) -> Option<Self> {
        let model = run.model.as_ref().filter(|_| run.command == "model")?;
        let competes =
            |row: &Row| (run.kernels.iter()).all(|kernel| kernel.competes() || !row.is_of(kernel));
        let cold = run
            .rows
            .iter()
            .filter(|row| row.conditions.cache == Cache::Cold && row.conditions.batch == batch);
        let timed = cold.filter(|row| {
            row.is_tensor() && row.conditions.kv.is_none() && row.gbps().is_some() && competes(row)
        });
        // A tensor counts once in each type, however many kernels and conditions it was timed under.
        let tensors = grouped(timed, |row| (row.subject.name(), &row.type_name));
        let read = |row: &Row| {
            let uses = model
                .repeats
                .get(row.subject.name())
                .map_or(1, |&uses| uses as u64);
            row.bytes_of_one_token().unwrap_or(0).saturating_mul(uses)
        };
        Some(Self {
            tensors: distinct(tensors.iter().map(|((name, _), _)| name)).len(),
            bytes: tensors
                .iter()
                .map(|(_, rows)| read(rows[0]))
                .fold(0, u64::saturating_add),
            token_bytes: model.token_bytes,
        })
    }
}
