//! Readers, which take bytes from memory and compute nothing: the roof, and the `read` kernel.

use super::{FAR, LONG, Task, fetch, prefetch_is_costly};
use crate::backend::cpu::activations::Scratch;
use crate::backend::cpu::cache::LINE;
use crate::backend::cpu::chunks::Chunks;
use crate::backend::cpu::simd::{Isa, Simd, for_isa};

/// Reads the bytes and returns whether any is nonzero. That is reliable only if those are few and small.
pub type Reader = fn(&[u8]) -> bool;

/// The readers that are tried for the roof. Processors differ in how many streams their prefetchers
/// follow, and in whether software prefetch helps.
pub fn readers(isa: Isa) -> Vec<(&'static str, Reader)> {
    fn all<S: Simd>() -> Vec<(&'static str, Reader)> {
        vec![
            ("1 stream", read::<S, 1, 0>),
            ("2 streams", read::<S, 2, 0>),
            ("3 streams", read::<S, 3, 0>),
            ("4 streams", read::<S, 4, 0>),
            ("6 streams", read::<S, 6, 0>),
            ("8 streams", read::<S, 8, 0>),
            ("1 stream, prefetch", read::<S, 1, { 2 * FAR }>),
            ("2 streams, long prefetch", read::<S, 2, LONG>),
            ("3 streams, prefetch", read::<S, 3, 1024>),
            ("3 streams, far prefetch", read::<S, 3, FAR>),
            ("5 streams, prefetch", read::<S, 5, 512>),
            ("8 streams, prefetch", read::<S, 8, 512>),
        ]
    }
    for_isa!(isa, all())
}

pub fn run<S: Simd>(task: Task, _: &mut Scratch) {
    typical::<S>(task.weights);
}

/// A reader that is near the best on this processor.
pub fn typical<S: Simd>(bytes: &[u8]) {
    match prefetch_is_costly::<S>() {
        true => read::<S, 1, 0>(bytes),
        false => read::<S, 5, 512>(bytes),
    };
}

/// Reads `N` equal runs of `bytes` in step, a line of each at a time.
fn read<S: Simd, const N: usize, const AHEAD: usize>(bytes: &[u8]) -> bool {
    let s = S::new();
    s.vectorize(
        #[inline(always)]
        || {
            let lines = bytes.len() / LINE / N;
            let streams: [_; N] = std::array::from_fn(
                #[inline(always)]
                |stream| Chunks::new(&bytes[stream * lines * LINE..], lines, LINE),
            );
            let rest = bytes[N * lines * LINE..]
                .iter()
                .fold(0, |sum, byte| sum | byte);
            let mut sum = s.splat(rest.into());
            for index in 0..lines {
                for stream in &streams {
                    let line = stream.get(index);
                    fetch::<AHEAD>(line);
                    for vector in line.chunks_exact(4 * S::LANES) {
                        sum = s.or(sum, s.load(vector));
                    }
                }
            }
            std::hint::black_box(s.sum(s.convert(sum))) != 0.0
        },
    )
}
