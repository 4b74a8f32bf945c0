// Keeps the codebooks of a launch's formats, if they have any, in shared memory in front of x.
#pragma once
#include "parts/ptx.cuh"

template <class F, class = void> constexpr int CODEBOOK_BYTES = 0;
template <class F> constexpr int CODEBOOK_BYTES<F, decltype(void(F::ENTRIES))> = 4 * F::ENTRIES;

template <class Xs, class... F> class WithCodebooks : public Xs {
  uint32_t first;

 public:
  static constexpr int BYTES = (CODEBOOK_BYTES<F> + ...);

  __device__ static int bytes(int values, bool copied = false) {
    return BYTES + Xs::bytes(values, copied);
  }

  // Copies the codebooks, which need not wait for the previous launch. The barrier that ends the
  // staging of x serves for them too.
  __device__ WithCodebooks(uint8_t* shared, const float* x, unsigned cols, int inputs = 1)
      : Xs(shared + BYTES, x, cols, inputs), first(shared_address(shared)) {
    (copy<F>((uint4*)(shared + offset<F>())), ...);
  }

  // The shared-memory address of format G's codebook.
  template <class G> __device__ uint32_t codebook() const { return first + offset<G>(); }

 private:
  template <class G> __device__ static int offset() {
    return ((F::ID < G::ID ? CODEBOOK_BYTES<F> : 0) + ...);
  }

  // The thread block's last warp is left out, because it may be feeding the ring and never get here.
  template <class G> __device__ static void copy(uint4* to) {
    if constexpr (CODEBOOK_BYTES<G> > 0) {
      unsigned threads = max(32u, blockDim.x - 32);
      if (threadIdx.x >= threads) return;
#pragma unroll 2
      for (unsigned i = threadIdx.x; i < G::ENTRIES / 4; i += threads)
        to[i] = __ldg((const uint4*)G::codebook() + i);
    }
  }
};

// How a thread block holds x for a launch of these formats: with codebooks or without.
template <bool CODEBOOKS, class First, class... Others> struct Held {
  using Type = typename First::Activations;
};
template <class First, class... Others> struct Held<true, First, Others...> {
  using Type = WithCodebooks<typename First::Activations, First, Others...>;
};
template <class... F>
using ActivationsOf = typename Held<(CODEBOOK_BYTES<F> + ...) != 0, F...>::Type;
