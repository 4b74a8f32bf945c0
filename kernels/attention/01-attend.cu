// attend: all that lies between the products q, k and v and the output projection, in one launch.
//
// A thread block has one head of one token. Its warps take the KV cache's cells in turn, each warp
// with its own partial softmax, and the parts are joined at the end. Every rung of attention includes
// this file, and the later rungs turn its options on. attention/work.cuh defines the words used here.
//
// qgemv-interface: 3
// qgemv-step: attention
// qgemv-types: f16 bf16 q8_0 q4_0 f8_e4m3
// qgemv-features: half batch
// qgemv-needs: sm_90
constexpr int WARPS = 8;

#ifndef SPLIT
#define SPLIT 0
#endif
#ifndef OVERLAP
#define OVERLAP 0
#endif

#if !defined ATTENTION_KERNEL && defined TILES
#define ATTENTION_KERNEL HALF_SM_KERNEL
#elif !defined ATTENTION_KERNEL
#define ATTENTION_KERNEL extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
#endif

#if defined PACKED && \
    (HEAD_SIZE != VALUE_SIZE || HEAD_SIZE & HEAD_SIZE - 1 || HEAD_SIZE < 64 || HEAD_SIZE > 512)
#define REFUSAL "only for heads of 64, 128, 256 or 512"
#elif HEAD_SIZE % 16 || VALUE_SIZE % 16 || HEAD_SIZE % BLOCK_LEN || VALUE_SIZE % BLOCK_LEN || \
    VALUE_SIZE > 512 || HEAD_SIZE > 2 * VALUE_SIZE
#define REFUSAL "heads must be multiples of 16, with values of up to 512 and keys of twice theirs"
#endif

#ifdef REFUSAL
#include "qgemv.cuh"
#include "step.h"
struct Arguments {};
__device__ Launch plan(const qgemv::step::Step&, Gpu, Arguments&) { return refuse(REFUSAL); }
extern "C" __global__ void gemv(Arguments) {}
#else

#ifdef PACKED
#include "attention/packed.cuh"
using Walk = Packed;
#elif defined TILES
#include "attention/tiles.cuh"
using Walk = Tiles;
#else
#include "attention/cells.cuh"
using Walk = Cells;
#endif

constexpr int WALK_BYTES = Walk::TEAMS * Walk::TEAM_BYTES;

// In one *round*, each team of a block's warps takes one tile of cells. A step's work is counted in
// the rounds of all its sequences and KV heads, so many short caches count as much as one long cache.

// Up to this many rounds a cache is not split: joining splits takes a second launch, which lasts as
// long as a few more rounds.
#ifndef UNSPLIT_ROUNDS
#define UNSPLIT_ROUNDS 2
#endif

// On a long cache a block stacks more KV heads, until its part of a cell's keys has this many bytes.
#ifndef PIECE_BYTES
#define PIECE_BYTES (cache::PIECE_VALUES == 1 ? 512 : 256)
#endif

// Stacking gives a block more heads to make, so it pays only from this many rounds for each SM.
#ifndef STACKED_ROUNDS
#define STACKED_ROUNDS 4
#endif

// With fewer rounds than this for each SM, attend-packed's larger tiles would leave too many warps idle.
#ifndef PACKED_ROUNDS
#define PACKED_ROUNDS 1.5f
#endif

// With more rounds than this for each SM, a cache in q8_0 loses more by attend-packed's short copies
// than it gains by the cheaper unpacking.
#ifndef MEMORY_ROUNDS
#define MEMORY_ROUNDS 6
#endif

// More than eight rows in a block pay off only if they save rereading this many values of the cache.
#ifndef WIDE_VALUES
#define WIDE_VALUES 3e7f
#endif

