// attention: all that lies between one token's q, k, v launch and its output projection.
//
// llama.cpp takes five to seven launches for this, and memory idles through them. Here a block has
// the query heads of one KV head. Before its wait it fetches the first cached cells and works out
// rope's angles. After it, little is left but two small products on the tensor cores.
//
// This token's own cell is not in the cache at that time. So the warp that comes upon its column
// leaves it out of the tile, and it joins that block's softmax at the end, as does a sink.
//
// qgemv-interface: 3
// qgemv-types: f16
// qgemv-features: half
// qgemv-needs: sm_90
#include "parts/ptx.cuh"
#include "step.h"

using qgemv::step::Attention;

// The file is compiled for each size, since the code of a whole layer must stay in an SM's cache.
constexpr int SIZE = HEAD_SIZE;
constexpr int WARPS = 8;
constexpr int HEADS = 8;  // of a block: the upper rows of an mma tile
constexpr int TILE = 16;  // the cells that a warp takes at a time

// Part of a softmax: the largest score, the sum of exp(score - largest), and the values so weighted.
template <int WIDTH> struct alignas(16) Part {
  float largest[HEADS], sum[HEADS];
  float values[HEADS][WIDTH + 8];
};

// Rows are padded by 16 bytes, which spreads a column over the banks.
struct alignas(16) Shared {
  struct Tile {
    uint16_t keys[TILE][SIZE + 8], values[TILE][SIZE + 8];
  };
  union {
    Tile tile;
    Part<SIZE> part;
  } warps[WARPS];
  uint16_t q[HEADS][SIZE + 8];
  float own_scores[HEADS];
  float own_mask;  // of this token's cell, if it is among this block's columns
  int is_last;
};

// What a block leaves for the last of its splits to end. All sizes of head share this memory.
struct Handover {
  int ended;  // in the first split's
  Part<128> part;
};

struct Arguments {
  Attention attention;
  Handover* handovers;
  int splits;       // the blocks that share a head's cells
  float log2_step;  // of the angle, from one of rope's pairs to the next
};

constexpr float LEAST_SCORE = -1e30f;

// NVRTC has no INFINITY.
#define HIDDEN __int_as_float(0xff800000)

// Makes exp(total) larger by exp(score). It is atomic, as a list may name a cell more than once.
__device__ inline void add_score(float& total, float score) {
  for (int seen = __float_as_int(HIDDEN);;) {
    float before = __int_as_float(seen);
    float after = fmaxf(before, score) + __logf(1 + fast_exp(-fabsf(before - score)));
    int found = atomicCAS((int*)&total, seen, __float_as_int(after));
    if (found == seen) return;
    seen = found;
  }
}

// The values of a head that one lane has, as rope pairs them.
class Pairs {
  static constexpr int COUNT = SIZE / 64;

  int index[COUNT][2];
  float cos[COUNT], sin[COUNT];

 public:
  struct Values {
    float of[COUNT][2];
  };

  __device__ Pairs(const qgemv::step::Rope& rope, float log2_step) {
    for (int i = 0; i < COUNT; i++) {
      int pair = threadIdx.x % 32 + 32 * i;
      bool turns = 2 * pair < rope.dims, apart = turns && rope.neox;
      index[i][0] = apart ? pair : 2 * pair;
      index[i][1] = index[i][0] + (apart ? rope.dims / 2 : 1);
      cos[i] = 1, sin[i] = 0;
      if (!turns) continue;
      float angle = *rope.position * exp2f(pair * log2_step);
      if (rope.divisors) angle *= reciprocal(rope.divisors[pair]);
      float undone =
          1 - __saturatef((pair - rope.low) * reciprocal(fmaxf(0.001f, rope.high - rope.low)));
      angle *= rope.scale + (1 - rope.scale) * undone * rope.blend;
      // The fast sine is poor at thousands of radians, and this one has no fast form.
      sincospif(angle * 0.318309886f, sin + i, cos + i);
      cos[i] *= rope.magnitude, sin[i] *= rope.magnitude;
    }
  }

  // Ones if there is no head.
  __device__ Values load(const float* head) const {
    Values v;
    for (int i = 0; i < 2 * COUNT; i++)
      v.of[i / 2][i % 2] = head ? load_fresh(head + index[i / 2][i % 2]) : 1.f;
    return v;
  }

  // Run by a whole warp.
  __device__ void norm_and_turn(Values& v, const qgemv::step::Heads& heads,
                                const Values& weights) const {
    float factor = heads.norm ? rsqrtf(dot(v, v) / SIZE + heads.epsilon) : 1.f;
    for (int i = 0; i < COUNT; i++) {
      float a = v.of[i][0] * factor * weights.of[i][0], b = v.of[i][1] * factor * weights.of[i][1];
      v.of[i][0] = heads.rotated ? a * cos[i] - b * sin[i] : a;
      v.of[i][1] = heads.rotated ? a * sin[i] + b * cos[i] : b;
    }
  }

