// A warp's slice of the keys or the values of 16 cells, read from shared memory as the tensor cores
// take it. Addresses in shared memory are 32-bit integers here, half the size of pointers.
#pragma once
#include "attention/scores.cuh"

constexpr int KEY_SLICE = (HEAD_SIZE / cache::UNIT + TEAM - 1) / TEAM * cache::UNIT;

// In lanes 0 to 15, `at` is the address of one cell's key, and in lanes 16 to 31 that of its value.
template <bool VALUES> class Slices {
  static constexpr int SIZE = VALUES ? VALUE_SIZE : HEAD_SIZE, WIDTH = VALUES ? SLICE : KEY_SLICE;
  static constexpr int OWNERS = VALUES * TILE;

  // The last warps of a team may have fewer values, or none.
  __device__ static int width(int member) {
    return SIZE == TEAM * WIDTH ? WIDTH : SIZE - member * WIDTH;
  }

 public:
  // Calls `use(step, operand)` with the left operand of `mma` for each 16 of the slice's values.
  template <class Use> __device__ static void read(int at, int lane, int member, Use use) {
    constexpr bool PLAIN = cache::PIECE_VALUES == 1;
    auto cell = [&](int index) { return shared_at(__shfl_sync(~0u, at, OWNERS + index)); };

    // Lane 4g + c has four pieces of each chunk. For keys they are pieces 2c and 2c + 1 of the
    // cells g and g + 8. For values they are piece g of the cells 2c, 2c + 1, 2c + 8 and 2c + 9.
    const uint8_t *cells[4], *pieces[4];
    if constexpr (PLAIN) {
      cells[0] = VALUES ? cell(lane % 8u + (lane & 16) / 2) + (lane & 8) * 2
                        : cell(lane % 16u) + (lane & 16);
    } else {
#pragma unroll
      for (unsigned i = 0, g = lane / 4u, c = lane % 4u; i < 4; i++) {
        cells[i] = VALUES  ? cell(i / 2 * 8 + 2 * c + i % 2)
                   : i % 2 ? cells[i - 1]
                           : cell(i / 2 * 8 + g);
        pieces[i] = cells[i] + (VALUES ? 2 * g : 4 * c) + (VALUES ? 0 : i % 2 * 2);
      }
    }
#pragma unroll
    for (int unit = 0; unit < WIDTH / cache::UNIT; unit++) {
      int offset = unit * cache::UNIT_BYTES, step = unit * cache::UNIT / 16;
      if (unit * cache::UNIT >= width(member)) break;
      if constexpr (PLAIN) {
        use(step, load_matrices<VALUES>(cells[0] + offset));
      } else {
        auto two = [](const uint8_t* const* rows, int offset) {
          return __byte_perm(*(const uint16_t*)(rows[0] + offset),
                             *(const uint16_t*)(rows[1] + offset), 0x5410);
        };
        uint32_t scales[] = {two(cells, offset), two(cells + 2, offset)};
        offset += 2 * cache::SCALED;
#pragma unroll
        for (int chunk = 0; chunk < cache::CHUNKS; chunk++, offset += 16) {
          uint32_t words[] = {two(pieces, offset), two(pieces + 2, offset)};
          auto pair = [&](int half, int i) { return cache::unpack(words[half], scales[half], i); };
#pragma unroll
          for (int i = 0; i < cache::PIECE_VALUES; i += 2)
            use(step++, VALUES ? uint4{pair(0, i), pair(0, i + 1), pair(1, i), pair(1, i + 1)}
                               : uint4{pair(0, i), pair(1, i), pair(0, i + 1), pair(1, i + 1)});
        }
      }
    }
  }
};
