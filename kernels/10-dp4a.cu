// dp4a: ggml's own blocks, x quantized to int8 in the kernel, and integer dot products.
//
// As int8, x takes a quarter of the bytes, and four products take one instruction. One thread block
// on each SM quantizes x once, then its warps work through the rows. A warp reads a stretch of its
// row with aligned 16-byte loads, and passes it through shared memory so that each lane gets whole
// *units* of 64 weights. The next stretch is loaded while the current one is multiplied.
//
// qgemv-interface: 1
// qgemv-types: q8_0 q4_0
// qgemv-features: int8
#include "parts/format.cuh"

#ifndef WARPS
#define WARPS 32
#endif

// The bytes of one load: 16 or 4. With 4 the registers spill, which costs more than the narrow loads do.
#ifndef LOAD_BYTES
#define LOAD_BYTES 16
#endif

#if LOAD_BYTES == 16
using Load = uint4;
#else
using Load = uint32_t;
__device__ inline Load load_weights(const Load* p) { return __ldg(p); }
#endif

// A stretch is a little over 2 KB: with all warps loading, enough in flight to keep memory busy.
constexpr int UNIT_BYTES = UNIT / BLOCK_LEN * BLOCK_BYTES;
constexpr int LANE_UNITS = 72 / UNIT_BYTES, STRETCH_UNITS = 32 * LANE_UNITS;
constexpr int STRETCH_BYTES = STRETCH_UNITS * UNIT_BYTES, BUFFER_BYTES = STRETCH_BYTES + 32;
constexpr int LANE_LOADS = BUFFER_BYTES / LOAD_BYTES / 32 + 1;

__device__ Launch plan(Gemv g, Gpu gpu) {
  int x_bytes = Activations::bytes(g.cols);
  int warps = max(1, min(WARPS, (gpu.shared_per_block - x_bytes) / BUFFER_BYTES));
  return {min(gpu.sms, g.rows), 32 * warps, x_bytes + warps * BUFFER_BYTES};
}

// A stretch of a row in a warp's registers, widened to whole loads at both ends.
struct Stretch {
  Load loads[LANE_LOADS];
  int skew, count;

  __device__ void fetch(const Gemv& g, int row, int first_unit) {
    int offset = first_unit * UNIT_BYTES;
    const uint8_t* start = g.w + row * g.row_bytes() + offset;
    skew = (uint64_t)start % LOAD_BYTES;
    count = ceil_div(skew + min(STRETCH_BYTES, (int)g.row_bytes() - offset), LOAD_BYTES);
#pragma unroll
    for (int i = 0, at = threadIdx.x % 32; i < LANE_LOADS; i++, at += 32)
      if (at < count) loads[i] = load_weights((const Load*)(start - skew) + at);
  }

  // Copies the stretch to the warp's buffer in shared memory, and returns where it begins there.
  __device__ const uint8_t* spill(uint8_t* buffer) const {
    __syncwarp();
#pragma unroll
    for (int i = 0, at = threadIdx.x % 32; i < LANE_LOADS; i++, at += 32)
      if (at < count) ((Load*)buffer)[at] = loads[i];
    __syncwarp();
    return buffer + skew;
  }
};

template <bool WHOLE> __device__ inline void multiply_rows(const Gemv& g) {
  uint8_t* shared = shared_memory();
  int warps = blockDim.x / 32, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int units = ceil_div(g.cols, UNIT), row = warp * gridDim.x + blockIdx.x, step = warps * gridDim.x;

  Stretch next;
  Activations xs(shared + warps * BUFFER_BYTES, g.x, g.cols);
  xs.stage<2, 1>(warps, [&] {
    if (row < g.rows) next.fetch(g, row, 0);
  });

  for (; row < g.rows; row += step) {
    float sum = 0;
    for (int first = 0; first < units; first += STRETCH_UNITS) {
      const uint8_t* stretch = next.spill(shared + warp * BUFFER_BYTES);
      bool row_ends = first + STRETCH_UNITS >= units;
      int next_row = row_ends ? row + step : row;
      if (next_row < g.rows) next.fetch(g, next_row, row_ends ? 0 : first + STRETCH_UNITS);
      for (int i = 0, unit = lane; i < LANE_UNITS && first + unit < units; i++, unit += 32)
        sum += unit_dot<WHOLE>(stretch, unit, unit_x(xs, first + unit), g.cols - first * UNIT);
    }
    sum = warp_sum(sum);
    if (lane == 0) g.y[row] = sum;
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) gemv(Gemv g) {
  g.cols % UNIT ? multiply_rows<false>(g) : multiply_rows<true>(g);
}
