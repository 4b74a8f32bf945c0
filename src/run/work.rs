//! The pieces that a run is measured in.

use super::tensors::Scheduler;
use super::{Log, mixers, token};
use crate::model::{MixerLayer, Tensor};
use crate::record::{Row, Scenario};

/// What is measured in one go, and may have to be measured again.
#[derive(Clone, Copy)]
pub enum Work<'a> {
    Tensor(&'a Tensor),
    /// The replay of these tensors, and at a depth also of these layers' attention and recurrent updates.
    Token(&'a [&'a Tensor], Option<(&'a [&'a MixerLayer], Scenario)>),
    /// Such layers by themselves, all of one form.
    Mixers(&'a [&'a MixerLayer], Scenario),
}

impl Work<'_> {
    /// Measures the work, and returns all of its rows.
    pub(super) fn measure(self, scheduler: &mut Scheduler, log: &mut Log) -> Vec<Row> {
        match self {
            Self::Tensor(tensor) => scheduler.rows(tensor, log),
            Self::Token(tensors, depth) => token::replay(scheduler, tensors, depth, log),
            Self::Mixers(layers, at) => mixers::rows(scheduler, layers, at, log),
        }
    }

    /// Measures again, and returns rows to replace the `old` ones. It may return other rows too.
    pub(super) fn measure_again(
        self,
        scheduler: &mut Scheduler,
        old: &[Row],
        log: &mut Log,
    ) -> Vec<Row> {
        let rows = match self {
            Self::Tensor(tensor) => scheduler.rows_again(tensor, old),
            Self::Mixers(layers, at) => {
                let mut layers = layers.to_vec();
                layers.retain(|own| old.iter().any(|row| row.subject.name() == own.name));
                mixers::rows(scheduler, &layers, at, log)
            }
            _ => self.measure(scheduler, log),
        };
        // Drop any newly queued pairs: they have been compared, and no disturbance moves their ratio.
        scheduler.paired_jobs.clear();
        rows
    }
}
