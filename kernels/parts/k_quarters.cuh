// What q2_K, q3_K, q6_K and tq2_0 share. In each half of a quant block of 256, one byte holds two
// bits of weights j, j + 32, j + 64 and j + 96. For the formats that derive from `Quarters`, which
// q2_K does not, 16 such bytes make a unit. In the K types each 16 weights have a scale.
#pragma once
#include "parts/int8_x.cuh"

struct Quarters : Int8Format {
  using X = XQuarters;

  __device__ static X unit_x(const Activations& xs, int unit, int first_unit = 0) {
    return xs.quarters(first_unit + unit);
  }
};

// The two bits of weight i.
__device__ inline int crumb(const uint8_t* crumbs, int i) {
  return crumbs[i / 128 * 32 + i % 32] >> i / 32 % 4 * 2 & 3;
}

// Which of a quant block's 16 scales belongs to run `run` of unit `part`.
__device__ inline int scale_index(int part, int run) { return part / 2 * 8 + 2 * run + part % 2; }

// Byte i of four bytes that are each under 128. On Hopper, using both dp4a and prmt shares the work
// between two of the SM's pipelines. On sm_120 that would spill in a launch of mixed types.
__device__ inline int pick_byte(uint32_t bytes, int i) {
  return ARCH == 900 && i >= 2 ? dot4(bytes, 1 << 8 * i, 0) : __byte_perm(bytes, 0, 0x4440 + i);
}

// The dot product of x with the field of `bits` bits from bit `shift` of each of 16 bytes. The
// fields are multiplied in place, and only their sum is shifted.
template <class W>
__device__ inline int field_dot(const W& w, int shift, int bits, const XRun<4>& x) {
  uint32_t mask = each_byte((1 << bits) - 1) << shift;
  int sum = 0;
  for (int i = 0; i < 4; i++) sum = dot4_unsigned(w.words[i] & mask, x.q[i], sum);
  return sum >> shift;
}
