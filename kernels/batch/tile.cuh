// A *tile* is what one warp multiplies at a time: 16 rows of TILE_COLS weights, by 8 columns of x.
//
// In the fragment layout of `mma`, lane 4g + t reads rows g and g + 8 and column g, and ends up
// with those rows' sums for columns 2t and 2t + 1.
#pragma once
#include "parts/format.cuh"
#include "parts/int8_x.cuh"

// BY_EIGHTS marks the codebook formats, where a lane has eight neighbouring weights (parts/slices.cuh).
constexpr bool QUANTIZED = BLOCK_LEN > 1, BY_EIGHTS = CODEBOOK_BYTES<Format> > 0;
constexpr int TILE_ROWS = 16, TILE_COLS = QUANTIZED ? 256 : 64;
constexpr int TILE_BYTES = TILE_COLS / BLOCK_LEN * BLOCK_BYTES;  // of one row

// Whether a tile with `cols` weights left in its rows is full and aligned, and so takes the fast path.
__device__ inline bool is_whole(int cols, int row_bytes) {
  return BLOCK_LEN == TILE_COLS || (cols >= TILE_COLS && row_bytes % 4 == 0);
}

// TILE_COLS values of one vector of x. Its size puts neighbouring records in different banks.
struct Record {
  // Lane t of four reads entries t, t + 4 and so on. Each is four floats, or its quants of two slices.
  uint4 values[16];
  float scales[8];
  int16_t sums[16];  // of each 16 quants

  // Where quants 4i to 4i + 3 of a slice lie.
  __device__ int* word(unsigned slice, unsigned i) {
    unsigned reader = BY_EIGHTS ? i / 2 : i % 4;
    return (int*)(values + slice / 2 * 4 + reader) + slice % 2 * 2 + (BY_EIGHTS ? i % 2 : i / 4);
  }
};

// Splits `value` into two floats whose sum, even after both are cut to tf32, is within 2^-22 of it.
__device__ inline float2 split_tf32(float value) {
  float high = __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1fff);
  return {high, value - high};
}

__device__ inline void add_scaled(float4& sums, float4 values, float upper, float lower) {
  sums.x += values.x * upper, sums.y += values.y * upper;
  sums.z += values.z * lower, sums.w += values.w * lower;
}

// Rows must lie an odd multiple of this many bytes apart, or their loads have bank conflicts.
constexpr int PITCH = QUANTIZED ? 16 : 16 * BLOCK_BYTES;

// A warp's scales of x, by slice and column.
using Scales = float[8][8];

// The format's codebook, if it has one, in shared memory.
__device__ inline uint32_t* codebook() {
  __shared__ uint4 copy[CODEBOOK_BYTES<Format> ? CODEBOOK_BYTES<Format> / 16 : 1];
  return CODEBOOK_BYTES<Format> ? (uint32_t*)copy : nullptr;
}

// Run by the whole block, before a barrier.
template <class F = Format> __device__ inline void copy_codebook() {
  if constexpr (CODEBOOK_BYTES<F> > 0)
    for (int i = threadIdx.x; i < F::ENTRIES / 4; i += blockDim.x)
      ((uint4*)codebook())[i] = __ldg((const uint4*)F::codebook() + i);
}

#if BLOCK_LEN > 1
constexpr int MINIMA = decltype(Format::minima(RowBytes<4>{}, 0))::COUNT;

