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

#define RING_KERNEL extern "C" __global__ void __launch_bounds__(32 * (WARPS + 1), RESIDENT)

class Ring {
  // A barrier for each stage in turn, rather than for each slot: with more barriers than slots and
  // teams together, no team can wait for a phase that is two ahead.
  static constexpr unsigned BARRIERS = 64;
  static_assert(DEPTH + WARPS <= BARRIERS);
  static constexpr int HEAD_BYTES = 2 * BARRIERS * sizeof(uint64_t) + SUM_BYTES;

  uint8_t* shared;
  int next_slot = 0;

 public:
  const Tiling t;

  __device__ static Launch plan(const Gemv& g, const Gpu& gpu) {
    if (g.cols % 32) return refuse("K is no multiple of 32");
    constexpr int RESERVED = 1024;  // by the driver, for each block
    int fixed = HEAD_BYTES + Activations::bytes(g.cols);
    int room = min(gpu.shared_per_sm / RESIDENT - RESERVED, gpu.shared_per_block) - fixed;
    Tiling t = Tiling::plan(g, max(1, gpu.sms / g.used), room, 2);
    t.slots = min(t.slots, DEPTH);
    return t.launch(WARPS + 1, fixed + t.slots * t.slot_bytes);
  }

  // Run by the whole block.
  __device__ explicit Ring(const Gemv& g) : t(Tiling::of(g)) {
    extern __shared__ __align__(128) uint8_t memory[];
    shared = memory;
    if (threadIdx.x < 2 * BARRIERS) {
      barrier_init((uint64_t*)shared + threadIdx.x);
      fence_for_copy_engine();
    }
#if CLUSTER > 1
    cluster_arrive();
    cluster_wait();
    if (!drains()) cluster_arrive();  // this warp has no part in x
#else
    __syncthreads();
#endif
  }

  __device__ static bool feeds() { return threadIdx.x == 32 * WARPS; }
  __device__ static bool drains() { return threadIdx.x < 32 * WARPS; }

  // Starts to copy a stage, once its slot is free. Stages are requested in order.
  __device__ void request(const Share& share, int stage) {
    if (stage >= t.slots) barrier_wait(freed(stage - t.slots), (stage - t.slots) / BARRIERS);
    Span span = share.span(stage, t);
    copy_bulk(slot(next_slot), span.from, span.bytes, landed(stage));
    if (++next_slot == t.slots) next_slot = 0;
  }

  __device__ void wait_landed(int stage) const { barrier_wait(landed(stage), stage / BARRIERS); }

  // Quantizes x and multiplies every stage. `before_x` runs after all that needs only the shape.
  template <class F> __device__ void drain(const Gemv& g, const Share& share, F before_x) const {
    const Team team(t, g.cols, shared + HEAD_BYTES - SUM_BYTES);
    Activations xs(slot(t.slots), g.x, g.cols);
    int at = team.index % t.slots, step = t.teams % t.slots;
    before_x();
    xs.stage(WARPS);
    if (!team.exists()) return;

    auto acquire = [&](int stage) {
      const uint8_t* rows = slot(at) + share.span(stage, t).skew;
      at += at + step < t.slots ? step : step - t.slots;
      wait_landed(stage);
      return rows;
    };
    team.multiply(share, xs, acquire, [&](int stage) {
      if (team.thread == 0) barrier_arrive(freed(stage));
    });
  }

 private:
  __device__ uint64_t* landed(int stage) const { return (uint64_t*)shared + stage % BARRIERS; }
  __device__ uint64_t* freed(int stage) const { return landed(stage) + BARRIERS; }
  __device__ uint8_t* slot(int index) const { return shared + HEAD_BYTES + index * t.slot_bytes; }
};
