// The memories inside an SM. Each kernel does `count` loads in every thread of one block.
//
// For sm_90 under NVRTC 12.9, the loop of `banks` is 64 LDS. The others are 16 LDS.128 or
// LDG.E.128.CONSTANT, with their addresses and the LOP3 that fold them.
#include "probes/stopwatch.cuh"

constexpr uint32_t UNROLL = 16, VECTORS = 1024;

// One warp chases words that point at themselves. The first `ways` lanes have different words of
// bank 0, and each other lane has a bank to itself.
extern "C" __global__ void banks(uint32_t count, uint32_t ways, const uint4*, Lap* laps) {
  __shared__ uint32_t words[32 * 32];
  uint32_t* word = words + threadIdx.x * (threadIdx.x < ways ? 32 : 1);
  uint32_t p = *word = shared_address(word);
  time_warps(laps, [&] {
#pragma unroll 1
    for (uint32_t done = 0; done < count; done += 4 * UNROLL) {
#pragma unroll
      for (uint32_t i = 0; i < 4 * UNROLL; i++)
        asm volatile("ld.volatile.shared.u32 %0, [%0];" : "+r"(p)::"memory");
    }
    return p;
  });
}

// Independent 16-byte loads that cycle through VECTORS addresses. The compiler does not know
// `step`, so it cannot tell that the loads repeat.
template <class Load>
__device__ inline void reread(uint32_t count, uint32_t step, Lap* laps, Load load) {
  uint32_t at = threadIdx.x, folded = 0;
  time_warps(laps, [&] {
#pragma unroll 1
    for (uint32_t done = 0; done < count; done += UNROLL) {
#pragma unroll
      for (uint32_t i = 0; i < UNROLL; i++, at += step) {
        uint4 v = load(at % VECTORS);
        folded ^= v.x ^ v.y ^ v.z ^ v.w;
      }
    }
    return folded;
  });
}

extern "C" __global__ void __launch_bounds__(1024)
    reread_shared(uint32_t count, uint32_t step, const uint4* data, Lap* laps) {
  __shared__ uint4 copy[VECTORS];
  for (uint32_t i = threadIdx.x; i < VECTORS; i += blockDim.x) copy[i] = data[i];
  reread(count, step, laps, [&](uint32_t i) { return copy[i]; });
}

extern "C" __global__ void __launch_bounds__(1024)
    reread_l1(uint32_t count, uint32_t step, const uint4* data, Lap* laps) {
  reread(count, step, laps, [&](uint32_t i) { return __ldg(data + i); });
}
