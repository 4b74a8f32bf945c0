// Chains of one instruction, each taking the result of the last. One chain in one warp gives its
// latency, and several in many warps its throughput.
//
// For sm_90 under NVRTC 12.9, a loop is its counter, a comparison, a branch and 512 of:
//   FFMA, IDP.4A.S8.S8, I2F.S8 or SHFL.BFLY
//   I2FP.F32.S32 (I2F on sm_75)
//   HFMA2 and HFMA2.MMA in equal parts, so that latency is a mean over two pipes
//   IMMA.16832.S8.S8 (IMMA.8816.S8.S8 on sm_75), with a NOP beside each in the dependent chain
#include "probes/stopwatch.cuh"

// Long enough that the loop's own instructions hardly count.
constexpr int UNROLL = 512;

// Each instruction but the mma works on x.x alone. The compiler does not know the value of `a`.
#define INSTRUCTION(Name, ptx)                                                                   \
  struct Name {                                                                                  \
    __device__ static void run(uint4& x, uint32_t a) { asm volatile(ptx : "+r"(x.x) : "r"(a)); } \
  };

INSTRUCTION(Ffma, "fma.rn.f32 %0, %0, %1, %0;")
INSTRUCTION(Hfma2, "fma.rn.f16x2 %0, %0, %1, %0;")
INSTRUCTION(Dp4a, "dp4a.s32.s32 %0, %0, %1, %0;")
INSTRUCTION(FromInt32, "cvt.rn.f32.s32 %0, %0;")
INSTRUCTION(FromInt8, "cvt.rn.f32.s8 %0, %0;")
INSTRUCTION(Shuffle, "shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;")

// The largest int8 shape that the architecture has. The chain runs through the accumulator.
struct Mma {
  __device__ static void run(uint4& x, uint32_t a) {
#if ARCH >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
        " {%0, %1, %2, %3}, {%4, %4, %4, %4}, {%4, %4}, {%0, %1, %2, %3};"
        : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
        : "r"(a));
#else
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%2}, {%0, %1};"
                 : "+r"(x.x), "+r"(x.y)
                 : "r"(a));
#endif
  }
};

// `count` instructions in each warp. Operands come from memory and differ between lanes, so that
// nothing is folded or moved to the uniform datapath.
template <class Instruction, int CHAINS>
__device__ inline void chains(uint32_t count, const uint4* data, Lap* laps) {
  uint32_t a = data[threadIdx.x].x;
  uint4 x[CHAINS];
#pragma unroll
  for (int chain = 0; chain < CHAINS; chain++) x[chain] = data[32 * (chain + 1) + threadIdx.x % 32];
  time_warps(laps, [&] {
#pragma unroll 1
    for (uint32_t done = 0; done < count; done += UNROLL) {
#pragma unroll
      for (int i = 0; i < UNROLL; i++) Instruction::run(x[i % CHAINS], a);
    }
    uint32_t folded = 0;
    for (uint4 v : x) folded ^= v.x ^ v.y ^ v.z ^ v.w;
    return folded;
  });
}

#define KERNEL(name, Instruction, CHAINS)                            \
  extern "C" __global__ void __launch_bounds__(1024)                 \
      name(uint32_t count, uint32_t, const uint4* data, Lap* laps) { \
    chains<Instruction, CHAINS>(count, data, laps);                  \
  }
#define KERNELS(name, Instruction) \
  KERNEL(name##_latency, Instruction, 1) KERNEL(name##_throughput, Instruction, 4)

KERNELS(ffma, Ffma)
KERNELS(hfma2, Hfma2)
KERNELS(from_int32, FromInt32)
KERNELS(from_int8, FromInt8)
KERNELS(shuffle, Shuffle)
#if ARCH >= 610
KERNELS(dp4a, Dp4a)
#endif
#if ARCH >= 750
KERNELS(mma, Mma)
#endif
