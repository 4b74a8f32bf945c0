// How a batch's x reaches a warp's registers. A *record* is one tile's width of one vector of x.
//
// Eight f32 columns are too much for every SM to read. So a small `prepare` launch first quantizes
// them into scratch memory, and each warp copies the records of its next chunk while it multiplies
// the current chunk. If x is small, it is quicker for every thread block to quantize x for itself
// (`Layout::local`). Neither is needed if the previous launch hands x over (handover.cuh). For float
// weights x is not quantized at all.
//
// With a norm, x is multiplied by the norm's weights as it is quantized, and y by 1 / rms as it is stored.
#pragma once
#include "batch/matrices.cuh"

// The records that a warp quantizes at once: in `prepare`, and in a block that quantizes all of x.
#ifndef PREPARE_LOADS
#define PREPARE_LOADS 1
#endif
#ifndef LOCAL_LOADS
#define LOCAL_LOADS (4 - FUSE_VECTORS)
#endif

// A thread block of `prepare` must fit in the registers that two blocks of `gemv` leave.
#ifndef PREPARE_WARPS
#define PREPARE_WARPS 4
#endif

// What a thread block works out for the RMS norm.
struct alignas(128) Norms {
  float squares[SMALL_LOCAL_RECORDS];  // the sum of x^2 in each record that the block quantizes
  float factors[8];                    // 1 / rms for each token, times `norm_scale`
};

__device__ inline Norms& norms() {
  __shared__ Norms norms;
  return norms;
}

// A record in global memory. It is padded because L2 serves whole lines far better than parts.
struct alignas(128) Lines : Record {
  alignas(16) float squares[8];  // these add up to the record's sum of x^2
};

class Inputs {
  static constexpr int PIECES = (QUANTIZED ? sizeof(Lines) : sizeof(Record::values)) / 16;

  const Fused& f;
  const Layout& l;
  Scales* tables;  // one for each warp; then come the records
  int warp, member;
  int own;         // the record of this lane's column
  int sources[2];  // where this lane copies columns lane / 8 and 4 more from, in uint4s; or -1

 public:
  __device__ static void plan(Launch& launch, const Fused& f, const Layout& l, const Gpu& gpu) {
    launch.scratch_bytes = Baton::BYTES;
    if (!QUANTIZED || l.local || is_handed(f)) return;
    launch.scratch_bytes += l.inputs * l.units * sizeof(Lines);
    // Two launches' `prepare` blocks wait at once, and an SM has the registers left for only one block.
    launch.prepare_grid =
        min(ceil_div(gpu.sms, 2), ceil_div(l.inputs * l.units, PREPARE_WARPS * PREPARE_LOADS));
    launch.prepare_block = 32 * PREPARE_WARPS;
  }

  // The body of the `prepare` kernel.
  __device__ static void prepare(const Fused& f, const Layout& l) {
    int first = blockIdx.x * PREPARE_WARPS + warp_index();
    quantize<PREPARE_LOADS>(f, l, prepared(f), l.units, first, gridDim.x * PREPARE_WARPS,
                            [] { wait_for_previous_launch(); });
  }

  // For the warp that takes tile number `member` of each chunk.
  __device__ Inputs(const Fused& f, const Layout& l, uint8_t* memory, int member, int column)
      : f(f), l(l), tables((Scales*)memory), warp(warp_index()), member(member) {
    column = min(column, f.tokens - 1);
    own = l.local ? column * (l.units | 1) + member : warp * f.tokens + column;
    if (QUANTIZED && !BY_EIGHTS) settle(own);  // other formats cannot spare the register
  }

  // Run by all WARPS warps. `wait` waits for the previous launch.
  template <class Wait> __device__ void quantize_here(Wait wait) const {
    quantize<LOCAL_LOADS>(f, l, records(), l.units | 1, warp, WARPS, wait);
    sync_warps(15, WARPS);
  }

  // Run by all WARPS warps, once x is quantized. The next barrier makes the factors visible.
  __device__ void work_out_norms() const {
#pragma unroll 1
    for (int token = warp; token < f.tokens; token += WARPS) {
      float sum = 0;
#pragma unroll 1
      for (int unit = threadIdx.x % 32; unit < l.units; unit += 32) {
        int index = token * l.units + unit;
        const float4* parts = (const float4*)prepared(f)[index].squares;
        float4 a = load_fresh_if(!l.local, parts), b = load_fresh_if(!l.local, parts + 1);
        sum +=
            l.local ? norms().squares[index] : a.x + a.y + (a.z + a.w) + (b.x + b.y + (b.z + b.w));
      }
      float mean = warp_sum(sum) * reciprocal(f.cols);
      if (threadIdx.x % 32 == 0) norms().factors[token] = rsqrtf(mean + f.epsilon) * f.norm_scale;
    }
  }

