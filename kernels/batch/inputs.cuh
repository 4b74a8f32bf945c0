// How x reaches a warp's registers.
//
// Eight f32 columns are too much for every SM to read. So a small launch before quantizes them into
// scratch memory, and each warp copies the records of its next chunk while it multiplies this one.
// A small x is quicker quantized by every block for itself, and float weights meet x as it is.
#pragma once
#include "batch/matrices.cuh"

// The records that a warp quantizes at once: in the launch before, and in a block with all of x.
#ifndef PREPARE_LOADS
#define PREPARE_LOADS 1
#endif
#ifndef LOCAL_LOADS
#define LOCAL_LOADS 4
#endif

// Blocks of the launch before must fit in the registers that two of `gemv` leave.
#ifndef PREPARE_WARPS
#define PREPARE_WARPS 4
#endif

class Inputs {
  // L2 serves whole lines far better than parts of them.
  struct alignas(128) Lines : Record {};
  static constexpr int PIECES = (QUANTIZED ? sizeof(Lines) : sizeof(Record::values)) / 16;

  const Gemv& g;
  const Layout& l;
  Scales* tables;  // one for each warp; then come the records
  int warp, member;
  int own;         // the record of this lane's column
  int sources[2];  // of its copies for columns lane / 8 and 4 more, in 16 bytes; negative if none

 public:
  __device__ static void plan(Launch& launch, const Layout& l, const Gpu& gpu) {
    launch.scratch_bytes = Baton::BYTES;
    if (!QUANTIZED || l.local) return;
    launch.scratch_bytes += l.inputs * l.units * sizeof(Lines);
    // Those of two launches wait at once, and an SM has registers left for one block.
    launch.prepare_grid =
        min(ceil_div(gpu.sms, 2), ceil_div(l.inputs * l.units, PREPARE_WARPS * PREPARE_LOADS));
    launch.prepare_block = 32 * PREPARE_WARPS;
  }

  // All that the launch before does.
  __device__ static void prepare(const Gemv& g, const Layout& l) {
    int first = blockIdx.x * PREPARE_WARPS + warp_index();
    quantize<PREPARE_LOADS>(g, l, prepared(g), l.units, first, gridDim.x * PREPARE_WARPS,
                            [] { wait_for_previous_launch(); });
  }

  // For the warp that takes tile number `member` of each chunk.
  __device__ Inputs(const Gemv& g, const Layout& l, uint8_t* memory, int member, int column)
      : g(g), l(l), tables((Scales*)memory), warp(warp_index()), member(member) {
    column = min(column, g.batch - 1);
    own = l.local ? column * (l.units | 1) + member : warp * g.batch + column;
    if (QUANTIZED && !BY_EIGHTS) settle(own);  // the others have no register to spare for it
  }

  // Run by all WARPS warps, after the wait.
  __device__ void quantize_here() const {
    quantize<LOCAL_LOADS>(g, l, records(), l.units | 1, warp, WARPS, [] {});
    sync_warps(15, WARPS);
  }

  // Makes later requests those for `band`.
  __device__ void aim(const Matrices& matrices, const Band& band) {
    // x as floats leaves no registers to keep part of this for every band.
    unsigned lane = (QUANTIZED ? threadIdx.x : opaque(threadIdx.x)) % 32;
    int stride = QUANTIZED ? l.units * PIECES : g.cols / 4, first = member * PIECES + lane % 8;
    for (int i = 0, column = lane / 8; i < 2; i++, column += 4) {
      bool exists = band.rows && column < matrices.columns(band.matrix);
      sources[i] = exists ? matrices.input(band.matrix, column) * stride + first : -1;
    }
  }

