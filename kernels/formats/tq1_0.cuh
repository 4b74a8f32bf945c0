// tq1_0: runs of 32, 16 and 4 bytes, then an f16 scale. A byte is a fraction of 256 whose digits in
// base 3 are quants, offset by 1. A byte has five digits, or four in the last run. A run's weights
// are the first digits of all its bytes, then the second digits, and so on.
#pragma once
#include "parts/int8_x.cuh"

struct TQ1_0 : Int8Format {
  static constexpr int ID = 34, BYTES = 54;
  static constexpr bool TIGHT = true;
  // SLOW would bring more warps, whose registers could not hold this format's x.
  static constexpr bool SLOW = false;
  static constexpr uint32_t EVEN = 0x00ff00ff;

  // A unit is all the digits of every fourth word of the first two runs, and one digit of each byte
  // of the last run. So it multiplies two words in each of the eight quant blocks of x.
  struct X {
    int q[16];  // for each digit its three words of x, then the word for the last run
    float scales[8], sum;
  };

  __device__ static int power_of_3(int n) { return __byte_perm(0x1b090301, 81, 0x5550 + n); }

  __device__ static float weight(const uint8_t* block, int i) {
    int byte = i < 160 ? i % 32 : i < 240 ? 32 + i % 16 : 48 + i % 4;
    int digit = i < 160 ? i / 32 : i < 240 ? i / 16 - 10 : i / 4 - 60;
    return half_at(block + 52) * (((block[byte] * power_of_3(digit) & 0xff) * 3 >> 8) - 1);
  }

  // The quant block of x that word i of a unit multiplies.
  __device__ static int x_block(int i) { return i == 15 ? 7 : i % 3 < 2 ? i / 3 : 5 + i / 6; }

  __device__ static X unit_x(const Activations& xs, int unit, int first_unit = 0) {
    X x{};
    int first = 2 * (first_unit + unit / 4 * 4);
#pragma unroll
    for (int i = 0; i < 16; i++) {
      int b = x_block(i), half = i == 15 ? 1 : i % 3 < 2 ? i % 3 : i / 3 % 2;
      x.q[i] = xs.word(first + b, 4 * half + unit % 4);
      x.scales[b] = xs.scale(first + b);
      x.sum += x.scales[b] * dot4(each_byte(1), x.q[i], 0);
    }
    return x;
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    const uint8_t* block = row + unit / 4 * BYTES;
    int part = unit % 4, dots[8] = {};
#pragma unroll
    for (int w = 0; w < 4; w++) {
      uint32_t word = Words<4, 2>(block + 16 * w + (w < 3 ? 4 * part : 0)).words[0];
      // With 16 bits for each fraction, tripling it leaves the next digit in the upper byte.
      uint32_t even = word, odd = word >> 8;
      if (w == 3) even = (even & EVEN) * power_of_3(part), odd = (odd & EVEN) * power_of_3(part);
#pragma unroll
      for (int i = w < 3 ? w : 15; i < (w < 3 ? 15 : 16); i += 3) {
        even = 3 * (even & EVEN), odd = 3 * (odd & EVEN);
        dots[x_block(i)] = dot4(__byte_perm(even, odd, 0x7351), x.q[i], dots[x_block(i)]);
      }
    }
    float sum = -x.sum;
    for (int b = 0; b < 8; b++) sum += x.scales[b] * dots[b];
    return half_at(block + 52) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    auto digits = [](uint32_t word, int n) {
      auto tripled = [=](uint32_t two) { return 3 * ((two & EVEN) * power_of_3(n) & EVEN); };
      return bytes_less(__byte_perm(tripled(word), tripled(word >> 8), 0x7351), 1);
    };
    uint2 quants{digits(row.own(b < 5 ? 0 : 32), b < 5 ? b : 2 * b - 10),
                 b < 5   ? digits(row.own(16), b)
                 : b < 7 ? digits(row.own(32), 2 * b - 9)
                         : digits(row.word(48), quad_lane())};
    return Slice<>{quants, row.half(52)};
  }
};
