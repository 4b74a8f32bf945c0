// A loop of straight code that can be left after any KiB, to find where it outgrows each
// instruction cache. From sm_70 an instruction has 16 bytes.
#include "probes/stopwatch.cuh"

#define TWICE(code) code code
#define TIMES_8(code) TWICE(TWICE(TWICE(code)))

// No instruction needs the result of the five before it, so only fetching them can stall a warp.
#define SIX                                                 \
  "fma.rn.f32 %0, %0, %6, %0; fma.rn.f32 %1, %1, %6, %1;\n" \
  "fma.rn.f32 %2, %2, %6, %2; fma.rn.f32 %3, %3, %6, %3;\n" \
  "fma.rn.f32 %4, %4, %6, %4; fma.rn.f32 %5, %5, %6, %5;\n"

// One KiB of code: 62 FMAs, a comparison and a branch.
#define KIB                                                                                    \
  asm volatile(TIMES_8(SIX) TWICE(SIX) "fma.rn.f32 %0, %0, %6, %0; fma.rn.f32 %1, %1, %6, %1;" \
               : "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3]), "+f"(x[4]), "+f"(x[5])        \
               : "f"(a));                                                                      \
  if (++passed == kib) continue;

// Runs the first `kib` KiB, of 256, until it has run `count` KiB or more.
extern "C" __global__ void code(uint32_t count, uint32_t kib, const float* data, Lap* laps) {
  float a = data[threadIdx.x], x[6];
  for (int i = 0; i < 6; i++) x[i] = data[32 * (i + 1) + threadIdx.x % 32];
  time_warps(laps, [&] {
#pragma unroll 1
    for (uint32_t done = 0; done < count; done += kib) {
      uint32_t passed = 0;
      TIMES_8(TIMES_8(TWICE(TWICE(KIB))))
    }
    return __float_as_uint(x[0] + x[1] + x[2] + x[3] + x[4] + x[5]);
  });
}
