// f16: IEEE half precision.
#include "qgemv.cuh"

__device__ inline float weight(const uint8_t* block, int) { return half_at(block); }

__device__ inline float word_weight(uint32_t word, int i) { return half_to_float(word >> 16 * i); }

#include "parts/floats.cuh"
