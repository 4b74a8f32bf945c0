// Inline PTX for the tensor cores and their 16-bit operands (sm_80). Include parts/ptx.cuh for it.
#pragma once

#if ARCH >= 800
// Two floats as f16, the first in the low half.
__device__ inline uint32_t pack_halves(float low, float high) {
  uint32_t packed;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// Two floats as bf16 ("brain" floats), the first in the low half.
__device__ inline uint32_t pack_brains(float low, float high) {
  uint32_t packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// Arithmetic on pairs of f16.
__device__ inline uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Transposes an 8x8 matrix of 16-bit values, of which lane 4g + c has columns 2c and 2c + 1 of row g.
__device__ inline uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four 8x8 matrices of f16 as `mma` takes them. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSED> __device__ inline uint4 load_matrices(const void* row) {
  uint4 m;
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
  return m;
}

// Two 8x8 matrices of f16, not transposed. The first 16 lanes give the addresses of the rows.
__device__ inline uint2 load_two_matrices(const void* row) {
  uint2 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(m.x), "=r"(m.y)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// sums (16x8, f32) += a (16x16) times b (16x8), in f16 or with BRAIN in bf16. Rows 0 to 7 are in x
// and y of `sums`, and in x and z of `a`.
template <bool BRAIN> __device__ inline void multiply_floats(float4& sums, uint4 a, uint2 b) {
#define QGEMV_MMA(types)                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types           \
      ".f32 {%0, %1, %2, %3},"                                 \
      " {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if (BRAIN) QGEMV_MMA("bf16.bf16");
  else QGEMV_MMA("f16.f16");
}

// sums (16x8, f32) += a (16x8) times b (8x8), in tf32: floats whose low 13 bits are ignored.
__device__ inline void multiply_tf32(float4& sums, float4 a, float2 b) {
  auto bits = [](float value) { return __float_as_uint(value); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(bits(a.x)), "r"(bits(a.y)), "r"(bits(a.z)), "r"(bits(a.w)), "r"(bits(b.x)),
        "r"(bits(b.y)));
}

// sums (16x8, int32) += a (16x32) times b (32x8), in signed bytes.
__device__ inline void multiply_bytes(int4& sums, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums.x), "+r"(sums.y), "+r"(sums.z), "+r"(sums.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// sums (16x8, int32) += a (16x16) times b (16x8), in signed bytes.
__device__ inline void multiply_bytes(int4& sums, uint2 a, uint32_t b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6},"
      " {%0, %1, %2, %3};"
      : "+r"(sums.x), "+r"(sums.y), "+r"(sums.z), "+r"(sums.w)
      : "r"(a.x), "r"(a.y), "r"(b));
}
#endif
