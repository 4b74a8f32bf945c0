// Appended to every kernel file. The host runs the kernel `qgemv_plan` to learn how to launch a step.
//
// Everything that depends on a file's interface, or checks its plan against the GPU's limits, is
// here. So qgemv and the patch plan a kernel with the same arguments, and only have to follow the
// resulting Plan.
#include "support/views.cuh"

namespace qgemv_views {

// Interface 1 without batches gives each expert a row of the grid, and promises a wider alignment.
constexpr bool is_plain = QGEMV_INTERFACE == 1 && most_tokens == 1;

// Writes a refusal, piece by piece.
struct Words {
  uint8_t* next;

  __device__ Words operator<<(const char* text) {
    while (*text) *next++ = *text++;
    return *this;
  }
  __device__ Words operator<<(int number) {
    int unit = 1;
    while (number / unit >= 10) unit *= 10;
    for (; unit; unit /= 10) *next++ = '0' + number / unit % 10;
    return *this;
  }
};

// `out` must be zeroed by the caller.
__device__ inline void answer(const Step& step, const Limits& limits, Plan& out) {
  static_assert(sizeof(Step) == QGEMV_STEP_BYTES, "the host has the same structure");
  static_assert(sizeof(Arguments) <= sizeof out.arguments, "a kernel's arguments may have 1 KiB");
  Words refusal{out.refusal};
  if (step.tokens > most_tokens) {
    refusal << (most_tokens > 1 ? "only for batches up to 8" : "it takes no batch");
    return;
  }
  Gpu gpu{limits.sms, limits.threads_per_sm, limits.shared_per_sm, limits.shared_per_block};
  const Launch l = plan_view(step, gpu, *(Arguments*)out.arguments);
  if (l.refusal[0]) refusal << l.refusal;
  else if ((unsigned)l.shared_bytes > (unsigned)limits.shared_per_block)
    refusal << "needs " << int(((unsigned)l.shared_bytes + 1023ull) / 1024)
            << " KiB of shared memory; the device has " << limits.shared_per_block / 1024;
  else if (l.block > limits.threads_per_block)
    refusal << "needs " << l.block << " threads a block; " << limits.threads_per_block << " fit";
  else if (ARCH < 900 && (l.overlap || l.cluster > 1)) refusal << "needs sm_90";

  int rows = is_plain ? max(1, step.experts.used) : 1;
  out.gemv_grid = {l.grid, rows, l.block, l.shared_bytes, l.cluster, l.overlap != 0, l.carveout};
  out.finish_grid = out.gemv_grid, out.finish_grid.blocks = l.finish_grid;
  // Kernels that share SMs must agree on their carveout.
  bool overlaps = l.overlap == 2 && most_tokens > 1;
  out.prepare_grid = {
      l.prepare_grid, rows, l.prepare_block, 0, 1, overlaps, overlaps ? l.carveout : -1};
  out.scratch_bytes = l.scratch_bytes;
  out.x_form = l.x_form, out.y_form = l.y_form;
  out.alignment = is_plain ? 256 : 128;
}

}  // namespace qgemv_views

extern "C" __global__ void qgemv_plan(const qgemv::step::Step* step, qgemv::step::Limits limits,
                                      qgemv::step::Plan* out) {
  qgemv_views::answer(*step, limits, *out);
}