  // Rounds them to f16, and stores them if `wanted`.
  __device__ void round(Values& v, uint16_t* head, bool wanted) const {
    for (int i = 0; i < COUNT; i++) {
      uint32_t both = pack_halves(v.of[i][0], v.of[i][1]);
      v.of[i][0] = half_to_float(both), v.of[i][1] = half_to_float(both >> 16);
      if (wanted) head[index[i][0]] = both, head[index[i][1]] = both >> 16;
    }
  }

  __device__ static float dot(const Values& a, const Values& b) {
    float sum = 0;
    for (int i = 0; i < 2 * COUNT; i++) sum += a.of[i / 2][i % 2] * b.of[i / 2][i % 2];
    return warp_sum(sum);
  }
};

// One warp's way through the cached cells. Lanes 4h to 4h + 3 have head h.
class Tiles {
  using Tile = Shared::Tile;

  // One of the mask's columns, and the cell that it stands for.
  struct Column {
    int cell;
    float mask;
  };

  const Attention& a;
  Tile& tile;
  float& own_mask;
  int kv_head, own_cell, step;
  int first;             // the present tile's first column
  Column present, next;  // this lane's column in that tile, and in the one after
  unsigned visible;      // a bit for each of its columns

  float largest = LEAST_SCORE, sum = 0;
  float4 values[SIZE / 16] = {};  // the lower rows of each mma tile take the next eight columns

  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ Column column_in(int tile_first) const {
    int column = tile_first + lane() % TILE;
    if (column >= a.columns) return {0, HIDDEN};
    return {a.cells ? a.cells[column] : column, half_to_float(a.mask[column])};
  }

  // Goes on to the next tile that has a visible cell. False if there is none.
  __device__ bool advance() {
    do {
      first += step, present = next;
      if (first >= a.columns) return false;
      next = column_in(first + step);
      if (present.cell == own_cell && present.mask > HIDDEN) {
        if (lane() < TILE) add_score(own_mask, present.mask);
        present.mask = HIDDEN;
      }
      visible = __ballot_sync(~0u, present.mask > HIDDEN);
    } while (!visible);
    return true;
  }

  // A hidden cell may hold anything, NaN too, so zeros take its place.
  __device__ void fetch(const qgemv::step::Cache& cache, uint16_t (&to)[TILE][SIZE + 8]) const {
    constexpr int ROW_LANES = SIZE / 8;
    int row = lane() / ROW_LANES, column = lane() % ROW_LANES * 8;
    const uint16_t* from = cache.rows + kv_head * SIZE + column;
    unsigned wanted = visible >> row, own = max(present.cell, 0);
#pragma unroll
    for (int i = 0; i < TILE; i += 32 / ROW_LANES) {
      uint64_t cell = __shfl_sync(~0u, own, row + i);
      copy_async_or_zeros(wanted >> i & 1, &to[row + i][column],
                          from + cell * (unsigned)cache.stride);
    }
    close_copy_group();
  }

  // Of this lane's head, with cells 2c, 2c + 1, 2c + 8 and 2c + 9, where c = lane % 4.
  __device__ float4 scores(const uint16_t (&q)[HEADS][SIZE + 8]) const {
    float4 sums[2] = {};
#pragma unroll
    for (int first_column = 0; first_column < SIZE; first_column += 32) {
      int row = lane() % 8, column = first_column + lane() / 8 * 8;
      uint4 heads = load_matrices<false>(&q[row][column]);
#pragma unroll
      for (int i = 0; i < 2; i++) {
        uint4 keys = load_matrices<false>(&tile.keys[row + 8 * i][column]);
        multiply_halves(sums[i], {heads.x, 0, heads.y, 0}, {keys.x, keys.y});
        multiply_halves(sums[i], {heads.z, 0, heads.w, 0}, {keys.z, keys.w});
      }
    }
    auto masked = [&](float dot, int cell) {
      return fmaf(dot, a.scale, __shfl_sync(~0u, present.mask, lane() % 4 * 2 + cell));
    };
    return {masked(sums[0].x, 0), masked(sums[0].y, 1), masked(sums[1].x, 8), masked(sums[1].y, 9)};
  }

  __device__ void add_values(float4 s) {
    float peak = fmaxf(fmaxf(fmaxf(s.x, s.y), fmaxf(s.z, s.w)), largest);
    for (int offset = 1; offset < 4; offset *= 2)
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, offset));
    float shrink = fast_exp(largest - peak);
    s = {fast_exp(s.x - peak), fast_exp(s.y - peak), fast_exp(s.z - peak), fast_exp(s.w - peak)};
    largest = peak, sum = fmaf(sum, shrink, s.x + s.y + (s.z + s.w));
    uint32_t low = pack_halves(s.x, s.y), high = pack_halves(s.z, s.w);
