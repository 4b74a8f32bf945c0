// x quantized to int8 in shared memory, in blocks of 32 with an f32 scale, as each launch begins.
#pragma once
#include "parts/words.cuh"

// Blocks that share the work of quantizing, each writing its part to all (sm_90).
#ifndef CLUSTER
#define CLUSTER 1
#endif

// Bytes left unused after each 64 values. With none the stride is five 16-byte words, and being
// odd it takes neighbouring lanes to different banks; 48 shows the cost of a power of two.
#ifndef X_GAP
#define X_GAP 0
#endif

// WORDS * 4 neighbouring values.
template <int WORDS> struct XRun {
  int q[WORDS];
  float scale;
  int sum;  // of the quants, to take out a format's offset
};

using XBlock = XRun<8>;

// Two neighbouring blocks.
struct XPair {
  XBlock blocks[2];
};

// 16 values from each of four neighbouring blocks: what q2_K, q3_K and q6_K pack into 16 bytes.
struct XQuarters {
  XRun<4> runs[4];
};

class Int8X {
  struct Stored {
    int4 q[4];
    struct alignas(16) Totals {
      float scales[2];
      int16_t sums[4];  // of each 16
    } totals;
  };
  static constexpr int STRIDE = sizeof(Stored) + X_GAP;

  uint8_t* shared;
  const float* x;
  int cols;

 public:
  __device__ static int bytes(int cols) { return ceil_div(cols, 64) * STRIDE; }

  __device__ Int8X(uint8_t* shared, const float* x, int cols) : shared(shared), x(x), cols(cols) {}

  // Run by the block's first `warps` warps, which may read all of x when it returns. Each thread
  // has BATCH items in flight, so that a usual x takes one trip to L2.
  template <int BATCH = 4> __device__ void stage(int warps) {
    // An item is 8 values, so four neighbouring lanes share a block. Past `cols` they are zeros.
    int items = ceil_div(cols, 64) * 8, threads = 32 * warps * CLUSTER;
    int thread = threadIdx.x / 32 * 32 * CLUSTER + blockIdx.x % CLUSTER * 32 + threadIdx.x % 32;
    for (int first = thread; first / 32 * 32 < items; first += BATCH * threads) {
      float4 values[BATCH][2];
#pragma unroll
      for (int b = 0; b < BATCH; b++) {
        // Two lanes read 32 bytes together, twice: whole sectors, and 16 values between them.
        int item = first + b * threads;
        const float4* from = (const float4*)x + item / 2 * 4 + item % 2;
        values[b][0] = values[b][1] = float4{};
        if (item < cols / 8) values[b][0] = load_fresh(from), values[b][1] = load_fresh(from + 2);
      }
#pragma unroll
      for (int b = 0; b < BATCH; b++) {
        int item = first + b * threads;
        if (item / 32 * 32 < items) quantize(values[b][0], values[b][1], item, item < items);
      }
    }
#if CLUSTER > 1
    cluster_arrive();
    cluster_wait();
#else
    sync_warps(15, warps);
#endif
  }

  // Values 64 * unit and on.
  __device__ XPair pair(int unit) const {
    Stored stored = at(unit);
    XPair pair;
    for (int b = 0; b < 2; b++) {
      XBlock& block = pair.blocks[b];
      unpack(stored.q[2 * b], block.q);
      unpack(stored.q[2 * b + 1], block.q + 4);
      block.scale = stored.totals.scales[b];
      block.sum = stored.totals.sums[2 * b] + stored.totals.sums[2 * b + 1];
    }
    return pair;
  }

  // Of values 128 * (unit / 2) and on, the first or second half of each block.
  __device__ XQuarters quarters(int unit) const {
    XQuarters quarters;
    for (int b = 0; b < 4; b++) {
      const Stored& stored = at(unit / 2 * 2 + b / 2);
      int run = b % 2 * 2 + unit % 2;
      unpack(stored.q[run], quarters.runs[b].q);
      quarters.runs[b].scale = stored.totals.scales[b % 2];
      quarters.runs[b].sum = stored.totals.sums[run];
    }
    return quarters;
  }

 private:
  __device__ const Stored& at(int unit) const { return *(const Stored*)(shared + unit * STRIDE); }

  __device__ static void unpack(int4 v, int* q) { q[0] = v.x, q[1] = v.y, q[2] = v.z, q[3] = v.w; }

  __device__ static float peak(float4 v) {
    return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
  }

  // Adding 1.5 * 2^23 leaves the rounded integer in the low bits, with no slow conversion.
  __device__ static int round_and_pack(float4 v, float factor) {
    auto bits = [=](float value) { return __float_as_uint(fmaf(value, factor, 12582912.f)); };
    uint32_t low = __byte_perm(bits(v.x), bits(v.y), 0x40);
    return __byte_perm(low, __byte_perm(bits(v.z), bits(v.w), 0x40), 0x5410);
  }

  // Run by a whole warp; lanes past the end take part in the shuffles and store nothing.
  __device__ void quantize(float4 a, float4 b, unsigned item, bool store) {
    float largest = fmaxf(peak(a), peak(b));
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
    float factor = largest > 1e-36f ? __fdividef(127.f, largest) : 0.f;
    int first = round_and_pack(a, factor), second = round_and_pack(b, factor);
    int sum = dot4(each_byte(1), first, dot4(each_byte(1), second, 0));
    sum += __shfl_xor_sync(~0u, sum, 1);
    if (!store) return;
    for (int rank = 0; rank < CLUSTER; rank++) {
      uint8_t* place = shared + item / 8 * STRIDE;
#if CLUSTER > 1
      place = in_cluster_block(place, rank);
#endif
      Stored& stored = *(Stored*)place;
      int run = item / 2 % 4;
      int* words = (int*)(stored.q + run) + item % 2;
      words[0] = first, words[2] = second;
      if (item % 2 == 0) stored.totals.sums[run] = sum;
      if (item % 4 == 1) stored.totals.scales[run / 2] = largest * (1.f / 127);
    }
  }
};
