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

#if ARCH >= 800
// ---- Tensor cores

// Two floats as f16, the first in the low half.
__device__ inline uint32_t pack_halves(float low, float high) {
  uint32_t packed;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// Two floats as bf16 ("brain" floats), the first in the low half.
__device__ inline uint32_t pack_brains(float low, float high) {
  uint32_t packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// Arithmetic on pairs of f16.
__device__ inline uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Transposes an 8x8 matrix of 16-bit values, of which lane 4g + c has columns 2c and 2c + 1 of row g.
__device__ inline uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four 8x8 matrices of f16 as `mma` takes them. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSED> __device__ inline uint4 load_matrices(const void* row) {
  uint4 m;
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
  return m;
}

// Two 8x8 matrices of f16, not transposed. The first 16 lanes give the addresses of the rows.
__device__ inline uint2 load_two_matrices(const void* row) {
  uint2 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(m.x), "=r"(m.y)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// sums (16x8, f32) += a (16x16) times b (16x8), in f16 or with BRAIN in bf16. Rows 0 to 7 are in x
// and y of `sums`, and in x and z of `a`.
template <bool BRAIN> __device__ inline void multiply_floats(float4& sums, uint4 a, uint2 b) {
#define QGEMV_MMA(types)                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types           \
      ".f32 {%0, %1, %2, %3},"                                 \
      " {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if (BRAIN) QGEMV_MMA("bf16.bf16");
  else QGEMV_MMA("f16.f16");
}

// sums (16x8, f32) += a (16x8) times b (8x8), in tf32: floats whose low 13 bits are ignored.
__device__ inline void multiply_tf32(float4& sums, float4 a, float2 b) {
  auto bits = [](float value) { return __float_as_uint(value); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(bits(a.x)), "r"(bits(a.y)), "r"(bits(a.z)), "r"(bits(a.w)), "r"(bits(b.x)),
        "r"(bits(b.y)));
}

// sums (16x8, int32) += a (16x32) times b (32x8), in signed bytes.
__device__ inline void multiply_bytes(int4& sums, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums.x), "+r"(sums.y), "+r"(sums.z), "+r"(sums.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// sums (16x8, int32) += a (16x16) times b (16x8), in signed bytes.
__device__ inline void multiply_bytes(int4& sums, uint2 a, uint32_t b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6},"
      " {%0, %1, %2, %3};"
      : "+r"(sums.x), "+r"(sums.y), "+r"(sums.z), "+r"(sums.w)
      : "r"(a.x), "r"(a.y), "r"(b));
}
#endif

#if ARCH >= 900
// ---- Barriers in shared memory, which the copy engine can signal

// Sets up an mbarrier whose phase ends after `arrivals` arrivals.
__device__ inline void barrier_init(uint64_t* barrier, int arrivals = 1) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

// Makes this thread's writes to shared memory visible to the copy engine.
__device__ inline void fence_for_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void barrier_arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Waits for the end of `phase`, which must be the current one or the one before it.
__device__ inline void barrier_wait(uint64_t* barrier, int phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(phase & 1)
      : "memory");
}

// Waits for the end of a barrier's first phase, when its bytes come from another block of the cluster.
__device__ inline void barrier_wait_for_cluster(uint64_t* barrier) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier))
      : "memory");
}

// Whether `phase` has ended, which must be the current one or the one before it.
__device__ inline bool barrier_passed(uint64_t* barrier, int phase = 0) {
  int passed;
  asm volatile(
      "{ .reg .pred done;\n"
      "mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
      "selp.s32 %0, 1, 0, done; }"
      : "=r"(passed)
      : "r"(shared_address(barrier)), "r"(phase & 1)
      : "memory");
  return passed;
}

// ---- The copy engine (TMA). Addresses and sizes are multiples of 16.

__device__ inline uint64_t weight_policy() {
  uint64_t policy;
#if STREAMING
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#else
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
#endif
  return policy;
}

// From sm_120 a copy to shared::cluster compiles to a system call. CUDA 12.8 has the shared::cta form.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
#define BULK_TARGET "shared::cta"
#else
#define BULK_TARGET "shared::cluster"
#endif

// Starts a copy from global to shared memory, and ends the barrier's phase when it has landed.
__device__ inline void copy_bulk(void* to, const void* from, int bytes, uint64_t* barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
      "cp.async.bulk." BULK_TARGET
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(weight_policy())
      : "memory");
}

// Starts one of several copies that share a barrier. `expect_pieces` must follow the last of them.
__device__ inline void copy_piece(uint32_t to, const void* from, int bytes, uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk." BULK_TARGET
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(weight_policy())
      : "memory");
}

// Tells the barrier how many bytes to expect, and arrives at it. Some may have landed already.
__device__ inline void expect_pieces(int bytes, uint64_t* barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// True in exactly one lane of a whole warp. With elect.sync, the compiler knows that the lane is alone.
__device__ inline bool is_elected() {
  // CUDA 12.9 crashes on a copy under `elect` for sm_120.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200 && __CUDACC_VER_MAJOR__ < 13
  return threadIdx.x % 32 == 0;
#else
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.s32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
#endif
}

// Starts to bring bytes into L2.
__device__ inline void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
               "r"(bytes), "l"(weight_policy()));
}

// ---- Programmatic dependent launch

// Lets the next launch start, once every thread block of this launch has called this or exited.
__device__ inline void release_next_launch() { asm volatile("griddepcontrol.launch_dependents;"); }

// Returns when the previous launch has ended and its writes can be seen. Until then only weights
// may be touched.
__device__ inline void wait_for_previous_launch() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// ---- Clusters

__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores a float at `to` in the cluster's block `rank`, and counts its bytes at that block's `barrier`.
__device__ inline void send_to_block(int rank, float* to, float value, uint64_t* barrier) {
  asm volatile(
      "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %1, %0;\n"
      "mapa.shared::cluster.u32 barrier, %3, %0;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %2, [barrier]; }" ::"r"(
          rank),
      "r"(shared_address(to)), "r"(__float_as_uint(value)), "r"(shared_address(barrier))
      : "memory");
}
#endif