#pragma unroll
    for (int i = 0; i < SIZE / 16; i++) {
      uint4 v = load_matrices<true>(&tile.values[lane() % 16][16 * i + lane() / 16 * 8]);
      float4& sums = values[i];
      sums = {sums.x * shrink, sums.y * shrink, sums.z * shrink, sums.w * shrink};
      multiply_halves(sums, {low, 0, high, 0}, {v.x, v.y});
      multiply_halves(sums, {0, low, 0, high}, {v.z, v.w});
    }
  }

 public:
  // Starts to fetch the first of the tiles `index`, `index + count` and so on.
  __device__ Tiles(const Attention& a, Tile& tile, float& own_mask, int kv_head, int own_cell,
                   int index, int count)
      : a(a),
        tile(tile),
        own_mask(own_mask),
        kv_head(kv_head),
        own_cell(own_cell),
        step(count * TILE) {
    first = index * TILE - step, next = column_in(first + step);
    if (advance()) fetch(a.keys, tile.keys), fetch(a.values, tile.values);
  }

  // The next keys are on their way while the values are used, and the other way round.
  __device__ void attend(const uint16_t (&q)[HEADS][SIZE + 8]) {
    for (bool more = first < a.columns; more;) {
      wait_copy_groups<1>(), __syncwarp();
      float4 s = scores(q);
      __syncwarp();
      if ((more = advance())) fetch(a.keys, tile.keys);
      else close_copy_group();
      wait_copy_groups<1>(), __syncwarp();
      add_values(s);
      __syncwarp();
      if (more) fetch(a.values, tile.values);
    }
  }

  __device__ void leave(Part<SIZE>& part) {
    int head = lane() / 4;
    for (int offset = 1; offset < 4; offset *= 2) sum += __shfl_xor_sync(~0u, sum, offset);
    if (lane() % 4 == 0) part.largest[head] = largest, part.sum[head] = sum;
#pragma unroll
    for (int i = 0; i < SIZE / 16; i++) {
      float2* to = (float2*)&part.values[head][16 * i] + lane() % 4;
      to[0] = {values[i].x, values[i].y}, to[4] = {values[i].z, values[i].w};
    }
  }
};

// Four neighbouring values of one head's softmax, or of a part of it.
struct Slice {
  float largest, sum;
  float4 values;

  template <int N> __device__ static Slice join(const Slice (&parts)[N]) {
    Slice all{LEAST_SCORE, 0, {}};
    for (const Slice& part : parts) all.largest = fmaxf(all.largest, part.largest);
#pragma unroll
    for (const Slice& part : parts) {
      float weight = fast_exp(part.largest - all.largest);
      all.sum += weight * part.sum;
      all.values.x += weight * part.values.x, all.values.y += weight * part.values.y;
      all.values.z += weight * part.values.z, all.values.w += weight * part.values.w;
    }
    return all;
  }
};

// Run by the whole block. True in the last of the splits to end, which gets all their slices.
__device__ inline bool join_splits(Slice& slice, Handover* handovers, int split, int splits,
                                   int head, int column, bool has_slice, int& is_last) {
  if (has_slice) {
    Part<128>& part = handovers[split].part;
    if (column == 0) part.largest[head] = slice.largest, part.sum[head] = slice.sum;
    *(float4*)&part.values[head][column] = slice.values;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc((unsigned*)&handovers->ended, splits - 1) == splits - 1u;
    __threadfence();
  }
  __syncthreads();
  if (!is_last || !has_slice) return false;

  constexpr int TOGETHER = 11;
  slice = {LEAST_SCORE, 0, {}};
#pragma unroll 1
  for (int first = 0; first < splits; first += TOGETHER) {
    Slice parts[TOGETHER + 1] = {slice};
#pragma unroll
    for (int i = 0; i < TOGETHER; i++) {
      const Part<128>& part = handovers[min(first + i, splits - 1)].part;
      parts[i + 1] = {load_fresh(part.largest + head), load_fresh(part.sum + head),
                      load_fresh((const float4*)&part.values[head][column])};
    }
#pragma unroll
    for (int i = 0; i < TOGETHER; i++)
      if (first + i >= splits) parts[i + 1].largest = HIDDEN;
    slice = Slice::join(parts);
  }
  return true;
}

