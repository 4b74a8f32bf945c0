// Division takes some forty instructions, each of which a launch waits for. These ways take three.
#pragma once
#include "parts/ptx.cuh"

// For numbers under 2^20.
__device__ inline int small_quotient(int number, int divisor) {
  return (number + 0.5f) * reciprocal(divisor);
}
__device__ inline int small_remainder(int number, int divisor) {
  return number - divisor * small_quotient(number, divisor);
}

// For a divisor that `plan` knows.
struct Divisor {
  unsigned value, inverse;

  __device__ static Divisor of(unsigned value) { return {value, 0x7fffffffu / value + 1}; }
  __device__ int quotient(unsigned number) const { return __umulhi(2 * number, inverse); }

  // Divides the number, and returns the remainder.
  __device__ int take(int& number) const {
    int whole = number;
    return number = quotient(whole), whole - number * value;
  }
};
