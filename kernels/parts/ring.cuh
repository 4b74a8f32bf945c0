// A ring of stages in shared memory, filled by Hopper's copy engine. One thread of an extra warp
// feeds it, and the teams drain it.
#pragma once
#include "parts/team.cuh"

// Blocks that must fit on an SM, which caps their registers and shared memory. Two leave room for
// the next launch beside this one.
#ifndef RESIDENT
#define RESIDENT 2
#endif

// The most stages in the ring.
#ifndef DEPTH
#define DEPTH 32
#endif

// Long rows are taken fewer to a stage, until the ring has this many.
#ifndef LEAST_DEPTH
#define LEAST_DEPTH 5
#endif

#define RING_KERNEL extern "C" __global__ void __launch_bounds__(32 * (WARPS + 1), RESIDENT)

class Ring {
  // Barriers go to the stages in turn, rather than to the slots: with as many of them as slots and
  // teams together, no team can wait for a phase that is two ahead.
  static constexpr unsigned TURNS = 32;

  // The barriers of each kind that one warp sets up. At least one is left over, for `start`.
  static constexpr int SET_UP = TURNS / (WARPS + 1) + 1;

  struct alignas(128) Barriers {
    uint64_t landed[SET_UP * (WARPS + 1)], freed[SET_UP * (WARPS + 1)];
  };

  Barriers* barriers;
  int next_slot = 0;

 public:
  const Tiling t;

  __device__ static Launch plan(const Gemv& g, const Gpu& gpu) {
    if (g.cols % 32) return refuse("K is no multiple of 32");
    constexpr int RESERVED = 1024;  // by the driver, for each block
    int other = sizeof(Barriers) + Activations::bytes(g.cols);
    int room = min(gpu.shared_per_sm / RESIDENT - RESERVED, gpu.shared_per_block) - other;
    Tiling t = Tiling::plan(g, gpu, room, LEAST_DEPTH);
    t.slots = min(max(t.slots, 2), min(DEPTH, (int)TURNS - t.teams));
    return t.launch(WARPS + 1, other);
  }

  __device__ static bool drains() { return warp_index() < WARPS; }

  __device__ static bool feeds() { return threadIdx.x == 32 * WARPS; }

  // Run by the whole block. A warp sets barriers up one at a time, so all warps share the work.
  __device__ explicit Ring(const Gemv& g) : barriers((Barriers*)shared_memory()), t(Tiling::of(g)) {
    int warp = warp_index();
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int i = 0; i < SET_UP; i++) {
        barrier_init(barriers->landed + warp * SET_UP + i);
        barrier_init(barriers->freed + warp * SET_UP + i, t.team_warps);
      }
      fence_for_copy_engine();
    }
#if CLUSTER > 1
    cluster_arrive();
    cluster_wait();
    if (!drains()) cluster_arrive();  // for x, in which this warp has no part
#else
    __syncthreads();
#endif
  }

  // Starts to copy a stage, once its slot is free. Stages are requested in order.
  __device__ void request(const Share& share, int stage) {
    Span span = share.span(stage * t.stage_rows, t);
    if (stage >= t.slots) barrier_wait(freed(stage - t.slots), (stage - t.slots) / TURNS);
    copy_bulk(slot(next_slot), span.from, span.bytes, landed(stage));
    if (++next_slot == t.slots) next_slot = 0;
  }

  __device__ void wait_landed(int stage) const { barrier_wait(landed(stage), stage / TURNS); }

  // Whether the teams have got past `before_x`.
  __device__ bool started() const { return barrier_passed(start()); }

  // Run by the teams. `before_x` is called after all that needs only the shape.
  template <class F> __device__ void drain(const Gemv& g, const Share& share, F before_x) const {
    const Team team(g, t, share, slot(t.slots));
    int at = team.index % (unsigned)t.slots, step = t.teams % (unsigned)t.slots;
    settle(at, step);
    before_x();
    if (threadIdx.x == 0) barrier_arrive(start());
    team.stage_x([] {});

    auto acquire = [&](int stage) {
      const uint8_t* rows = slot(at);
      at += at + step < t.slots ? step : step - t.slots;
      wait_landed(stage);
      return rows;
    };
    team.multiply(acquire, [&](int stage) {
      __syncwarp();
      if (threadIdx.x % 32 == 0) barrier_arrive(freed(stage));
    });
  }

 private:
  __device__ uint64_t* landed(int stage) const { return barriers->landed + stage % TURNS; }
  __device__ uint64_t* freed(int stage) const { return barriers->freed + stage % TURNS; }
  __device__ uint64_t* start() const { return barriers->landed + TURNS; }
  __device__ uint8_t* slot(int index) const {
    return (uint8_t*)(barriers + 1) + index * t.slot_bytes;
  }
};
