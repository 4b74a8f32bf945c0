// Pointer chasing: each load gives the address of the next, so the time of a step is a latency.
//
// For sm_90 under NVRTC 12.9, the loop is 16 LDG.E.64: .STRONG.SM for ld.ca, .STRONG.GPU for ld.cg.
#include "probes/stopwatch.cuh"

constexpr uint64_t LINE = 128, SECTOR = 32, PAGE = 2 << 20, PAGE_LINES = PAGE / LINE;

// A prime above PAGE_LINES, so that multiplying by it permutes the lines of a whole or partial page.
constexpr uint64_t SCRAMBLE = 2654435761;

enum Order : uint64_t {
  LINES,    // every line, scrambled within each page: a page is entered once, so the TLB hits
  STRIDED,  // `spacing` bytes apart, in order
  PAGES,    // round and round `spacing` pages, on a new line each time
};

// A cycle of `count` pointers.
struct Chain {
  uint64_t base, count;
  Order order;
  uint64_t spacing;

  __device__ uint64_t node(uint64_t i) const {
    if (order == STRIDED) return base + i * spacing;
    if (order == PAGES) {
      uint64_t page = i % spacing, line = (page * SCRAMBLE + i / spacing) % PAGE_LINES;
      return base + page * PAGE + line * LINE;
    }
    uint64_t first = i / PAGE_LINES * PAGE_LINES, lines = min(PAGE_LINES, count - first);
    return base + (first + (i - first) * SCRAMBLE % lines) * LINE;
  }
};

extern "C" __global__ void link(Chain chain) {
  uint64_t i = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < chain.count) *(uint64_t*)chain.node(i) = chain.node((i + 1) % chain.count);
}

template <bool L1> __device__ inline uint64_t follow(uint64_t p) {
  if (L1) asm volatile("ld.global.ca.u64 %0, [%0];" : "+l"(p)::"memory");
  else asm volatile("ld.global.cg.u64 %0, [%0];" : "+l"(p)::"memory");
  return p;
}

// The thread block reads every sector of the chain's lines `warmups` times, in the chain's order.
// That leaves the caches as one thread's laps of the chain would, but far sooner. Then one thread
// takes `steps` timed steps.
template <bool L1>
__device__ inline void chase(Chain chain, uint32_t warmups, uint32_t steps, Lap* lap) {
  constexpr uint32_t SECTORS = LINE / SECTOR, UNROLL = 16;
  uint64_t folded = 0;
  for (uint32_t pass = 0; pass < warmups; pass++) {
    for (uint64_t first = 0; first < chain.count; first += blockDim.x / SECTORS) {
      uint64_t i = first + threadIdx.x / SECTORS, sector = threadIdx.x % SECTORS;
      if (i < chain.count) folded ^= follow<L1>(chain.node(i) / LINE * LINE + sector * SECTOR);
      __syncthreads();
    }
  }
  // No load of the warm-up is still in flight after this.
  int matches = __syncthreads_count(folded == chain.base);
  if (threadIdx.x) return;

  uint64_t p = chain.node(0);
  int64_t start = clock64();
#pragma unroll 1
  for (uint32_t step = 0; step < steps; step += UNROLL) {
#pragma unroll
    for (uint32_t i = 0; i < UNROLL; i++) p = follow<L1>(p);
  }
  *lap = {start, clock64(), p + matches};
}

extern "C" __global__ void __launch_bounds__(1024)
    chase_ca(Chain chain, uint32_t warmups, uint32_t steps, Lap* lap) {
  chase<true>(chain, warmups, steps, lap);
}

extern "C" __global__ void __launch_bounds__(1024)
    chase_cg(Chain chain, uint32_t warmups, uint32_t steps, Lap* lap) {
  chase<false>(chain, warmups, steps, lap);
}