__device__ Launch plan(const qgemv::step::Step& step, Gpu gpu, Arguments& all) {
  const Attention& a = all.a = step.attention;
  if (a.head_size != HEAD_SIZE || a.value_size != VALUE_SIZE) return refuse("only for other heads");
  if (a.keys.type_id != a.values.type_id) return refuse("keys and values differ in their type");
  if (a.max_bias || a.head_masks) return refuse("it has no ALiBi, and no mask for each head");
  if (!a.keys.cell != !a.values.cell && (a.values.cell || a.values.head_bytes != a.keys.head_bytes))
    return refuse("only one cache is written");
  if (!can_transform(a.q.hadamard, HEAD_SIZE) || !can_transform(a.k.hadamard, HEAD_SIZE) ||
      !can_transform(a.v.hadamard, VALUE_SIZE) || !can_transform(a.hadamard, SLICE | VALUE_SIZE) ||
      a.v.rotated)
    return refuse("it lacks this rotation");
  if (!TAILS && (a.q_tail.values || a.k_tail.values)) return refuse("these heads have no tails");
  all.tokens = step.tokens, all.parts = (Split*)qgemv::step::QGEMV_SCRATCH;
  all.ratio = a.rope.dims ? pow((double)a.rope.base, (double)(-2.f / a.rope.dims)) : 0;

  int groups = a.sequences * a.kv_heads, rows = step.tokens * a.heads / groups;
  int shares = ceil_div(rows, Walk::ROWS);
  float values = (float)groups * a.columns * (HEAD_SIZE + VALUE_SIZE);
  if (Walk::ROWS > 8 && (ceil_div(rows, 8) - shares) * values < WIDE_VALUES)
    return refuse("only for many rows of q on a long cache");

  int rounds = ceil_div(a.columns, Walk::TEAMS * Walk::COLUMNS);
#ifdef PACKED
  if (rounds * groups < PACKED_ROUNDS * gpu.sms) return refuse("only for a large cache");
  if (cache::PIECE_VALUES == 2 && rounds * groups > MEMORY_ROUNDS * gpu.sms)
    return refuse("memory binds so large a cache of q8_0, and attend-early reads it faster");
  // A block takes at most a quarter of the KV heads. Several blocks then read each cell at about
  // the same time, which suits the memory, since each warp copies only its own short slice.
  int most_stack = min(Walk::MOST_STACK, a.kv_heads / 4);
#else
  int most_stack = Walk::MOST_STACK;
#endif
  bool is_long = SPLIT && rounds > UNSPLIT_ROUNDS;
  bool adjoin = a.keys.head_bytes == cache::bytes(HEAD_SIZE) &&
                a.values.head_bytes == cache::bytes(VALUE_SIZE);
  for (int stack = 1; stack < most_stack && stack * a.keys.head_bytes < PIECE_BYTES; stack *= 2)
    if (adjoin && a.kv_heads % (2 * stack) == 0 && stack * rows <= 2 * Walk::ROWS &&
        rounds * groups >= STACKED_ROUNDS * gpu.sms)
      all.stack_bits++;
  if (!Walk::lay_out(all)) return refuse("the cache's rows are not aligned");
  groups >>= all.stack_bits, rounds <<= all.stack_bits;
  all.splits = is_long ? max(1, min(gpu.sms / (groups * shares), rounds)) : 1;
  // SMs that would idle take over some rows, so that each block has fewer heads to make and to store.
  if (!is_long || all.splits == rounds)
    shares = max(shares, min(rows, gpu.sms / (groups * all.splits)));
  all.rows = ceil_div(rows, shares), shares = ceil_div(rows, all.rows), all.group_rows = rows;
  all.by_sharing = Divisor::of(a.heads / a.kv_heads),
  all.by_kv_heads = Divisor::of(a.kv_heads >> all.stack_bits);
  all.by_splits = Divisor::of(all.splits), all.by_shares = Divisor::of(shares);

  Launch launch{groups * shares * all.splits, 32 * WARPS};
  launch.shared_bytes =
      max(Shared::plan(all, WALK_BYTES, Walk::SCORE_BYTES), WARPS * (int)sizeof(Split));
  launch.carveout = 100;
  int slices = step.tokens * a.heads * SLICES;
  for (all.ways = WARPS; all.ways > 1 && slices * all.ways > gpu.sms * WARPS;) all.ways /= 2;
  if (all.splits > 1) {
    launch.finish_grid = gpu.sms;
    // The most that any step needs, so that the memory does not grow with the cache.
    launch.scratch_bytes = gpu.sms * Walk::ROWS * 4 * sizeof(Split);
  }
  all.alone = Walk::ROWS > 8 || launch.shared_bytes > gpu.shared_per_sm / 2 - RESERVED_SHARED_BYTES;
  if (OVERLAP) take_half_of_each_sm(launch, gpu);
  return launch;
}