// Most of the work is scaling each slice's sums. So with fewer than 4 PAIRS of columns in use, the
// spare columns take the next slices. A column's x is zeros for all slices but its own, so several
// slices accumulate in one fragment, and one round of scaling serves them all.
template <int PAIRS> class Tile {
  static constexpr int TOGETHER = 4 / PAIRS;
  static constexpr bool HOLDS_SCALES = PAIRS < 4 && !BY_EIGHTS;

  // Added to an integer sum, this makes it the bits of MAGIC + sum, with no slow conversion.
  static constexpr int MAGIC_BITS = 0x4b400000;
  static constexpr float MAGIC = 12582912;

  alignas(16) uint2 quants[8];
  const float* scales;                 // x's scales for this lane's two columns
  float2 own_scales[8 / TOGETHER];     // those scales in registers, with HOLDS_SCALES
  float2 x_sums[MINIMA ? MINIMA : 1];  // x's sums for this lane's minima, split for tf32

  // Which of the TOGETHER slices in a fragment this lane scales.
  __device__ static int turn() { return threadIdx.x % 4 / PAIRS; }

 public:
  __device__ static int column() { return threadIdx.x / 4 % (2 * PAIRS); }

  // Run by a whole warp. `record` is the record of `column()`, and may be overwritten afterwards.
  __device__ Tile(const Record& record, Scales& table) {
    unsigned thread = fresh_thread_index(), t = thread % 4, g = thread % 32 / 4;
    float2 own = ((const float2*)record.scales)[t];
    const uint4* values = record.values + t;
#pragma unroll
    for (int b = 0; b < 8; b++) {
      const uint2* half = (const uint2*)(values + b / 2 * 4) + b % 2;
      if (TOGETHER > 1) quants[b] = load_shared_if(g / (2 * PAIRS) == b % TOGETHER, half);
      else if (b % 2 == 0) *(uint4*)(quants + b) = values[2 * b];
    }
    [[maybe_unused]] short4 runs = g < 2 * PAIRS ? ((const short4*)record.sums)[t] : short4{};
    if constexpr (MINIMA == 2) {
      x_sums[0] = split_tf32(own.x * (runs.x + runs.y));
      x_sums[1] = split_tf32(own.y * (runs.z + runs.w));
    } else if constexpr (MINIMA == 4) {
      x_sums[0] = split_tf32(own.x * runs.x), x_sums[1] = split_tf32(own.x * runs.y);
      x_sums[2] = split_tf32(own.y * runs.z), x_sums[3] = split_tf32(own.y * runs.w);
    }
    table[2 * t][g] = own.x, table[2 * t + 1][g] = own.y;
    scales = &table[turn()][t % PAIRS * 2];
    __syncwarp();
    if (HOLDS_SCALES)
#pragma unroll
      for (int b = 0; b < 8; b += TOGETHER)
        own_scales[b / TOGETHER] = *(const float2*)(scales + 8 * b);
  }

  // Multiplies the first `cols` weights of two rows. The bytes after those weights may read as NaN.
  template <bool WHOLE>
  __device__ float4 multiply(const uint8_t* upper, const uint8_t* lower, int cols) const {
    constexpr int BYTES = WHOLE ? TILE_BYTES : BLOCK_BYTES;
    float4 sums = of_rows<BYTES & -BYTES>(upper, lower, WHOLE ? 8 : min(8, cols / 32));
#pragma unroll
    for (int offset = PAIRS; offset < 4; offset *= 2) {
      auto across = [=](float value) { return __shfl_xor_sync(~0u, value, offset); };
      add_scaled(sums, {across(sums.x), across(sums.y), across(sums.z), across(sums.w)}, 1, 1);
    }
    return sums;
  }

 private:
  template <int ALIGN>
  __device__ float4 of_rows(const uint8_t* first, const uint8_t* second, int slices) const {
    const RowBytes<ALIGN> upper{first, codebook()}, lower{second, codebook()};
    float4 own{};
#pragma unroll
    for (int b = 0; b < 8; b += TOGETHER) {
      uint4 w[TOGETHER];
#pragma unroll
      for (int i = 0; i < TOGETHER; i++) {
        uint2 u = Format::slice(upper, b + i).quants, l = Format::slice(lower, b + i).quants;
        w[i] = {u.x, l.x, u.y, l.y};
      }
      // Past the row's end x is zeros, so any scale will do but a NaN.
      int mine = slices == 8 ? b | turn() : min(b | turn(), slices - 1);
      float4 dots = scaled(w, b, Format::slice(upper, mine), Format::slice(lower, mine));
      float2 x = HOLDS_SCALES ? own_scales[b / TOGETHER] : *(const float2*)(scales + 8 * b);
      own = {own.x + dots.x * x.x, own.y + dots.y * x.y, own.z + dots.z * x.x,
             own.w + dots.w * x.y};
    }
    float above = factor(Format::slice(upper, 0)), below = factor(Format::slice(lower, 0));
    float4 sums{own.x * above, own.y * above, own.z * below, own.w * below};

    // The minima times the sums of x are one more small product.
    if constexpr (MINIMA > 0) {
      int t = threadIdx.x % 4;
      auto u = Format::minima(upper, t), l = Format::minima(lower, t);
      if (slices < 8 && 2 * t >= slices) u.of[0] = l.of[0] = 0;
      if (slices < 8 && 2 * t + 1 >= slices) u.of[1] = l.of[1] = 0;
      own = {};
#pragma unroll
      for (int i = 0; i < MINIMA; i += 2) {
        float4 minima{u.of[i], l.of[i], u.of[i + 1], l.of[i + 1]};
        multiply_tf32(own, minima, {x_sums[i].y, x_sums[i + 1].y});
        multiply_tf32(own, minima, {x_sums[i].x, x_sums[i + 1].x});
      }
      add_scaled(sums, own, u.factor, l.factor);
    }
    return sums;
  }

  template <int BITS> __device__ static float factor(Slice<BITS> slice) {
    return slice.factor / (256 >> BITS);
  }
  template <int BITS, class S> __device__ static float factor(SplitSlice<BITS, S> slice) {
    return slice.factor / (256 >> BITS);
  }

  // `start` + the products of the quants `w` with those of x, from slice `b` on.
  __device__ int4 dots(const uint4* w, int b, int start) const {
    int4 sums{start, start, start, start};
#pragma unroll
    for (int i = 0; i < TOGETHER; i++) multiply_bytes(sums, w[i], quants[b + i]);
    return sums;
  }

  // `dots` times this lane's scales of W. MAGIC times a scale is exact, so one FMA both removes
  // MAGIC and applies the scale, with a single rounding.
  template <int BITS>
  __device__ float4 scaled(const uint4* w, int b, Slice<BITS> u, Slice<BITS> l) const {
    int4 d = dots(w, b, MAGIC_BITS);
    auto of = [](int dot, float scale) { return fmaf(__int_as_float(dot), scale, -MAGIC * scale); };
    return {of(d.x, u.scale), of(d.y, u.scale), of(d.z, l.scale), of(d.w, l.scale)};
  }

  __device__ float4 scaled(const uint4* w, int b, WideSlice u, WideSlice l) const {
    int4 d = dots(w, b, 0);
    return {d.x * u.scale, d.y * u.scale, d.z * l.scale, d.w * l.scale};
  }

  template <int BITS, class S>
  __device__ float4 scaled(const uint4* w, int b, SplitSlice<BITS, S> u,
                           SplitSlice<BITS, S> l) const {
    int4 low{}, high{};
#pragma unroll
    for (int i = 0; i < TOGETHER; i++) {
      const uint2 x = quants[b + i];
      if constexpr (BY_EIGHTS) {
        multiply_bytes(low, w[i], x);
        multiply_bytes(high, quad_lane() < 2 ? uint4{} : w[i], x);
      } else {
        multiply_bytes(low, {w[i].x, w[i].y}, x.x);
        multiply_bytes(high, {w[i].z, w[i].w}, x.y);
      }
    }
    auto of = [](int first, int second, S scales) {
      // With BY_EIGHTS, `low` is the sum over all 32 weights, and not just the first 16.
      return float(first * scales.x + second * (BY_EIGHTS ? scales.y - scales.x : scales.y));
    };
    return {of(low.x, high.x, u.scales), of(low.y, high.y, u.scales), of(low.z, high.z, l.scales),
            of(low.w, high.w, l.scales)};
  }
};
#else
constexpr int MINIMA = 0;

