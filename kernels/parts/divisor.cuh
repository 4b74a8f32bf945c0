// Integer division in three instructions. The usual forty or so would all add to a launch's latency.
#pragma once
#include "parts/ptx.cuh"

// For numbers under 2^20.
__device__ inline int small_quotient(int number, int divisor) {
  return (number + 0.5f) * reciprocal(divisor);
}
__device__ inline int small_remainder(int number, int divisor) {
  return number - divisor * small_quotient(number, divisor);
}

// Divides by multiplying, for a divisor that `plan` knows ahead of the launch.
struct Divisor {
  unsigned value, inverse;

  __device__ static Divisor of(unsigned value) { return {value, 0x7fffffffu / value + 1}; }
  __device__ int quotient(unsigned number) const { return __umulhi(2 * number, inverse); }

  // Replaces `number` with its quotient, and returns the remainder.
  __device__ int take(int& number) const {
    int whole = number;
    return number = quotient(whole), whole - number * value;
  }
};
