// Interface 1: what a kernel file and qgemv agree on. qgemv's own kernels and yours use it alike.
//
// A file defines `plan`, which qgemv runs once for each shape, and `gemv`, which it times. It is
// compiled once for each type, with TYPE_Q4_0 (say), BLOCK_LEN and BLOCK_BYTES defined.
#pragma once

#ifdef __CUDACC_RTC__
// NVRTC has no standard headers.
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
#else
#include <stdint.h>
#endif

// The architecture whose code paths to take, such as 900. `--arch` lowers it.
#ifndef ARCH
#define ARCH __CUDA_ARCH__
#endif

// Another matrix that multiplies the same x in the same launch.
struct Sibling {
  const uint8_t* w;
  float* y;
  int rows;  // 0 if there is none
};

// One launch: y = W x.
struct Gemv {
  const uint8_t* w;  // 256-byte aligned, and readable up to the next multiple of 16 bytes
  const float* x;
  float* y;
  int rows, cols;
  void* scratch;  // Launch::scratch_bytes, at first zeros; all launches of a token share it

  // With the `experts` feature. The thread blocks of a blockIdx.y multiply matrix experts[blockIdx.y].
  const int* experts;  // null for a dense matrix
  int used;            // gridDim.y
  int x_stride;        // floats between the experts' inputs; 0 if they share one

  Sibling siblings[2];  // with the `groups` feature

  int settings[16];  // from Launch::settings

#ifdef QGEMV_BATCH
  // With the `batch` feature, `w` is only 128-byte aligned and the grid has one dimension. A *slot*
  // is one product of a matrix with an input, and fills `rows` values of y. There are batch * used
  // slots. With a router they are ordered token by token, and no token has an expert twice. Otherwise
  // they go matrix by matrix, and `experts` is null. A sibling's y holds a slot for each token.
  int batch;           // tokens, from 1 to 8
  int choices;         // the experts that a router chooses from; 0 without one
  int experts_stride;  // from one token's list in `experts` to the next's

  __device__ int slot_matrix(int slot) const {
    return experts ? __ldcg(experts + slot / used * experts_stride + slot % used) : slot / batch;
  }
  __device__ const uint8_t* slot_w(int slot) const {
    return w + slot_matrix(slot) * (rows * row_bytes());
  }
  __device__ int slot_input(int slot) const { return x_stride ? slot : slot / used; }
  __device__ const float* slot_x(int slot) const { return x + slot_input(slot) * cols; }
#endif

  __device__ uint64_t row_bytes() const { return (uint64_t)(cols / BLOCK_LEN) * BLOCK_BYTES; }

  // Points w, x and y at the expert that blockIdx.y selects.
  __device__ void select_expert() {
    if (!experts) return;
    w += __ldcg(experts + blockIdx.y) * (rows * row_bytes());
    x += blockIdx.y * x_stride;
    y += blockIdx.y * rows;
  }

  // `select_expert` on a copy, because from sm_100 on NVRTC 13.5 moves a parameter that the kernel
  // changes to every thread's stack. If there are experts, `wait` is called before their list is read.
  template <class Wait> __device__ Gemv of_expert(Wait wait) const {
    Gemv own = *this;
    if (own.experts) wait();
    own.select_expert();
    return own;
  }
  __device__ Gemv of_expert() const {
    return of_expert([] {});
  }
};

struct Gpu {
  int sms;
  int threads_per_sm;
  int shared_per_sm;     // bytes
  int shared_per_block;  // the most dynamic shared memory that `gemv` can have
};

// How to launch `gemv`. Only `grid` and `block` are required.
struct Launch {
  int grid, block;
  int shared_bytes = 0;  // with more than the device has, qgemv reports the kernel as `skipped`
  int carveout = -1;     // percent of L1 to keep as shared memory; -1 leaves it to the driver
  int cluster = 1;       // thread blocks in a cluster
  int overlap = 0;       // 1 lets `gemv` start before the previous launch has ended (sm_90)
                         // With the `batch` feature, 2 lets `prepare` do so too

  // If `prepare_grid` is set, the file's `prepare` kernel runs before each `gemv`, and is timed with it.
  int prepare_grid = 0, prepare_block = 0;
  int scratch_bytes = 0;

  int settings[16] = {};  // yours, handed on to `gemv`
  char refusal[92] = {};

  // If set, the file's `finish` kernel runs on this grid after each `gemv`, otherwise launched like it.
  int finish_grid = 0;

  // If not 0, the forms in which a batched kernel of interface 2 can take x and leave y quantized.
  // step.h says more, at Handover.
  int x_form = 0, y_form = 0;
};

// What `plan` returns for a shape that the kernel cannot take.
__device__ inline Launch refuse(const char* reason) {
  Launch launch{};
  for (int i = 0; reason[i] && i + 1 < sizeof launch.refusal; i++) launch.refusal[i] = reason[i];
  return launch;
}

__device__ inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

// The f16 in the low 16 bits, subnormals included.
__device__ inline float half_to_float(uint32_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)bits));
  return value;
}

// The f16 at an even address.
__device__ inline float half_at(const uint8_t* p) { return half_to_float(*(const uint16_t*)p); }

// The sum over a whole warp, in every lane.
__device__ inline float warp_sum(float value) {
  for (int offset = 16; offset; offset /= 2) value += __shfl_xor_sync(~0u, value, offset);
  return value;
}
