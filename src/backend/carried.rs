//! The KV caches and recurrent states that a job's mixers carry from token to token.
//!
//! They are as large as weights, so they are kept cold in a [ring](super::cold) of copies and are not
//! stored with the guarded vectors. Each mixer has its own copies, even if another has equal values.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::Result;

use super::cold::HOST_GAP;
use super::{Job, Output};
use crate::quant::Format;
use crate::step::{Kind, Operand};

/// A buffer in a device's memory.
pub trait Store {
    fn put(&self, offset: usize, bytes: &[u8]) -> Result<()>;

    fn get(&self, bytes: Range<usize>) -> Result<Vec<u8>>;

    /// Copies the first `len` bytes to `offset`, which lies past them.
    fn repeat(&self, len: usize, offset: usize) -> Result<()>;

    /// Repeats the first `filled` bytes up to `len`, doubling the filled part each time.
    fn spread(&self, mut filled: usize, len: usize) -> Result<()> {
        while filled < len {
            self.repeat(filled.min(len - filled), filled)?;
            filled *= 2;
        }
        Ok(())
    }
}

/// All the copies of one operand of one mixer.
struct Region<S> {
    mixer: usize,
    operand: Operand,
    store: S,
}

/// A result that a mixer writes into its cache or state.
struct Written {
    result: usize,
    region: usize,
    bytes: Range<usize>,
    format: &'static Format,
}

pub struct Carried<S> {
    regions: Vec<Region<S>>,
    copies: usize,
    written: Vec<Written>,
}

/// The distance in bytes from one copy of an operand to the next.
fn stride(operand: &Operand) -> usize {
    (4 * operand.len()).next_multiple_of(256) + HOST_GAP
}

/// The bytes taken by one copy of all the job's caches and states.
pub fn copy_bytes(job: &Job) -> usize {
    let operands = job.mixers.iter().flat_map(|mixer| mixer.step.carried());
    operands.map(stride).sum()
}

impl<S: Store> Carried<S> {
    /// The buffer and byte range of each cache and state in copy number `copy`.
    pub fn places(&self, copy: usize) -> impl Iterator<Item = (&S, Range<usize>)> {
        self.regions
            .iter()
            .map(move |Region { operand, store, .. }| {
                (store, copy * stride(operand)..(copy + 1) * stride(operand))
            })
    }

    pub fn new(job: &Job, copies: usize, allocate: impl Fn(usize) -> Result<S>) -> Result<Self> {
        let (mut regions, mut written) = (Vec::<Region<S>>::new(), Vec::new());
        let mut results = job.products.len()..;
        for (mixer, step) in job.mixers.iter().map(|own| &own.step).enumerate() {
            let (first, carried) = (regions.len(), step.carried());
            // A recurrent state is large, so of several equal states only the first is read back.
            // That is enough to show whether a kernel writes its state.
            let is_repeat = regions
                .iter()
                .any(|region| carried.contains(&&region.operand));
            for (stored, result) in step.results().into_iter().zip(&mut results) {
                let (whole, start) = stored.operand.whole();
                let place = carried.iter().position(|&operand| operand == whole);
                let place = place.filter(|_| !is_repeat || step.kind == Kind::Attention);
                written.extend(place.map(|place| Written {
                    result,
                    region: first + place,
                    bytes: 4 * (start + stored.words.start)..4 * (start + stored.words.end),
                    format: stored.format,
                }));
            }
            for operand in carried {
                let store = allocate(copies * stride(operand))?;
                store.put(0, operand.bytes())?;
                store.spread(stride(operand), copies * stride(operand))?;
                let operand = operand.clone();
                regions.push(Region {
                    mixer,
                    operand,
                    store,
                });
            }
        }
        Ok(Self {
            regions,
            copies,
            written,
        })
    }

    /// The buffer and offset of a mixer's operand in pass `pass`. `None` unless it is a cache or a state.
    pub fn locate(&self, pass: usize, mixer: usize, operand: &Operand) -> Option<(&S, usize)> {
        let (whole, first) = operand.whole();
        let mut regions = self.regions.iter();
        let region = regions.find(|own| own.mixer == mixer && own.operand == *whole)?;
        Some((
            &region.store,
            pass % self.copies * stride(whole) + 4 * first,
        ))
    }

