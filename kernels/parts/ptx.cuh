// The rungs' inline PTX, each piece in a function that says what it is for.
#pragma once
#include "qgemv.cuh"

// Cache policy for weights: 1 marks them as read once, so that they do not evict x and y.
#ifndef STREAMING
#define STREAMING 1
#endif

// The thread blocks of a cluster share the quantizing of x, and each writes its part to all (sm_90).
#ifndef CLUSTER
#define CLUSTER 1
#endif

__device__ inline uint32_t shared_address(const void* p) { return __cvta_generic_to_shared(p); }

__device__ inline const uint8_t* shared_at(uint32_t address) {
  return (const uint8_t*)__cvta_shared_to_generic(address);
}

// Hides where a value came from, so that the compiler keeps it and does not work it out again.
template <class T> __device__ inline T opaque(T value) {
  if constexpr (sizeof(T) == 8) asm volatile("" : "+l"(value));
  else asm volatile("" : "+r"(value));
  return value;
}

// Makes the compiler compute `values` here, and not where they are first used, by asserting
// something that it cannot know: that none is negative. Run by a whole warp.
template <class... T> __device__ inline void settle(T&... values) {
  int all = ((values = opaque(values)) | ...);
  if (__any_sync(~0u, all < 0)) __trap();
}

// The SM that this block runs on.
__device__ inline unsigned sm_index() {
  unsigned index;
  asm("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}

__device__ inline unsigned sm_count() {
  unsigned count;
  asm("mov.u32 %0, %%nsmid;" : "=r"(count));
  return count;
}

// This thread's warp. The shuffle tells the compiler that all its lanes agree.
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// threadIdx.x, in a form from which the compiler precomputes nothing. Run by a whole warp.
__device__ inline unsigned fresh_thread_index() {
  return __shfl_sync(~0u, threadIdx.x, threadIdx.x);
}

// The block's dynamic shared memory.
__device__ inline uint8_t* shared_memory() {
  extern __shared__ __align__(128) uint8_t dynamic_shared[];
  return dynamic_shared;
}

// Like `shared_memory`, but run by a whole warp. The shuffle makes the compiler hold the address in
// a register. Otherwise it would read a slow special register at each use.
__device__ inline uint8_t* held_shared_memory() {
  return (uint8_t*)__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(shared_memory()), 0));
}

// ---- Arithmetic

// 1 / value to an ulp, in one instruction.
__device__ inline float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// As __expf, in two instructions: a result that would be subnormal is zero.
__device__ inline float fast_exp(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * 1.442695041f));
  return value;
}

__device__ inline float fast_sigmoid(float value) { return reciprocal(1 + fast_exp(-value)); }

// sm_60 has no DP4A. Its video instruction vmad multiplies one pair of bytes in place, whereas
// unpacked bytes would not fit the registers.
#define QGEMV_VMAD(types, i) \
  asm("vmad.s32." types " %0, %1.b" #i ", %2.b" #i ", %0;" : "+r"(sum) : "r"(w), "r"(x));
#define QGEMV_VMAD4(types) \
  QGEMV_VMAD(types, 0) QGEMV_VMAD(types, 1) QGEMV_VMAD(types, 2) QGEMV_VMAD(types, 3)

// sum + the dot product of four signed bytes with four signed bytes.
__device__ inline int dot4(int w, int x, int sum) {
#if ARCH >= 610
  return __dp4a(w, x, sum);
#else
  QGEMV_VMAD4("s32.s32");
  return sum;
#endif
}

// `dot4` for unsigned weights, which lets high nibbles be multiplied without a shift.
__device__ inline int dot4_unsigned(uint32_t w, int x, int sum) {
#if ARCH >= 610
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(w), "r"(x));
#else
  QGEMV_VMAD4("u32.s32");
#endif
  return sum;
}

// sum + the dot product of two signed 16-bit values with the low or high two of four unsigned bytes.
__device__ inline int dot2(int halves, uint32_t bytes, bool high, int sum) {
#if ARCH >= 610
  if (high) asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(halves), "r"(bytes));
  else asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(halves), "r"(bytes));
  return sum;
#else
  bytes >>= 16 * high;
  return sum + (int16_t)halves * (uint8_t)bytes + (halves >> 16) * (uint8_t)(bytes >> 8);
#endif
}

// Looks four nibbles up in a table of eight bytes below 128. A nibble from 8 up gives 0, because
// prmt then replicates the byte's sign bit. __byte_perm would mask off the nibble's top bit.
__device__ inline uint32_t look_up(uint2 table, uint32_t nibbles) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(table.x), "r"(table.y), "r"(nibbles));
  return bytes;
}

// (word & mask) ^ flips in one instruction, where the compiler takes two for two constants.
__device__ inline uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}

// The bits of `ones` where `mask` is set, and of `zeros` elsewhere, in one instruction.
__device__ inline uint32_t merge_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(ones) : "r"(mask), "r"(zeros));
  return ones;
}

// Whether f8_e4m3 is widened by the instruction that sm_89 has for it, or by moving its bits.
#ifndef F8_CONVERT
#define F8_CONVERT (ARCH >= 890)
#endif

constexpr float E4M3_FACTOR = F8_CONVERT ? 1 : 256;

// The low or the high two bytes of a word as a pair of f16 (sm_89).
__device__ inline uint32_t e4m3_to_halves(uint32_t word, int high) {
  uint32_t halves;
  uint16_t pairs[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(high ? pairs[1] : pairs[0]));
  return halves;
}