  // Points later calls of `request` at the inputs of `band`.
  __device__ void aim(const Matrices& matrices, const Band& band) {
    // With float weights, no registers are left to hold precomputed parts of this across bands.
    unsigned lane = (QUANTIZED ? threadIdx.x : opaque(threadIdx.x)) % 32;
    int stride = QUANTIZED ? l.units * PIECES : f.cols / 4, first = member * PIECES + lane % 8;
    for (int i = 0, column = lane / 8; i < 2; i++, column += 4) {
      bool exists = band.rows && column < matrices.columns(band.matrix);
      sources[i] = exists ? matrices.input(band.matrix, column) * stride + first : -1;
    }
  }

  // Starts to copy this warp's records for the chunk that begins with tile number `chunk`.
  template <int PAIRS> __device__ void request(int chunk) const {
    int cols = f.cols - (chunk + member) * TILE_COLS, thread = fresh_thread_index(),
        piece = thread & 7;
    const uint4* x = QUANTIZED ? prepared(f)->values : (const uint4*)f.x;
    uint4* to = records()[warp * f.tokens + (thread & 31) / 8u].values + piece;
#pragma unroll
    for (int i = 0; i < (PAIRS + 1) / 2; i++, to += 4 * sizeof(Record) / 16) {
      bool wanted = sources[i] >= 0 && cols > 0;
      const uint4* from = x + unsigned(sources[i] + chunk * PIECES);
      copy_async_if(wanted, to, from);
      copy_async_if(wanted && (QUANTIZED || cols > 32), to + 8, from + 8);
      if (QUANTIZED) copy_async_if(wanted && piece < (MINIMA ? 4 : 2), to + 16, from + 16);
    }
    close_copy_group();
  }

  // Waits for the records of `request`, and loads them into registers.
  template <int PAIRS> __device__ Tile<PAIRS> take(int chunk) const {
    const Record& record = records()[l.local ? (chunk + member < l.units ? own + chunk : 0) : own];
    wait_copy_groups<0>();
    __syncwarp();
    return Tile<PAIRS>(record, tables[warp]);
  }

 private:
  __device__ Record* records() const { return (Record*)(tables + WARPS); }
  __device__ static Lines* prepared(const Fused& f) {
    return (Lines*)(is_handed(f) ? f.quantized_x : (uint8_t*)f.scratch + Baton::BYTES);
  }

  // Run by a whole warp, all of whose lanes have the record's sum.
  __device__ static void store_squares(Lines* records, int index, int lane, float sum) {
    if (lane < 8) records[index].squares[lane] = lane ? 0 : sum;
  }
  __device__ static void store_squares(Record*, int index, int lane, float sum) {
    if (lane == 0) norms().squares[index] = sum;
  }

  // This warp quantizes records `first`, `first + step` and so on, N at a time. The records of
  // neighbouring inputs lie `stride` apart.
  template <int N, class R, class F>
  __device__ static void quantize(const Fused& f, const Layout& l, R* records, int stride,
                                  int first, int step, F before_x) {
    int lane = threadIdx.x % 32, count = l.inputs * l.units;
#pragma unroll 1
    do {
      int starts[N], lefts[N], places[N];
      float4 values[N][2], weights[N][2];
      auto load = [&](float4(&to)[2], const float* from, int left) {
        to[0] = load_fresh_if(left > 0, (const float4*)from);
        to[1] = load_fresh_if(left > 128, (const float4*)from + 32);
      };
#pragma unroll
      for (int i = 0, index = first; i < N; i++, index += step) {
        int input = small_quotient(index, l.units), unit = index - input * l.units;
        int col = unit * TILE_COLS + 4 * lane;
        starts[i] = input * f.cols + col, lefts[i] = index < count ? f.cols - col : 0;
        places[i] = input * stride + unit;
        if (FUSE_VECTORS) load(weights[i], f.norm + col, f.norm ? lefts[i] : 0);
      }
      before_x();
#pragma unroll
      for (int i = 0; i < N; i++) load(values[i], f.x + starts[i], lefts[i]);
      if (is_normed(f))
#pragma unroll
        for (int i = 0, index = first; i < N; i++, index += step) {
          float squares =
              warp_sum(weigh(values[i][0], weights[i][0]) + weigh(values[i][1], weights[i][1]));
          if (index < count) store_squares(records, index, lane, squares);
        }
      Int8X::Quantized done[N];
#pragma unroll
      for (int i = 0; i < N; i++) done[i] = Int8X::quantize(values[i][0], values[i][1]);
#pragma unroll
      for (int i = 0; i < N; i++) store(records[places[i]], done[i], first + i * step < count);
    } while ((first += N * step) < count);
  }

  // Each eight lanes hold two slices of the record: numbers `lane / 8` and `lane / 8 + 4`.
  __device__ static void store(Record& record, const Int8X::Quantized& done, bool wanted) {
    unsigned lane = threadIdx.x % 32, slice = lane / 8;
    int* words = record.word(slice, lane % 8);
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
