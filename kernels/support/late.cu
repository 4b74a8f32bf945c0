// Kernels that expose a missing wait for the previous launch. `hide` zeroes the operands of the
// kernel under test, and `reveal` restores them long after it has let that kernel start.
#include "parts/ptx.cuh"

// Ranges of a buffer, in words. They may overlap.
struct Spans {
  struct {
    uint64_t start, end;
  } of[32];
};

// Far longer than a released launch needs to start and to read its x.
constexpr long long DELAY_CYCLES = 200000;

// Without the bound, the compiler may take more registers than a block of this size can have.
#define LATE_KERNEL extern "C" __global__ void __launch_bounds__(1024)

template <class F> __device__ inline void each_word(const Spans& spans, F action) {
#pragma unroll 1
  for (const auto& span : spans.of)
#pragma unroll 1
    for (uint64_t i = span.start + threadIdx.x; i < span.end; i += blockDim.x) action(i);
}

// Launched as one thread block. Zeros are a valid x, list of experts and set of logits alike.
LATE_KERNEL hide(uint32_t* words, uint32_t* saved, const __grid_constant__ Spans spans) {
  each_word(spans, [&](uint64_t i) { saved[i] = words[i]; });
  __syncthreads();
  each_word(spans, [&](uint64_t i) { words[i] = 0; });
}

// Launched as one thread block, which leaves the other SMs to the launch that it releases.
LATE_KERNEL reveal(uint32_t* words, uint32_t* saved, const __grid_constant__ Spans spans) {
  release_next_launch();
  for (long long start = clock64(); clock64() - start < DELAY_CYCLES;) __nanosleep(1000);
  __syncthreads();
  each_word(spans, [&](uint64_t i) { words[i] = saved[i]; });
}