ATTENTION_KERNEL gemv(const __grid_constant__ Arguments all) {
  const Attention& a = all.a;
  if (OVERLAP && all.splits > 1) release_next_launch();
  else if (OVERLAP && !all.alone) release_if_even();
  // A cache that this step does not write may come from the launch before.
  if (OVERLAP && !a.keys.cell) wait_for_previous_launch();
  const Work work(all);
  if (!work.rows) return wait_for_previous_launch();
  Walk::prefetch(work), Maker::prefetch(a);
  const Shared shared(all, WALK_BYTES);
  const Maker maker(all, work, shared);
  auto result_of = [&](int index) {
    unsigned row = (index >> all.stack_bits) / SLICES, slice = (index >> all.stack_bits) % SLICES;
    return Result(a, work.token(row), work.head(index & work.stack() - 1, row), slice,
                  all.splits == 1);
  };

  int index = warp_index();
  Result result;
  // The gate is loaded early only if registers can hold it during the walk. They cannot when the
  // cache must be unpacked, with over eight rows, or for MLA after Hopper.
  constexpr bool HOLDS_GATE =
      cache::PIECE_VALUES == 1 && Walk::ROWS <= 8 && !(TAILS && ARCH >= 1000);
  Walk(all, work, shared).attend(maker, [&] {
    if (HOLDS_GATE) result = result_of(index);
  });
#ifdef PACKED
  if (TEAM > 2) index = fresh_thread_index() / 32u;  // nor can they hold this
#endif
  if (!HOLDS_GATE) result = result_of(index);
  __syncthreads();
  maker.write_caches();
  int count = work.rows * SLICES << all.stack_bits;
  auto join = [&](Softmax& joined) {
    unsigned own = index >> all.stack_bits;
    const Part* parts = Walk::parts(shared, index & work.stack() - 1, own / SLICES, own % SLICES);
    joined.add<Walk::TEAMS, false>(parts, Walk::TEAM_BYTES << all.stack_bits,
                                   Walk::TEAMS >> all.stack_bits);
  };
  // A warp that leaves two slices for `finish` joins both at once, so that their latencies overlap.
  if (all.splits > 1 && count == 2 * WARPS) {
    Softmax joined[2];
    int places[2];
#pragma unroll
    for (int i = 0; i < 2; i++, index += WARPS) {
      unsigned own = index >> all.stack_bits, row = own / SLICES;
      int head = work.head(index & work.stack() - 1, row);
      places[i] = (work.token(row) * a.heads + head) * SLICES + own % SLICES;
      join(joined[i]);
    }
#pragma unroll
    for (int i = 0; i < 2; i++) joined[i].leave(all.parts[places[i] * all.splits + work.split]);
    return;
  }
#pragma unroll 1
  while (index < count) {
    Softmax joined;
    join(joined);
    if (all.splits == 1) result.store(a, joined);
    else joined.leave(all.parts[result.index * all.splits + work.split]);
    if ((index += WARPS) < count) result = result_of(index);
  }
}

// Joins the splits. The warps that share a slice of y divide its splits, so that all are read at once.
ATTENTION_KERNEL finish(const __grid_constant__ Arguments all) {
  constexpr int TOGETHER = 72 / WARPS;
  const Attention& a = all.a;
  if (OVERLAP && !all.alone) release_if_even();
  unsigned warp = warp_index(), ways = all.ways, way = warp % ways, each = WARPS / ways;
  unsigned slices = all.tokens * a.heads * SLICES;
  Split* posted = (Split*)shared_memory() + warp;
  // Where the block would only wait, a dry run on stale parts first warms the instruction caches.
  bool is_real = !OVERLAP || all.alone;
#pragma unroll 1
  for (unsigned first = blockIdx.x * each; first < slices;
       first += is_real * gridDim.x * each, is_real = true) {
    if (OVERLAP && is_real) wait_for_previous_launch();
    unsigned index = min(first + warp / ways, slices - 1), row = index / SLICES;
    const Result result(a, row / a.heads, row % a.heads, index % SLICES, true);
    Softmax joined;
#pragma unroll 1
    for (int split = way; split < all.splits; split += TOGETHER * ways)
      joined.add<TOGETHER, true>(all.parts + index * all.splits + split, ways * sizeof(Split),
                                 (all.splits - split + ways - 1) / ways);
    if (ways > 1) {
      if (way) joined.leave(*posted);
      __syncthreads();
      if (!way) joined.add<WARPS - 1, false>(posted + 1, sizeof(Split), ways - 1);
    }
    if (!way) result.store(a, joined, is_real && first + warp / ways < slices);
    if (!is_real) __syncthreads();
  }
  if (OVERLAP) wait_for_previous_launch();
}
#endif
