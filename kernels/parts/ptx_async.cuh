// Inline PTX for what runs beside a thread from sm_90 on: the copy engine and its barriers, the
// previous launch, and the other thread blocks of a cluster. Include parts/ptx.cuh for it.
#pragma once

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
