// Bytes of shared memory in registers, whatever their alignment.
#pragma once
#include "parts/ptx.cuh"

// A byte in every position of a word, for masks.
__device__ constexpr uint32_t each_byte(uint32_t byte) { return byte * 0x01010101u; }

// BYTES bytes from an address that is a multiple of ALIGN, by the widest loads that this allows.
template <int BYTES, int ALIGN> struct Words {
  static constexpr int COUNT = (BYTES + 3) / 4;
  uint32_t words[COUNT + 1];

  __device__ explicit Words(const uint8_t* p) {
    if constexpr (ALIGN % 16 == 0) {
      for (int i = 0; i < COUNT; i += 4) {
        uint4 v = *(const uint4*)(p + 4 * i);
        words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
      }
    } else if constexpr (ALIGN % 8 == 0) {
      for (int i = 0; i < COUNT; i += 2) {
        uint2 v = *(const uint2*)(p + 4 * i);
        words[i] = v.x, words[i + 1] = v.y;
      }
    } else if constexpr (ALIGN % 4 == 0) {
      for (int i = 0; i < COUNT; i++) words[i] = *(const uint32_t*)(p + 4 * i);
    } else {
      int skew = shared_address(p) % 4;
      for (int i = 0; i <= COUNT; i++) words[i] = *(const uint32_t*)(p - skew + 4 * i);
      for (int i = 0; i < COUNT; i++) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * skew);
    }
  }

  // The four bytes from offset `at`. Here and in `byte` and `half`, `at` must be known at compile time.
  __device__ uint32_t word(int at) const {
    return at % 4 ? __funnelshift_r(words[at / 4], words[at / 4 + 1], 8 * at) : words[at / 4];
  }

  __device__ uint32_t byte(int at) const { return words[at / 4] >> at % 4 * 8 & 0xff; }

  // `at` must be even.
  __device__ float half(int at) const { return half_to_float(words[at / 4] >> at % 4 * 8); }
};

__device__ inline uint32_t shared_word(uint32_t address) {
  return *(const uint32_t*)__cvta_shared_to_generic(address);
}

// Reads 32-bit words from an address in shared memory that is only 2-byte aligned.
class EvenWords {
  uint32_t aligned, shift;

 public:
  __device__ explicit EvenWords(const uint8_t* p)
      : aligned(shared_address(p) & ~3), shift(opaque(8 * shared_address(p))) {}

  // A view that begins `words` words and up to 15 `bits` later. Its reads cost nothing extra.
  __device__ EvenWords from(int words, int bits = 0) const {
    EvenWords later = *this;
    later.aligned += 4 * words, later.shift += bits;
    return later;
  }

  __device__ uint32_t operator[](int i) const {
    return __funnelshift_r(shared_word(aligned + 4 * i), shared_word(aligned + 4 * i + 4), shift);
  }
};
