// The kernels around a measurement: random data, eviction, repacking and the roof's readers.
#include "support/stream.cuh"

// Incompressible bits. Zeros could read faster than weights do.
extern "C" __global__ void fill(uint64_t* data, uint64_t count) {
  uint64_t threads = (uint64_t)gridDim.x * blockDim.x;
  for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += threads) {
    uint64_t bits = (i + 1) * 0x9e3779b97f4a7c15;
    for (int round = 0; round < 2; round++) bits = (bits ^ bits >> 29) * 0xd6e8feb86659fd93;
    data[i] = bits;
  }
}

// Ordinary loads, whose lines displace what was cached. Lines marked as read once would only
// displace each other, and stores would leave dirty lines for the next kernel to write back.
extern "C" __global__ void evict(const uint4* data, uint64_t count, float* sink) {
  uint64_t i = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x;
  uint4 v = i < count ? __ldcg(data + i) : uint4{};
  keep(v.x ^ v.y ^ v.z ^ v.w, sink);
}

// Repacks quant blocks that begin with an f16 scale into a plane of quants and a plane of scales.
// Each thread moves 2 bytes.
extern "C" __global__ void split_planes(const uint16_t* from, uint16_t* to, uint64_t blocks,
                                        uint64_t block_halves) {
  uint64_t i = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x;
  uint64_t block = i / block_halves, at = i % block_halves, quants = block_halves - 1;
  if (block < blocks) to[at ? block * quants + at - 1 : blocks * quants + block] = from[i];
}

// With overlap, a reader starts while the previous reader finishes, but still ends after it.
template <int LOADS> __device__ inline void reader(const uint4* data, uint64_t count, float* sink) {
#if ARCH >= 900
  release_next_launch();
#endif
  keep(stream<LOADS>(data, count), sink);
#if ARCH >= 900
  if (blockIdx.x == gridDim.x - 1) wait_for_previous_launch();
#endif
}

extern "C" __global__ void read1(const uint4* data, uint64_t count, float* sink) {
  reader<1>(data, count, sink);
}

extern "C" __global__ void read2(const uint4* data, uint64_t count, float* sink) {
  reader<2>(data, count, sink);
}

extern "C" __global__ void read4(const uint4* data, uint64_t count, float* sink) {
  reader<4>(data, count, sink);
}

extern "C" __global__ void read8(const uint4* data, uint64_t count, float* sink) {
  reader<8>(data, count, sink);
}

#if ARCH >= 900
// The copy engine as a reader: one thread keeps a ring of copies in flight, and nothing reads them.
extern "C" __global__ void read_bulk(const uint4* data, uint64_t count, float*) {
  constexpr int SLOTS = 4, VECTORS = 512;
  __shared__ __align__(128) uint4 ring[SLOTS][VECTORS];
  __shared__ uint64_t landed[SLOTS];
  if (threadIdx.x) return;
  release_next_launch();
  for (uint64_t& barrier : landed) barrier_init(&barrier);
  fence_for_copy_engine();
  int i = 0;
  for (uint64_t at = blockIdx.x * VECTORS; at < count; at += gridDim.x * VECTORS, i++) {
    if (i >= SLOTS) barrier_wait(landed + i % SLOTS, i / SLOTS - 1);
    copy_bulk(ring[i % SLOTS], data + at, 16 * min((uint64_t)VECTORS, count - at),
              landed + i % SLOTS);
  }
  for (int last = max(0, i - SLOTS); last < i; last++)
    barrier_wait(landed + last % SLOTS, last / SLOTS);
  if (blockIdx.x == gridDim.x - 1) wait_for_previous_launch();
}
#endif
