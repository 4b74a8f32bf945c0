// x as each launch quantizes it into shared memory: int8, in quant blocks of 32 with an f32 scale.
#pragma once
#include "parts/load_x.cuh"
#include "parts/slices.cuh"

// The padding after each 64 values and their scales. With 8 bytes the stride is five 16-byte words,
// an odd number, so neighbouring lanes read different banks. With 56 they all read the same banks.
#ifndef X_PAD
#define X_PAD 8
#endif

// WORDS * 4 neighbouring values of x, in registers.
template <int WORDS> struct XRun {
  int q[WORDS];
  float scale;
  int sum;  // of the quants, to take out a format's offset

  __device__ void read(const int4* from, float block_scale) {
    for (int i = 0; i < WORDS; i += 4) {
      int4 v = from[i / 4];
      q[i] = v.x, q[i + 1] = v.y, q[i + 2] = v.z, q[i + 3] = v.w;
    }
    scale = block_scale;
    sum = 0;
    for (int word : q) sum = dot4(each_byte(1), word, sum);
  }
};

using XBlock = XRun<8>;

// The sums of two neighbouring runs of WORDS words of x, from word `first`, as two 16-bit values.
template <int WORDS> __device__ inline int two_sums(const XBlock& x, int first = 0) {
  int sums[2] = {};
  for (int i = 0; i < 2 * WORDS; i++)
    sums[i / WORDS] = dot4(each_byte(1), x.q[first + i], sums[i / WORDS]);
  return __byte_perm(sums[0], sums[1], 0x5410);
}

// Two neighbouring quant blocks of x.
struct XPair {
  XBlock blocks[2];
};

// 16 values from each of four neighbouring quant blocks of x, as parts/k_quarters.cuh needs them.
struct XQuarters {
  XRun<4> runs[4];
};

// x is loaded by `load_pairs`, so eight lanes share a quant block, and each lane has part of two blocks.
class Int8X {
  static constexpr int QUANT_BYTES = 64, STRIDE = QUANT_BYTES + 2 * sizeof(float) + X_PAD;

  const uint8_t* shared;
  const float4* x;
  unsigned vectors;
  unsigned vector, to_word;         // this lane's first vector, and where its quants go
  unsigned scale_vector, to_scale;  // a vector of the block whose scale this lane stores, and where

 public:
  __device__ static int bytes(int values, bool = false) { return ceil_div(values, 64) * STRIDE; }

  // x holds `inputs` vectors of `cols` values, one after another.
  __device__ Int8X(uint8_t* shared, const float* x, unsigned cols, int inputs = 1)
      : shared(shared), x((const float4*)x), vectors(inputs * cols / 4) {
    unsigned lane = threadIdx.x % 32, address = shared_address(shared);
    vector = first_vector();
    to_word = address + vector / 16 * STRIDE + vector % 16 * 4;
    scale_vector = vector + (upper() ? 32 : 0);
    to_scale = address + scale_vector / 16 * STRIDE + QUANT_BYTES + scale_vector / 8 % 2 * 4;
    if (lane % 4) scale_vector = 1 << 30;
    settle(vectors, vector, to_word, scale_vector, to_scale);
  }

  // Quantizes x. Run by the thread block's first `warps` warps, which may read all of x afterwards.
  // A lane loads BATCH pairs of vectors at once, so that a usual x takes one trip to L2, and
  // quantizes TOGETHER pairs at once, so that their shuffles overlap. `meanwhile` is called after
  // the first loads are issued.
  template <int BATCH, int TOGETHER, class F> __device__ void stage(int warps, F meanwhile) const {
    unsigned step = 64 * warps * CLUSTER, start = 0;
#pragma unroll 1
    do {
      float4 values[BATCH][2];
      load_pairs(values, x, vector + start, step, vectors);
      if (start == 0) meanwhile();
      quantize_all<TOGETHER>(values, start, step);
    } while ((start += BATCH * step) < vectors);
#if CLUSTER > 1
    cluster_arrive();
    cluster_wait();
#else
    sync_warps(15, warps);
#endif
  }

  // Like `stage`, for an x that is already wholly in registers.
  template <int TOGETHER, int INPUTS, int PAIRS>
  __device__ void stage_from(int warps, const float4 (&values)[INPUTS][PAIRS][2]) const {
    Int8X part = *this;
#pragma unroll
    for (unsigned i = 0, each = vectors / INPUTS; i < INPUTS; i++)
      part.vectors = (i + 1) * each, part.quantize_all<TOGETHER>(values[i], i * each, 64 * warps);
    sync_warps(15, warps);
  }