// The tile for float weights. tf32 holds a weight of 8 or 16 bits exactly. x, and an f32 weight,
// are each split into two tf32 values.
template <int> class Tile {
  float2 values[16];

 public:
  __device__ static int column() { return threadIdx.x / 4 % 8; }

  __device__ Tile(const Record& record, Scales&) {
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      float4 four = ((const float4*)record.values)[i + threadIdx.x % 4];
      values[i] = split_tf32(four.x), values[i + 1] = split_tf32(four.y);
      values[i + 2] = split_tf32(four.z), values[i + 3] = split_tf32(four.w);
    }
    __syncwarp();
  }

  template <bool>
  __device__ float4 multiply(const uint8_t* upper, const uint8_t* lower, int cols) const {
    // The tensor cores round towards zero, so they are given only short sums.
    float4 large{}, small{};
#pragma unroll
    for (int first = 0; first < 16; first += 4) {
      if (first == 8 && cols < TILE_COLS) break;
      int at = (first + threadIdx.x % 4) * 4 * BLOCK_BYTES;
      const Words<4 * BLOCK_BYTES, 4 * BLOCK_BYTES> u(upper + at), l(lower + at);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        float2 a = parts(u, i), b = parts(l, i), c = parts(u, i + 1), d = parts(l, i + 1);
        float2 even = values[first + i], odd = values[first + i + 1];
        multiply_tf32(large, {a.x, b.x, c.x, d.x}, {even.x, odd.x});
        multiply_tf32(small, {a.x, b.x, c.x, d.x}, {even.y, odd.y});
        if (BLOCK_BYTES == 4) multiply_tf32(small, {a.y, b.y, c.y, d.y}, {even.x, odd.x});
      }
    }
    add_scaled(large, small, 1, 1);
    constexpr float FACTOR = Format::FACTOR;
    return {large.x * FACTOR, large.y * FACTOR, large.z * FACTOR, large.w * FACTOR};
  }

 private:
  template <class W> __device__ static float2 parts(const W& w, int i) {
    float value = Format::word_weight(w.words[i / Format::PER_WORD], i % Format::PER_WORD);
    return BLOCK_BYTES == 4 ? split_tf32(value) : float2{value, 0};
  }
};
#endif
