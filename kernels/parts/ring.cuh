// A ring of *slots* in shared memory, each of which holds one stage. One thread of an extra warp *feeds*
// the ring by requesting copies from Hopper's copy engine, and the teams *drain* it by multiplying.
#pragma once
#include "parts/even.cuh"
#include "parts/team.cuh"

// The thread blocks that must fit on an SM, which caps their registers and shared memory. With two,
// the next launch has room beside this launch.
#ifndef RESIDENT
#define RESIDENT 2
#endif

// The most stages in the ring.
#ifndef DEPTH
#define DEPTH 32
#endif

// With long rows, a stage gets fewer rows until the ring holds at least this many stages.
#ifndef LEAST_DEPTH
#define LEAST_DEPTH 5
#endif

// A warp frees a slot through its first lane, after __syncwarp. compute-sanitizer's racecheck does not
// follow that order from the other lanes to the next copy, so set this to 32 for it.
#ifndef FREEING_LANES
#define FREEING_LANES 1
#endif

#define RING_KERNEL extern "C" __global__ void __launch_bounds__(32 * (WARPS + 1), RESIDENT)

class Ring {
  // Stage s uses barrier s % TURNS, whatever its slot. A barrier tells only odd phases from even ones,
  // so no team may wait two phases ahead. `limit_slots` therefore keeps slots + teams within TURNS.
  static constexpr unsigned TURNS = 32;

  // The barriers of each kind that one warp sets up. At least one is left over, for `start`.
  static constexpr int SET_UP = TURNS / (WARPS + 1) + 1;

  struct alignas(128) Barriers {
    uint64_t landed[SET_UP * (WARPS + 1)], freed[SET_UP * (WARPS + 1)];
  };

  Barriers* barriers;
  int next_slot = 0;

 public:
  static constexpr int BARRIER_BYTES = sizeof(Barriers);

  const Tiling t;

  __device__ static Launch plan(const Gemv& g, const Gpu& gpu, int columns = 1) {
    if (g.cols % 32) return refuse("K is no multiple of 32");
    int other = BARRIER_BYTES + Activations::bytes(columns * g.cols);
    return fit(gpu, [&](const Gpu& gpu) {
      Tiling t = Tiling::plan(g, gpu, room(gpu, other), LEAST_DEPTH, columns);
      limit_slots(t);
      return t.launch(WARPS + 1, other);
    });
  }

  // The shared memory that stages and sums may take, beside `other_bytes`.
  __device__ static int room(const Gpu& gpu, int other_bytes) {
    return min(gpu.shared_per_sm / RESIDENT - RESERVED_SHARED_BYTES, gpu.shared_per_block) -
           other_bytes;
  }

  // Calls `plan`. If x and two stages exceed the room, no other thread block fits on the SM anyway,
  // so the launch is planned again with the whole SM. Launches then overlap only as their blocks end.
  template <class Plan> __device__ static Launch fit(Gpu gpu, Plan plan) {
#pragma unroll 1
    for (bool alone = false;; alone = true) {
      Launch launch = plan(gpu);
      if (alone || launch.shared_bytes <= room(gpu, 0)) return launch;
      gpu.shared_per_sm *= RESIDENT;
    }
  }

  __device__ static void limit_slots(Tiling& t) {
    t.slots = min(max(t.slots, 2), min(DEPTH, (int)TURNS - t.teams));
  }

  __device__ static bool drains() { return warp_index() < WARPS; }

  __device__ static bool feeds() { return threadIdx.x == 32 * WARPS; }

  // Run by the whole block. A warp can only set up one barrier at a time, so all warps share the work.
  __device__ explicit Ring(const Tiling& tiling)
      : barriers((Barriers*)held_shared_memory()), t(tiling) {
    int warp = warp_index();
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int i = 0; i < SET_UP; i++) {
        barrier_init(barriers->landed + warp * SET_UP + i);
        barrier_init(barriers->freed + warp * SET_UP + i, t.team_warps * FREEING_LANES);
      }
      fence_for_copy_engine();
    }
#if CLUSTER > 1
    cluster_arrive();
    cluster_wait();
    if (!drains()) cluster_arrive();  // this warp skips the staging of x, but its barrier counts it
#else
    __syncthreads();
