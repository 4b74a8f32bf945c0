//! Slices cut into equal chunks, for inner loops that go through several of them in step.

/// `count` chunks of `len` items.
///
/// The length is checked once, in `new`. A loop up to the same `count` then needs no bounds checks,
/// which the compiler could not remove from a plain slice indexed by `index * len`.
#[derive(Clone, Copy)]
pub struct Chunks<'a, T> {
    items: &'a [T],
    count: usize,
    len: usize,
}

impl<'a, T> Chunks<'a, T> {
    #[inline(always)]
    pub fn new(items: &'a [T], count: usize, len: usize) -> Self {
        assert!(count <= items.len() / len);
        Self { items, count, len }
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &'a [T] {
        assert!(index < self.count);
        // SAFETY: `new` saw that `count` chunks fit.
        unsafe {
            self.items
                .get_unchecked(index * self.len..(index + 1) * self.len)
        }
    }
}

/// Builds an array of up to eight items. Unlike `array::map` and `from_fn`, this is inlined before
/// the calling kernel is optimized.
#[inline(always)]
pub fn each<T: Copy, const N: usize>(item: impl Fn(usize) -> T) -> [T; N] {
    let mut items = [item(0); N];
    unrolled!(at in N - 1 => { items[at + 1] = item(at + 1); });
    items
}

/// Chunk number `index`, of `len` items.
#[inline(always)]
pub fn nth<T>(items: &[T], index: usize, len: usize) -> &[T] {
    &items[index * len..][..len]
}