__device__ Launch plan(const qgemv::step::Step& step, Gpu gpu, Arguments& out) {
  const Attention& a = out.attention = step.attention;
  if (a.head_size != SIZE) return refuse("only for heads of another size");
  out.handovers = (Handover*)qgemv::step::QGEMV_SCRATCH;
  out.log2_step = a.rope.dims ? -2 * log2((double)a.rope.base) / a.rope.dims : 0;

  // Joining splits takes two trips to L2, which is as long as a few more rounds of tiles.
  constexpr int ROUND = WARPS * TILE, MOST_UNSPLIT = 4 * ROUND;
  int groups = a.kv_heads * ceil_div(a.heads / a.kv_heads, HEADS);
  out.splits = a.columns <= MOST_UNSPLIT ? 1 : max(1, min(gpu.sms / groups, a.columns / ROUND));

  // Like the products it takes half of every SM, so that the launch after it is spread evenly.
  Launch launch{max(groups * out.splits, gpu.sms), 32 * WARPS};
  launch.shared_bytes = max((int)sizeof(Shared), gpu.shared_per_sm / 2 - 1024);
  launch.carveout = 100;
  launch.overlap = 1;
  launch.scratch_bytes = gpu.sms * sizeof(Handover);
  return launch;
}

// What a quarter of an SM has left for two warps of attention, beside three warps of a product.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
#define REGISTERS __maxnreg__(112)
#else
#define REGISTERS __launch_bounds__(32 * (WARPS + 1), 2)
#endif

extern "C" __global__ void REGISTERS gemv(const __grid_constant__ Arguments arguments) {
  const auto& [a, handovers, splits, log2_step] = arguments;
  release_next_launch();
  Shared& shared = *(Shared*)shared_memory();
  int warp = warp_index(), split = blockIdx.x % splits, group = blockIdx.x / splits;
  int sharing = a.heads / a.kv_heads, groups = ceil_div(sharing, HEADS);
  int kv_head = group / groups, skipped = group % groups * HEADS;
  int first_head = kv_head * sharing + skipped, heads = min(HEADS, sharing - skipped);
  if (kv_head >= a.kv_heads) return wait_for_previous_launch();

  if (threadIdx.x == 0) shared.own_mask = HIDDEN;
  __syncthreads();
  int64_t cell = *a.keys.cell - a.keys.first_cell;
  if (cell != *a.values.cell - a.values.first_cell) __trap();
  bool writes = split == 0 && skipped == 0;
  Tiles tiles(a, shared.warps[warp].tile, shared.own_mask, kv_head, cell, split * WARPS + warp,
              splits * WARPS);

  // For q and k a warp has a head, and for the result a thread has four of a head's values.
  const Pairs pairs(a.rope, log2_step);
  auto q_weights = pairs.load(a.q.norm), k_weights = pairs.load(a.k.norm);
  int head = threadIdx.x / (SIZE / 4), column = threadIdx.x % (SIZE / 4) * 4;
  bool has_slice = head < heads;
  float sink = a.sinks && split == 0 && has_slice ? a.sinks[first_head + head] : HIDDEN;

  wait_for_previous_launch();
  auto q = pairs.load(a.q.values + (first_head + min(warp, heads - 1)) * SIZE);
  auto k = pairs.load(a.k.values + kv_head * SIZE);
  float4 v = load_fresh((const float4*)(a.v + kv_head * SIZE + column));
  pairs.norm_and_turn(q, a.q, q_weights), pairs.norm_and_turn(k, a.k, k_weights);
  pairs.round(q, shared.q[warp], true);
  __syncthreads();

  pairs.round(k, a.keys.rows + cell * a.keys.stride + kv_head * SIZE, writes && warp == 0);
  float own_score = pairs.dot(q, k) * a.scale;
  if (threadIdx.x % 32 == 0) shared.own_scores[warp] = own_score;
  uint2 halves{pack_halves(v.x, v.y), pack_halves(v.z, v.w)};
  if (writes && head == 0)
    *(uint2*)(a.values.rows + cell * a.values.stride + kv_head * SIZE + column) = halves;

  tiles.attend(shared.q);
  tiles.leave(shared.warps[warp].part);
  __syncthreads();

  Slice parts[WARPS + 2];
  head = min(head, HEADS - 1);
#pragma unroll
  for (int i = 0; i < WARPS; i++) {
    const Part<SIZE>& part = shared.warps[i].part;
    parts[i] = {part.largest[head], part.sum[head], *(const float4*)&part.values[head][column]};
  }
  v = {half_to_float(halves.x), half_to_float(halves.x >> 16), half_to_float(halves.y),
       half_to_float(halves.y >> 16)};
  parts[WARPS] = {shared.own_scores[head] + shared.own_mask, 1, v};
  parts[WARPS + 1] = {sink, 1, {}};
  Slice slice = Slice::join(parts);
  if (splits > 1)
    has_slice = join_splits(slice, handovers + group * splits, split, splits, head, column,
                            has_slice, shared.is_last);

  auto [x, y, z, w] = slice.values;
  float factor = reciprocal(slice.sum);
  if (has_slice)
    *(float4*)(a.y + (first_head + head) * SIZE + column) = {x * factor, y * factor, z * factor,
                                                             w * factor};
}