#endif
  }

  __device__ explicit Ring(const Gemv& g) : Ring(Tiling::of(g)) {}

  // Starts to copy a stage, once its slot is free. Stages are requested in order.
  __device__ void request(const Share& share, int stage) {
    Span span = share.span(stage * t.stage_rows, t);
    if (stage >= t.slots) wait_freed(stage - t.slots);
    copy(span.from, span.bytes, stage, next_slot);
    if (++next_slot == t.slots) next_slot = 0;
  }

  // Requests a stage of `count` pieces, which lie `stride` bytes apart in memory and land `pitch`
  // bytes apart in the slot. Each piece is widened to 16-byte boundaries.
  __device__ void request(const uint8_t* from, int bytes, int count, int stride, int pitch,
                          int stage) {
    if (stage >= t.slots) wait_freed(stage - t.slots);
    uint32_t to = shared_address(slot(next_slot));
    if (++next_slot == t.slots) next_slot = 0;
    int total = 0;
    if (stride % 16 == 0) {
      int skew = (uint64_t)from % 16, widened = (skew + bytes + 15) & ~15;
      from -= skew, total = count * widened;
      // A branch after a copy stalls until the engine has taken the copy, so the copies are unrolled.
      auto run = [&](int copies) {
#pragma unroll
        for (int i = 0; i < copies; i++, from += stride, to += pitch)
          copy_piece(to, from, widened, landed(stage));
      };
#pragma unroll 1
      for (; count >= 8; count -= 8) run(8);
      if (count & 4) run(4);
      if (count & 2) run(2);
      if (count & 1) run(1);
    } else {
#pragma unroll 4
      for (int i = 0; i < count; i++, from += stride, to += pitch) {
        int skew = (uint64_t)from % 16, widened = (skew + bytes + 15) & ~15;
        copy_piece(to, from - skew, widened, landed(stage));
        total += widened;
      }
    }
    expect_pieces(total, landed(stage));
  }

  __device__ void copy(const uint8_t* from, int bytes, int stage, int to) const {
    copy_bulk(slot(to), from, bytes, landed(stage));
  }

  // For a negative stage these return at once: a new barrier counts the phase before as ended.
  __device__ void wait_landed(int stage) const { barrier_wait(landed(stage), stage / TURNS); }
  __device__ void wait_freed(int stage) const { barrier_wait(freed(stage), stage / TURNS); }

  // Like `wait_landed` and `wait_freed`, but these only ask, and do not wait.
  __device__ bool has_landed(int stage) const {
    return barrier_passed(landed(stage), stage / TURNS);
  }
  __device__ bool is_freed(int stage) const { return barrier_passed(freed(stage), stage / TURNS); }

  // Whether the teams have gone on to read x, which they do once the previous launch has ended.
  __device__ bool started() const { return barrier_passed(start()); }

  __device__ void mark_started() const {
    if (threadIdx.x == 0) barrier_arrive(start());
  }

  // The shared memory after the last slot.
  __device__ uint8_t* end() const { return slot(t.slots); }

  // One team's position in the ring, as it acquires and releases its stages in order.
  class Stages {
    const Ring& ring;
    int at, step;

   public:
    __device__ Stages(const Ring& ring, int team)
        : ring(ring),
          at(small_remainder(team, ring.t.slots)),
          step(small_remainder(ring.t.teams, ring.t.slots)) {
      settle(at, step);
    }

    __device__ const uint8_t* acquire(int stage) {
      const uint8_t* rows = ring.slot(at);
      at += at + step < ring.t.slots ? step : step - ring.t.slots;
      ring.wait_landed(stage);
      return rows;
    }

    __device__ void release(int stage) const {
      __syncwarp();
      if (threadIdx.x % 32 < FREEING_LANES) barrier_arrive(ring.freed(stage));
    }
  };

  // Run by the teams. `before_x` is called after all the setup that needs only the shape, and
  // before x is read, so that it can wait for the previous launch.
  template <int COLUMNS = 1, class F>
  __device__ void drain(const Gemv& g, const Share& share, F before_x) const {
    const Team<Share, COLUMNS> team(g, t, share, end());
    Stages stages(*this, team.index);
    before_x();
    mark_started();
    team.stage_x([] {});
    team.multiply([&](int stage) { return stages.acquire(stage); },
                  [&](int stage) { stages.release(stage); });
  }

 private:
  __device__ uint64_t* landed(int stage) const { return barriers->landed + stage % TURNS; }
  __device__ uint64_t* freed(int stage) const { return barriers->freed + stage % TURNS; }
  __device__ uint64_t* start() const { return barriers->landed + TURNS; }
  __device__ uint8_t* slot(int index) const {
    return (uint8_t*)(barriers + 1) + index * t.slot_bytes;
  }
};
