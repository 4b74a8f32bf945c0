// The matrices that a launch reads, each with the slots that multiply it: its columns.
#pragma once
#include "batch/layout.cuh"

class Matrices {
  struct Expert {
    int number, columns;
    uint8_t slots[8], inputs[8];
  };

  const Gemv& g;
  uint32_t* chosen;  // a bit for each expert
  Expert* experts;   // those, in order

 public:
  int count;

  __device__ static int bytes(const Gemv& g) {
    return g.choices ? MOST_CHOICES / 8 + g.batch * g.used * sizeof(Expert) : 0;
  }

  // Run by the whole block. With a router it waits for the previous launch.
  __device__ Matrices(const Gemv& g, uint8_t* memory)
      : g(g),
        chosen((uint32_t*)memory),
        experts((Expert*)(memory + MOST_CHOICES / 8)),
        count(g.used) {
    if (!g.choices) return;
    unsigned slot = threadIdx.x;
    bool exists = slot < g.batch * g.used;
    int input = g.slot_input(slot);
    const int* listed = g.experts + slot / g.used * g.experts_stride + slot % g.used;
    if (slot < MOST_CHOICES / 32) chosen[slot] = 0;
    if (exists) experts[slot].columns = 0;
    __syncthreads();

    wait_for_previous_launch();
    unsigned number = exists ? load_fresh(listed) : 0;
    if (exists) atomicOr(chosen + number / 32, 1u << number % 32);
    __syncthreads();

    if (exists) {
      Expert* own = experts + __popc(chosen[number / 32] & ((1u << number % 32) - 1));
      for (int word = 0; word < number / 32; word++) own += __popc(chosen[word]);
      unsigned column = atomicAdd(&own->columns, 1);
      if (column == 0) own->number = number;
      if (column < 8) own->slots[column] = slot, own->inputs[column] = input;
    }
    count = __reduce_add_sync(~0u, __popc(chosen[threadIdx.x % 32]));
    __syncthreads();
  }

  // The first row of a band.
  __device__ const uint8_t* weights(const Band& band, const Layout& l) const {
    if (is_sibling(g, band.matrix)) return sibling(band).w + (int64_t)band.row * l.row_bytes;
    int number = g.choices ? experts[band.matrix].number : band.matrix;
    return g.w + (int64_t)(number * g.rows + band.row) * l.row_bytes;
  }

  __device__ int columns(int matrix) const {
    return g.choices ? min(experts[matrix].columns, g.batch) : g.batch;
  }

  // Where a column of the band's first row goes.
  __device__ float* y(const Band& band, int column) const {
    if (is_sibling(g, band.matrix))
      return sibling(band).y + (column * sibling(band).rows + band.row);
    int slot = g.choices ? experts[band.matrix].slots[column] : band.matrix * g.batch + column;
    return g.y + (slot * g.rows + band.row);
  }

  // Which vector of x a column is.
  __device__ int input(int matrix, int column) const {
    if (is_sibling(g, matrix)) return column;
    return g.choices ? experts[matrix].inputs[column] : matrix * g.batch + column;
  }

 private:
  __device__ Sibling sibling(const Band& band) const {
    return band.matrix > 1 ? g.siblings[1] : g.siblings[0];
  }
};