// The nearest finite f8_e4m3 (sm_89).
__device__ inline uint8_t float_to_e4m3(float value) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return pair;
}

// Byte i of a word as an f8_e4m3, divided by E4M3_FACTOR. Both paths widen two bytes to f16 at once.
// Without F8_CONVERT the two NaN codes become finite, but ggml's check of a tensor refuses those codes.
__device__ inline float e4m3_to_float(uint32_t word, int i) {
#if F8_CONVERT
  return half_to_float(e4m3_to_halves(word, i / 2) >> i % 2 * 16);
#else
  uint32_t tops = i % 2 ? word : word << 8;
  return half_to_float(merge_bits(0x3f803f80, tops >> 1, tops & 0x80008000) >> i / 2 * 16);
#endif
}

// ---- Loads

// Sixteen bytes of weights.
__device__ inline uint4 load_weights(const uint4* p) {
#if STREAMING && ARCH >= 700
  uint4 v;
  asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
      : "l"(p));
  return v;
#else
  return __ldg(p);
#endif
}

// Loads four floats that the previous launch may have just written. The load bypasses L1, and the
// compiler never moves it above the wait for that launch.
__device__ inline float4 load_fresh(const float4* p) {
  float4 v;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(p)
               : "memory");
  return v;
}

// `load_fresh` if `wanted`, or else zeros. With a predicate, the compiler computes addresses only once.
__device__ inline float4 load_fresh_if(bool wanted, const float4* p) {
  float4 v{};
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %5, 0; @p ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4]; }"
      : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
      : "l"(p), "r"(+wanted)
      : "memory");
  return v;
}

// `load_fresh` for one 32-bit word.
template <class T> __device__ inline T load_fresh(const T* p) {
  static_assert(sizeof(T) == 4);
  union {
    uint32_t bits;
    T value;
  } word;
  asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(word.bits) : "l"(p) : "memory");
  return word.value;
}

// `load_fresh` for one float if `wanted`, or else zero.
__device__ inline float load_fresh_if(bool wanted, const float* p) {
  float value = 0;
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p ld.global.cg.f32 %0, [%1]; }"
               : "+f"(value)
               : "l"(p), "r"(+wanted)
               : "memory");
  return value;
}

// Two words of shared memory if `wanted`, or else zeros. If this were written as a choice between
// two values, the compiler would repeat the choice at each use.
__device__ inline uint2 load_shared_if(bool wanted, const uint2* p) {
  uint2 v{};
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %3, 0; @p ld.shared.v2.b32 {%0, %1}, [%2]; }"
               : "+r"(v.x), "+r"(v.y)
               : "r"(shared_address(p)), "r"(+wanted)
               : "memory");
  return v;
}

// Starts to bring a line into L2.
__device__ inline void prefetch_line(const void* p) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(p));
}

// Stores a word to shared memory if `wanted`. In a cluster it goes to every thread block. The store
// is predicated, because an `if` would make the compiler branch.
__device__ inline void store_shared_if(bool wanted, uint32_t address, int word) {
#if CLUSTER > 1
  for (int rank = 0; rank < CLUSTER; rank++)
    asm volatile(
        "{ .reg .pred p; .reg .b32 to; setp.ne.s32 p, %0, 0; mapa.shared::cluster.u32 to, %1, %3;\n"
        "@p st.shared::cluster.b32 [to], %2; }" ::"r"(+wanted),
        "r"(address), "r"(word), "r"(rank)
        : "memory");
#else
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.shared.b32 [%1], %2; }" ::"r"(+wanted),
               "r"(address), "r"(word)
               : "memory");
#endif
}

// A predicated store of a float to global memory.
__device__ inline void store_if(bool wanted, float* to, float value) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(+wanted),
               "l"(to), "f"(value));
}

// A barrier for some of a block's warps. __syncthreads is number 0.
__device__ inline void sync_warps(int barrier, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

// Counts this warp in at a `sync_warps` barrier, without waiting there.
__device__ inline void arrive_with_warps(int barrier, int warps) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

#if ARCH >= 800
// Starts a copy of 16 bytes from global to shared memory that takes no register.
__device__ inline void copy_async(uint4* to, const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// Starts a copy of one float from global to shared memory.
__device__ inline void copy_async(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// Starts a copy of 16 bytes if `wanted`, by a predicate.
__device__ inline void copy_async_if(bool wanted, uint4* to, const uint4* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          shared_address(to)),
      "l"(from), "r"(+wanted)
      : "memory");
}

// Like `copy_async_if`, with `to` as a shared-memory address. Writes zeros if `clears` is negative.
__device__ inline void copy_or_clear_if(bool wanted, int clears, uint32_t to, const void* from) {
  asm volatile(
      "{ .reg .pred p, q; setp.ne.s32 p, %2, 0; setp.lt.s32 q, %3, 0;\n"
      "@p cp.async.cg.shared.global [%0], [%1], 16, q; }" ::"r"(to),
      "l"(from), "r"(+wanted), "r"(clears)
      : "memory");
}

// Commits this thread's copies since the last commit as one group.
__device__ inline void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the newest PENDING.
template <int PENDING> __device__ inline void wait_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#endif

// The instructions of later GPUs, which use the functions above.
#include "parts/ptx_mma.cuh"
#include "parts/ptx_async.cuh"
