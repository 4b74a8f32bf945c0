//! 256-bit vectors: AVX2 with FMA and F16C, and the 256-bit forms of AVX-512's instructions.

use std::arch::x86_64::*;

use super::{F8_IN_F16, Isa, Narrow, Simd};

/// With `VNNI`, AVX-512's dot product instructions on 256-bit vectors.
#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool = false>(());

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
pub fn with_avx512<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

impl<const VNNI: bool> Avx2<VNNI> {
    intrinsics! {
        // 16-bit sums of neighbouring products of bytes.
        fn pairs(self, codes: __m256i, x: __m256i) -> __m256i { _mm256_maddubs_epi16(codes, x) }
        // The sign moves to x, which can be negated; a code of -128 becomes an unsigned 128.
        fn pairs_signed(self, codes: __m256i, x: __m256i) -> __m256i {
            _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes))
        }
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    type Ints = __m256i;
    type Floats = __m256;
    type Narrow = Self;

    #[inline(always)]
    fn new() -> Self {
        assert!(Isa::best() >= if VNNI { Isa::Avx512 } else { Isa::Avx2 });
        Self(())
    }

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the instructions exist.
        unsafe {
            if VNNI {
                with_avx512(kernel)
            } else {
                with_avx2(kernel)
            }
        }
    }

    #[inline(always)]
    fn dot(self, mut sum: __m256i, codes: &[__m256i], x: &[__m256i], largest: i32) -> __m256i {
        // Add as many pairs of products as fit in 16 bits before widening them.
        let chain = (i32::from(i16::MAX) / (2 * largest * 127)) as usize;
        let mut pairs = self.splat(0);
        for index in 0..codes.len() {
            // SAFETY: `self` proves that the instructions exist.
            unsafe {
                if VNNI {
                    sum = _mm256_dpbusd_epi32(sum, codes[index], x[index]);
                    continue;
                }
                pairs = _mm256_add_epi16(pairs, self.pairs(codes[index], x[index]));
            }
            if (index + 1) % chain == 0 || index + 1 == codes.len() {
                sum = self.dot_16(sum, pairs, self.splat(0x0001_0001));
                pairs = self.splat(0);
            }
        }
        sum
    }

    #[inline(always)]
    fn dot_signed(self, sum: __m256i, codes: __m256i, x: __m256i) -> __m256i {
        self.dot_16(sum, self.pairs_signed(codes, x), self.splat(0x0001_0001))
    }

    intrinsics! {
        fn splat(self, value: i32) -> __m256i { _mm256_set1_epi32(value) }
        fn load(self, bytes: &[u8]) -> __m256i { _mm256_loadu_si256(bytes[..32].as_ptr().cast()) }
        fn load_u8(self, bytes: &[u8]) -> __m256i {
            _mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes[..8].as_ptr().cast()))
        }
        fn load_u16(self, bytes: &[u8]) -> __m256i { _mm256_cvtepu16_epi32(load_128(bytes)) }
        fn and(self, a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(self, a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn add(self, a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn sub(self, a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi32(a, b) }
        fn mul(self, a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi32(a, b) }
        fn shl(self, a: __m256i, bits: usize) -> __m256i {
            _mm256_sllv_epi32(a, _mm256_set1_epi32(bits as i32))
        }
        fn shr(self, a: __m256i, bits: usize) -> __m256i {
            _mm256_srlv_epi32(a, _mm256_set1_epi32(bits as i32))
        }
        fn sar(self, a: __m256i, bits: usize) -> __m256i {
            _mm256_srav_epi32(a, _mm256_set1_epi32(bits as i32))
        }
        fn lookup(self, table: &[i8; 16], indices: __m256i) -> __m256i {
            let table = _mm256_broadcastsi128_si256(load_128(bytemuck::bytes_of(table)));
            _mm256_shuffle_epi8(table, indices)
        }

        fn splat_float(self, value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn load_f16(self, bytes: &[u8]) -> __m256 { _mm256_cvtph_ps(load_128(bytes)) }
        fn load_f8(self, bytes: &[u8]) -> __m256 {
            let wide = _mm_cvtepi8_epi16(_mm_loadl_epi64(bytes[..8].as_ptr().cast()));
            _mm256_cvtph_ps(_mm_and_si128(_mm_slli_epi16::<7>(wide), _mm_set1_epi16(F8_IN_F16)))
        }
        fn convert(self, a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn cast(self, a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
        fn bits(self, a: __m256) -> __m256i { _mm256_castps_si256(a) }
        fn times(self, a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(self, a: __m256, b: __m256, sum: __m256) -> __m256 { _mm256_fmadd_ps(a, b, sum) }
        fn store(self, a: __m256, to: &mut [f32]) -> () {
            _mm256_storeu_ps(to[..8].as_mut_ptr(), a)
        }
        fn sum(self, a: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

impl<const VNNI: bool> Narrow for Avx2<VNNI> {
    intrinsics! {
        fn load_nibbles(self, bytes: &[u8]) -> __m256i {
            let twice = _mm256_broadcastsi128_si256(load_128(bytes));
            let shifted = _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4));
            _mm256_and_si256(shifted, _mm256_set1_epi8(15))
        }
        fn spread_bits(self, bits: u32) -> __m256i {
            let clear = _mm256_cmpeq_epi8(bits_in_place(bits), _mm256_setzero_si256());
            _mm256_andnot_si256(clear, _mm256_set1_epi8(16))
        }
        fn signed(self, bytes: __m256i, signs: u32, offset: i32) -> __m256i {
            let offset = _mm256_set1_epi8(offset as i8);
            if VNNI {
                let raised = _mm256_add_epi8(bytes, offset);
                return settled(_mm256_mask_sub_epi8(raised, signs, offset, bytes));
            }
            // 127 plus any set bit overflows to a negative byte, which makes `sign_epi8` negate.
            let signs = _mm256_add_epi8(bits_in_place(signs), _mm256_set1_epi8(127));
            _mm256_add_epi8(_mm256_sign_epi8(bytes, signs), offset)
        }
        fn join_words(self, words: [u32; 8]) -> __m256i {
            let [a, b, c, d, e, f, g, h] = bytemuck::cast::<_, [i32; 8]>(words);
            _mm256_setr_epi32(a, b, c, d, e, f, g, h)
        }
        fn words(self, a: __m256i) -> [u32; 8] { std::mem::transmute(a) }
        fn entries(self, book: &[u64], indices: [usize; 4]) -> __m256i {
            let [a, b, c, d] = indices;
            // This also checks the indices for `merge_entries`.
            let entries = [book[a], book[b], book[c], book[d]];
            if VNNI { merge_entries(book.as_ptr(), indices) } else { bytemuck::cast(entries) }
        }
        fn short_entries(self, book: &[u64], indices: [usize; 8]) -> __m256i {
            let mut words = [0; 8];
            unrolled!(at in 8 => { words[at] = book[indices[at]] as u32; });
            if !VNNI {
                return self.join_words(words);
            }
            let [a, b, c, d, e, f, g, h] = indices;
            let low = merge_short_entries(book.as_ptr(), [a, b, c, d]);
            _mm256_blend_epi32::<0xf0>(low, merge_short_entries(book.as_ptr(), [e, f, g, h]))
        }
        fn first_lane(self, value: i32) -> __m256i {
            _mm256_setr_epi32(value, 0, 0, 0, 0, 0, 0, 0)
        }
        fn splat_f16(self, bits: u16) -> __m256 { _mm256_cvtph_ps(_mm_set1_epi16(bits as i16)) }
        fn quarter(self, bytes: __m256i, index: usize) -> __m256i {
            let low = _mm256_castsi256_si128(bytes);
            let half = if index < 2 { low } else { _mm256_extracti128_si256::<1>(bytes) };
            _mm256_cvtepi8_epi32(if index % 2 == 1 { _mm_bsrli_si128::<8>(half) } else { half })
        }
        fn widen(self, bytes: &[u8]) -> __m256i { _mm256_cvtepi8_epi16(load_128(bytes)) }
        fn widen_twice(self, bytes: u64) -> __m256i {
            let bytes = _mm_cvtsi64_si128(bytes as i64);
            _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(bytes, bytes))
        }
        fn mul_16(self, a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi16(a, b) }
        fn dot_scaled(
            self, sum: __m256i, codes: __m256i, x: __m256i, subs: (__m256i, usize), signed: bool
        ) -> __m256i {
            let half = match subs.1 / 4 {
                0 => _mm256_permute2x128_si256::<0x00>(subs.0, subs.0),
                _ => _mm256_permute2x128_si256::<0x11>(subs.0, subs.0),
            };
            let first = 0x0100 + 0x0404 * (subs.1 % 4) as i16;
            let source = _mm256_setr_m128i(_mm_set1_epi16(first), _mm_set1_epi16(first + 0x0202));
            let pairs = if signed { self.pairs_signed(codes, x) } else { self.pairs(codes, x) };
            self.dot_16(sum, pairs, _mm256_shuffle_epi8(half, source))
        }
        fn dot_16(self, sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
            if VNNI {
                _mm256_dpwssd_epi32(sum, a, b)
            } else {
                _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
            }
        }
        // Magnitudes compare as their bits do, and NaN is above all others.
        fn largest_magnitude(self, x: &[f32]) -> f32 {
            let mut eight = _mm256_setzero_si256();
            for x in x.chunks_exact(8) {
                let bits = _mm256_loadu_si256(x.as_ptr().cast());
                let magnitudes = _mm256_and_si256(bits, _mm256_set1_epi32(i32::MAX));
                eight = _mm256_max_epu32(eight, magnitudes);
            }
            let high = _mm256_extracti128_si256::<1>(eight);
            let four = _mm_max_epu32(_mm256_castsi256_si128(eight), high);
            let two = _mm_max_epu32(four, _mm_bsrli_si128::<8>(four));
            _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epu32(two, _mm_bsrli_si128::<4>(two))))
        }
        fn round_to_bytes(self, x: &[f32], factor: f32, to: &mut [u8]) -> [i16; 2] {
            let mut ints = [_mm256_setzero_si256(); 4];
            for (ints, x) in ints.iter_mut().zip(x[..32].chunks_exact(8)) {
                let scaled = _mm256_mul_ps(_mm256_loadu_ps(x.as_ptr()), _mm256_set1_ps(factor));
                *ints = _mm256_cvtps_epi32(scaled);
            }
            // Packing works within 128-bit halves, and the permutation restores the order.
            let [a, b, c, d] = ints;
            let packed = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            let bytes = _mm256_permutevar8x32_epi32(packed, order);
            _mm256_storeu_si256(to[..32].as_mut_ptr().cast(), bytes);
            // Only unsigned bytes have an instruction for their sum.
            let raised = _mm256_xor_si256(bytes, _mm256_set1_epi8(i8::MIN));
            let eights = _mm256_sad_epu8(raised, _mm256_setzero_si256());
            let halves = _mm256_add_epi64(eights, _mm256_bsrli_epi128::<8>(eights));
            let (low, high) = (_mm256_cvtsi256_si32(halves), _mm256_extract_epi32::<4>(halves));
            [low as i16 - 16 * 128, high as i16 - 16 * 128]
        }
    }
}

/// Defines a function that loads four entries of a codebook, each into its own lanes under a mask.
/// That takes one instruction for each, and the compiler would turn intrinsics into twice as many.
macro_rules! merge {
    ($name:ident, $broadcast:literal) => {
        /// # Safety
        /// The indices must lie in the book.
        #[inline]
        #[target_feature(enable = "avx512f,avx512vl")]
        unsafe fn $name(book: *const u64, [a, b, c, d]: [usize; 4]) -> __m256i {
            let merged;
            // SAFETY: it reads only the four entries.
            unsafe {
                std::arch::asm!(
                    concat!($broadcast, " {merged}, [{book} + 8 * {}]"),
                    concat!($broadcast, " {merged}{{{second}}}, [{book} + 8 * {}]"),
                    concat!($broadcast, " {merged}{{{third}}}, [{book} + 8 * {}]"),
                    concat!($broadcast, " {merged}{{{fourth}}}, [{book} + 8 * {}]"),
                    in(reg) a, in(reg) b, in(reg) c, in(reg) d,
                    book = in(reg) book, merged = out(ymm_reg) merged,
                    second = in(kreg) 0x22_u16, third = in(kreg) 0x44_u16,
                    fourth = in(kreg) 0x88_u16,
                    options(pure, readonly, nostack, preserves_flags),
                );
            }
            merged
        }
    };
}
merge!(merge_entries, "vpbroadcastq");
merge!(merge_short_entries, "vpbroadcastd");

/// Forces `value` to be computed here. The compiler would defer that, and run out of mask registers.
#[inline]
#[target_feature(enable = "avx512f,avx512vl")]
fn settled(mut value: __m256i) -> __m256i {
    // SAFETY: it does nothing.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags))
    };
    value
}

/// Expands 32 bits to 32 bytes, each of which is nonzero only if its bit is set.
///
/// # Safety
/// The processor must have AVX2.
#[inline(always)]
unsafe fn bits_in_place(bits: u32) -> __m256i {
    let each = 0x0101_0101_0101_0101;
    // SAFETY: the caller's promise.
    unsafe {
        let source = _mm256_setr_epi64x(0, each, 2 * each, 3 * each);
        let bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(bits as i32), source);
        _mm256_and_si256(bytes, _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64))
    }
}

#[inline(always)]
pub fn load_128(bytes: &[u8]) -> __m128i {
    bytemuck::pod_read_unaligned(&bytes[..16])
}
