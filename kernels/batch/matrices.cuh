// The matrices that a batched launch reads. A matrix's *columns* are the vectors of x that multiply
// it, one for each of its slots (see qgemv.cuh).
#pragma once
#include "batch/layout.cuh"

class Matrices {
  struct Expert {
    int number, columns;
    uint8_t slots[8], inputs[8];
  };

  const Fused& f;
  uint32_t* chosen;  // a bit for each expert
  Expert* experts;   // the chosen experts, in order of their numbers

 public:
  int count;  // of stacked matrices

  __device__ static int bytes(const Fused& f) {
    return choices(f) ? MOST_CHOICES / 8 + products(f) * sizeof(Expert) : 0;
  }

  // Run by the whole thread block. With a router, this waits for the previous launch.
  __device__ Matrices(const Fused& f, uint8_t* memory)
      : f(f),
        chosen((uint32_t*)memory),
        experts((Expert*)(memory + MOST_CHOICES / 8)),
        count(STACKED ? max(1, f.stack.count) : 1) {
    if (!choices(f)) return;
    unsigned slot = threadIdx.x;
    bool exists = slot < products(f);
    const Experts& e = f.experts;
    int input = e.own_x ? slot : slot / e.used;
    const int* listed = e.chosen + slot / e.used * e.stride + slot % e.used;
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

  // The address of a band's first row.
  __device__ const uint8_t* weights(const Band& band, const Layout& l) const {
    int number = choices(f) ? experts[band.matrix].number : STACKED ? band.matrix : 0;
    int64_t row = number * l.rows + band.stored_row(f);
    return matrix_of(f, band.matrix).w + row * l.row_bytes;
  }

  __device__ int columns(int matrix) const {
    return choices(f) ? min(experts[matrix].columns, f.tokens) : f.tokens;
  }

  // The index in y of the result for the band's first row and this column.
  __device__ int place(const Band& band, int column) const {
    int slot = choices(f) ? experts[band.matrix].slots[column] : own_slot(band.matrix, column);
    return slot * matrix_of(f, band.matrix).rows + band.row;
  }

  // Which vector of x a column is.
  __device__ int input(int matrix, int column) const {
    return choices(f) ? experts[matrix].inputs[column] : own_slot(matrix, column);
  }

 private:
  __device__ int own_slot(int matrix, int column) const {
    return STACKED ? matrix * f.tokens + column : column;
  }
};
