// Readers of L2 and DRAM that differ in one thing: load width, cache policy or loads in flight.
//
// For sm_90 under NVRTC 12.9, a loop issues all its LDG.E before it folds the first: .STRONG.SM for
// ca, .STRONG.GPU for cg, .EF for cs, .CONSTANT for nc, and .NA with .CONSTANT for no_allocate.
#include "parts/ptx.cuh"

// One load of WIDTH bytes, folded into a word.
#define POLICY(Name, ld)                                                                         \
  struct Name {                                                                                  \
    template <int WIDTH> __device__ static uint32_t load(const uint8_t* p) {                     \
      uint32_t x = 0, y = 0, z = 0, w = 0;                                                       \
      if (WIDTH == 1) asm(ld ".u8 %0, [%1];" : "=r"(x) : "l"(p));                                \
      if (WIDTH == 2) asm(ld ".u16 %0, [%1];" : "=r"(x) : "l"(p));                               \
      if (WIDTH == 4) asm(ld ".u32 %0, [%1];" : "=r"(x) : "l"(p));                               \
      if (WIDTH == 8) asm(ld ".v2.u32 {%0, %1}, [%2];" : "=r"(x), "=r"(y) : "l"(p));             \
      if (WIDTH == 16)                                                                           \
        asm(ld ".v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(p)); \
      return x ^ y ^ z ^ w;                                                                      \
    }                                                                                            \
  };

POLICY(Ca, "ld.global.ca")
POLICY(Cg, "ld.global.cg")
POLICY(Cs, "ld.global.cs")
POLICY(Nc, "ld.global.nc")
POLICY(NoAllocate, "ld.global.nc.L1::no_allocate")

// A tile is what a warp has in flight: LOADS coalesced loads. Warp w starts at tile w % tiles, and
// reads `rounds` tiles, a grid apart. The compiler cannot remove the loads, because it does not
// know `rare`, the only result that is stored.
template <class Policy, int WIDTH, int LOADS>
__device__ inline void read(const uint8_t* data, uint32_t tiles, uint32_t rounds, uint32_t rare,
                            uint32_t* sink) {
  constexpr uint64_t TILE = 32 * WIDTH * LOADS;
  uint32_t warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, folded = 0;
  const uint8_t* p = data + warp % tiles * TILE + threadIdx.x % 32 * WIDTH;
  uint64_t stride = gridDim.x * (blockDim.x / 32) * TILE;
#pragma unroll 1
  for (uint32_t round = 0; round < rounds; round++, p += stride) {
#pragma unroll
    for (int i = 0; i < LOADS; i++) folded ^= Policy::template load<WIDTH>(p + 32 * WIDTH * i);
  }
  if (folded == rare) *sink = folded;
}

// The bounds leave the compiler enough registers to issue every load before it uses the first.
#define READER(name, Policy, WIDTH, LOADS)                                                   \
  extern "C" __global__ void __launch_bounds__(1024, 1) name##_##WIDTH##x##LOADS(            \
      const uint8_t* data, uint32_t tiles, uint32_t rounds, uint32_t rare, uint32_t* sink) { \
    read<Policy, WIDTH, LOADS>(data, tiles, rounds, rare, sink);                             \
  }
// clang-format off
#define WIDTHS(name, Policy) \
  READER(name, Policy, 1, 4) \
  READER(name, Policy, 2, 4) \
  READER(name, Policy, 4, 4) \
  READER(name, Policy, 8, 4) \
  READER(name, Policy, 16, 4)
// clang-format on

WIDTHS(ca, Ca)
WIDTHS(cg, Cg)
WIDTHS(cs, Cs)
WIDTHS(nc, Nc)
#if ARCH >= 700
WIDTHS(no_allocate, NoAllocate)
#endif
READER(cg, Cg, 16, 1)
READER(cg, Cg, 16, 8)
