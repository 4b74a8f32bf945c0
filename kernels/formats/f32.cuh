// f32: IEEE single precision.
#include "qgemv.cuh"

__device__ inline float weight(const uint8_t* block, int) { return *(const float*)block; }

__device__ inline float word_weight(uint32_t word, int) { return __uint_as_float(word); }

#include "parts/floats.cuh"
