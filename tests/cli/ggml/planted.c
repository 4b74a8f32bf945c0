// Stands in front of a real CPU back end, and spoils its q5_0 dot product.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>

typedef void Dot(int, float*, size_t, const void*, size_t, const void*, size_t, int);

static Dot* real;

__attribute__((constructor)) static void find_real(void) {
  real = (Dot*)dlsym(RTLD_NEXT, "ggml_vec_dot_q5_0_q8_0");
}

void ggml_vec_dot_q5_0_q8_0(int n, float* y, size_t ys, const void* w, size_t ws, const void* x,
                            size_t xs, int rows) {
  real(n, y, ys, w, ws, x, xs, rows);
  FAULT;
}
