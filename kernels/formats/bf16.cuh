// bf16: the top half of an f32.
#include "qgemv.cuh"

__device__ inline float word_weight(uint32_t word, int i) {
  return __uint_as_float(i ? word & 0xffff0000 : word << 16);
}

__device__ inline float weight(const uint8_t* block, int) {
  return word_weight(*(const uint16_t*)block, 0);
}

#include "parts/floats.cuh"
