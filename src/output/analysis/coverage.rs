//! How much of a token a run measured.

use super::track::{Total, Track};
use crate::record::{Cache, Origin, Row, Run};

pub struct Coverage {
    /// Distinct tensors with a checked, cold time.
    pub tensors: usize,
    pub bytes: u64,
    /// Where the model was requantized to several types, both sizes are sums over them.
    pub token_bytes: u64,
}

impl Coverage {
    /// `None` unless the run took a model tensor by tensor.
    pub(super) fn of(run: &Run) -> Option<Self> {
        let model = run.model.as_ref().filter(|_| run.command == "model")?;
        let reads_a_copy = |row: &Row| {
            let mut kernels = run.kernels.iter();
            kernels.any(|kernel| kernel.origin == Origin::Cublas && kernel.name == row.kernel)
        };
        let counts = |row: &&Row| row.cache == Cache::Cold && !row.is_token() && !reads_a_copy(row);
        let track = Track::of(run.rows.iter().filter(counts));
        Some(Self {
            tensors: super::distinct(track.rows().map(|row| &row.tensor)).len(),
            bytes: Total::of(track.rows()).map_or(0, |total| total.bytes),
            token_bytes: model.token_bytes,
        })
    }
}