    fn place(&self, pass: usize, written: &Written) -> (&Region<S>, usize) {
        let region = &self.regions[written.region];
        (
            region,
            pass % self.copies * stride(&region.operand) + written.bytes.start,
        )
    }
}

/// The cache rows and states that one workload has written, in the copy that one chosen pass uses.
///
/// Workloads share the copies, and another workload may round a row differently. So the rows are
/// read back once, after the first run, and are reported for all later runs until the next reset.
pub struct Writes {
    pass: usize,
    rows: RefCell<Vec<Vec<f32>>>,
}

impl Writes {
    /// Watches the copy that pass number `pass` uses. Every run must include that pass.
    pub fn of_pass(pass: usize) -> Self {
        let rows = RefCell::default();
        Self { pass, rows }
    }

    /// Restores the original bytes, so that a kernel which writes nothing fails the check.
    pub fn reset(&self, carried: &Carried<impl Store>) -> Result<()> {
        self.rows.take();
        carried.written.iter().try_for_each(|written| {
            let (region, offset) = carried.place(self.pass, written);
            (region.store).put(offset, &region.operand.bytes()[written.bytes.clone()])
        })
    }

    /// Fills in the results of `output` that lie in caches and states.
    pub fn report(&self, carried: &Carried<impl Store>, output: &mut Output) -> Result<()> {
        let mut rows = self.rows.borrow_mut();
        for written @ Written { format, .. } in &carried.written[rows.len()..] {
            let (region, offset) = carried.place(self.pass, written);
            let bytes = region.store.get(offset..offset + written.bytes.len())?;
            let mut row = vec![0.0; bytes.len() / format.block_bytes * format.block_len];
            format.decode(&bytes, &mut row);
            rows.push(row);
        }
        for (written, row) in carried.written.iter().zip(rows.iter()) {
            output.y[written.result].clone_from(row);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Cache, Clock};
    use crate::step::{DeltaLayer, Mixer};

    impl Store for RefCell<Vec<u8>> {
        fn put(&self, offset: usize, bytes: &[u8]) -> Result<()> {
            self.borrow_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        }

        fn get(&self, bytes: Range<usize>) -> Result<Vec<u8>> {
            Ok(self.borrow()[bytes].to_vec())
        }

        fn repeat(&self, len: usize, offset: usize) -> Result<()> {
            self.put(offset, &self.get(0..len)?)
        }
    }

    #[test]
    fn each_layer_and_pass_has_its_own_state_and_a_reset_undoes_a_write() {
        let step = DeltaLayer::new(2, 1, 8).alone(0);
        let mut job = Job::of_mixer(&step, Cache::Cold, Clock::Host);
        job.add_mixer(&step, 0);
        let carried = Carried::new(&job, 3, |len| Ok(RefCell::new(vec![0; len]))).unwrap();
        let after = &step.recurrence.state.after;
        let place = |pass, mixer| carried.locate(pass, mixer, after).unwrap();
        assert!(!std::ptr::eq(place(0, 0).0, place(0, 1).0));
        assert!(place(0, 0).1 != place(1, 0).1 && place(0, 0).1 == place(3, 0).1);
        assert!(carried.locate(0, 0, &step.recurrence.y).is_none());

        let writes = Writes::of_pass(1);
        let reported = || {
            let (y, overrun) = (vec![Vec::new(); 6], None);
            let mut output = Output { y, overrun };
            writes.report(&carried, &mut output).unwrap();
            output.y
        };
        let (store, offset) = place(1, 0);
        store.put(offset, &7f32.to_le_bytes()).unwrap();
        let y = reported();
        assert_eq!(
            Vec::from_iter(y.iter().map(Vec::len)),
            [0, 128, 96, 0, 0, 0]
        );
        assert_eq!(y[1][0], 7.0);
        writes.reset(&carried).unwrap();
        assert_eq!(reported()[1], after.given::<f32>());
    }
}