  // Starts to bring this warp's part of the chunk that begins with tile number `chunk`.
  template <int PAIRS> __device__ void request(int chunk) const {
    int cols = g.cols - (chunk + member) * TILE_COLS, piece = threadIdx.x % 8;
    const uint4* x = (QUANTIZED ? prepared(g)->values : (const uint4*)g.x) + chunk * PIECES;
    uint4* to = records()[warp * g.batch + threadIdx.x % 32 / 8].values + piece;
#pragma unroll
    for (int i = 0; i < (PAIRS + 1) / 2; i++, to += 4 * sizeof(Record) / 16) {
      bool wanted = sources[i] >= 0 && cols > 0;
      copy_async_if(wanted, to, x + sources[i]);
      copy_async_if(wanted && (QUANTIZED || cols > 32), to + 8, x + sources[i] + 8);
      if (QUANTIZED)
        copy_async_if(wanted && piece < (MINIMA ? 4 : 2), to + 16, x + sources[i] + 16);
    }
    close_copy_group();
  }

  // Takes that part, once it is there.
  template <int PAIRS> __device__ Tile<PAIRS> take(int chunk) const {
    const Record& record = records()[l.local ? (chunk + member < l.units ? own + chunk : 0) : own];
    wait_copy_groups<0>();
    __syncwarp();
    return Tile<PAIRS>(record, tables[warp]);
  }

 private:
  __device__ Record* records() const { return (Record*)(tables + WARPS); }
  __device__ static Lines* prepared(const Gemv& g) {
    return (Lines*)((uint8_t*)g.scratch + Baton::BYTES);
  }

  // This warp makes records `first`, `first + step` and so on, N at a time. Those of neighbouring
  // inputs lie `stride` apart.
  template <int N, class R, class F>
  __device__ static void quantize(const Gemv& g, const Layout& l, R* records, int stride, int first,
                                  int step, F before_x) {
    int lane = threadIdx.x % 32, count = l.inputs * l.units;
    float per_unit = reciprocal(l.units);
#pragma unroll 1
    do {
      int starts[N], lefts[N], places[N];
#pragma unroll
      for (int i = 0, index = first; i < N; i++, index += step) {
        int input = (index + 0.5f) * per_unit, unit = index - input * l.units;
        int col = unit * TILE_COLS + 4 * lane;
        starts[i] = input * g.cols + col, lefts[i] = index < count ? g.cols - col : 0;
        places[i] = input * stride + unit;
      }
      before_x();
      float4 values[N][2];
#pragma unroll
      for (int i = 0; i < N; i++) {
        values[i][0] = load_fresh_if(lefts[i] > 0, (const float4*)(g.x + starts[i]));
        values[i][1] = load_fresh_if(lefts[i] > 128, (const float4*)(g.x + starts[i]) + 32);
      }
      Int8X::Quantized done[N];
#pragma unroll
      for (int i = 0; i < N; i++) done[i] = Int8X::quantize(values[i][0], values[i][1]);
#pragma unroll
      for (int i = 0; i < N; i++) store(records[places[i]], done[i], first + i * step < count);
    } while ((first += N * step) < count);
  }

  // Eight lanes have slice `lane / 8`, and the one four after it.
  __device__ static void store(Record& record, const Int8X::Quantized& done, bool wanted) {
    unsigned lane = threadIdx.x % 32, slice = lane / 8;
    unsigned reader = BY_EIGHTS ? lane / 2 % 4 : lane % 4,
             word = BY_EIGHTS ? lane % 2 : lane / 4 % 2;
    int* words = (int*)(record.values + slice / 2 * 4 + reader) + slice % 2 * 2 + word;
    if (wanted) words[0] = done.words[0], words[32] = done.words[1];
    if (wanted && lane % 4 == 0) record.scales[slice + lane % 8] = done.scale;
    if constexpr (MINIMA > 0) {
      int first = dot4(each_byte(1), done.words[0], 0),
          second = dot4(each_byte(1), done.words[1], 0);
      int sum = (lane % 2 ? second : first) + __shfl_xor_sync(~0u, lane % 2 ? first : second, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      if (wanted && lane % 4 < 2) record.sums[lane % 2 * 8 + lane / 4] = sum;
    }
  }
};