  // The 64 values from number 64 * unit.
  __device__ XPair pair(int unit) const {
    XPair pair;
    pair.blocks[0].read(quants(unit), scales(unit).x);
    pair.blocks[1].read(quants(unit) + 2, scales(unit).y);
    return pair;
  }

  // The first or second half, by unit % 2, of each of the four quant blocks from value 128 * (unit / 2).
  __device__ XQuarters quarters(int unit) const {
    XQuarters quarters;
    for (int i = 0; i < 2; i++) {
      int stored = unit / 2 * 2 + i;
      quarters.runs[2 * i].read(quants(stored) + unit % 2, scales(stored).x);
      quarters.runs[2 * i + 1].read(quants(stored) + 2 + unit % 2, scales(stored).y);
    }
    return quarters;
  }

  // Values 4i to 4i + 3 of a quant block, and that block's scale.
  __device__ int word(unsigned block, int i) const {
    return ((const int*)quants(block / 2))[block % 2 * 8 + i];
  }
  __device__ float scale(unsigned block) const {
    return block % 2 ? scales(block / 2).y : scales(block / 2).x;
  }

  struct Quantized {
    int words[2];
    float scale;  // the first block's in the lower four of eight lanes, the second's in the upper
  };

  __device__ static bool upper() { return threadIdx.x & 4; }

  // Run by a whole warp, since lanes past the end of x take part in the shuffles. This is on every
  // launch's critical path, so the two quant blocks get separate shuffles, which keeps each chain short.
  __device__ static Quantized quantize(float4 a, float4 b) {
    float scales[] = {peak(a), peak(b)};
#pragma unroll
    for (int offset = 4; offset; offset /= 2)
      for (float& largest : scales) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, offset));
    // The addend gives a block of zeros a scale that can be inverted.
    for (float& scale : scales) scale = fmaf(scale, 1.f / 127, 2e-38f);
    return {{round_and_pack(a, reciprocal(scales[0])), round_and_pack(b, reciprocal(scales[1]))},
            upper() ? scales[1] : scales[0]};
  }

 private:
  __device__ const int4* quants(int unit) const { return (const int4*)(shared + unit * STRIDE); }
  __device__ float2 scales(int unit) const { return *(const float2*)(quants(unit) + 4); }

  __device__ static float peak(float4 v) {
    return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
  }

  // Adding 1.5 * 2^23 leaves the rounded integer in the low bits, with no slow conversion.
  __device__ static int round_and_pack(float4 v, float factor) {
    auto bits = [=](float value) { return __float_as_uint(fmaf(value, factor, 12582912.f)); };
    uint32_t low = __byte_perm(bits(v.x), bits(v.y), 0x40);
    return __byte_perm(low, __byte_perm(bits(v.z), bits(v.w), 0x40), 0x5410);
  }

  template <int TOGETHER, int PAIRS>
  __device__ void quantize_all(const float4 (&v)[PAIRS][2], unsigned start, unsigned step) const {
#pragma unroll
    for (int first = 0; first < PAIRS; first += TOGETHER) {
      if (first && start + first * step >= vectors) break;
      Quantized done[TOGETHER];
#pragma unroll
      for (int i = 0; i < TOGETHER && first + i < PAIRS; i++)
        done[i] = quantize(v[first + i][0], v[first + i][1]);
#pragma unroll
      for (int i = 0; i < TOGETHER && first + i < PAIRS; i++)
        store(done[i], start + (first + i) * step);
    }
  }

  // `offset` counts vectors from this lane's first.
  __device__ void store(const Quantized& done, unsigned offset) const {
    unsigned bytes = offset / 16 * STRIDE;
    store_shared_if(vector + offset < vectors, to_word + bytes, done.words[0]);
    store_shared_if(vector + offset + 32 < vectors, to_word + bytes + 2 * STRIDE, done.words[1]);
    store_shared_if(scale_vector + offset < vectors, to_scale + bytes, __float_as_int(done.scale));
  }
};

// Defaults for the quantized formats: a unit is 64 weights, and multiplies 64 neighbouring values of x.
struct Int8Format {
  static constexpr int UNIT = 64;
  static constexpr bool SLOW = false, TIGHT = false;
  static constexpr int LONG_STAGE_KB = 0;
  using Activations = Int8X;
  using X = XPair;

  __device__ static X unit_x(const Activations& xs, int unit, int first_unit = 0) {
    return xs.pair(first_unit + unit);
  }

  __device__ static int warp_bytes(unsigned row_bytes, int units) { return 32 * row_bytes / units; }

  template <class R> __device__ static Minima<0> minima(const R&, int) { return {}; }
};
