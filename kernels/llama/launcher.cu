#include "llama/launcher.cuh"

#include "llama/attention.cuh"

namespace qgemv {
namespace {

#define QGEMV_MAKE(name) instance_##name(),
const Instance INSTANCES[] = {QGEMV_INSTANCES(QGEMV_MAKE)};

// All that `plan` may see: sizes, and which addresses are null.
Fused shape_of(Fused f) {
  auto hide = [](auto*&... addresses) {
    ((addresses = addresses ? (std::remove_reference_t<decltype(addresses)>)256 : nullptr), ...);
  };
  hide(f.x, f.residual, f.norm, f.experts.chosen, f.experts.weights, f.experts.logits);
  for (Matrix& matrix : f.matrices) hide(matrix.w, matrix.bias, matrix.y);
  for (const float*& scales : f.scales) hide(scales);
  return f;
}

Gemv for_interface_1(const Fused& f, Batch batch) {
  const Matrix* m = f.matrices;
  Gemv g{};
  g.w = m[0].w, g.x = f.x, g.y = m[0].y, g.rows = m[0].rows, g.cols = f.cols, g.scratch = f.scratch;
  g.experts = f.experts.chosen, g.used = std::max(1, f.experts.used);
  g.x_stride = f.experts.own_x ? f.cols : 0;
  for (int i = 0; i < 2; i++) g.siblings[i] = {m[i + 1].w, m[i + 1].y, m[i + 1].rows};
  std::copy_n(f.settings, std::size(g.settings), g.settings);
  g.batch = batch.tokens, g.choices = f.experts.stored, g.experts_stride = batch.experts_stride;
  return g;
}

// Whether the weights are aligned as the kernel's interface promises.
bool is_aligned(const Fused& f, const Instance& instance) {
  // The patch makes ggml align its tensors so, but a program may place its own.
  int bytes = instance.interface == 1 && !instance.takes_batch ? 256 : 128;
  return std::all_of(f.matrices, f.matrices + 3,
                     [=](auto& m) { return (uintptr_t)m.w % bytes == 0; });
}

// llama.cpp's own rule for programmatic dependent launch, which GGML_CUDA_PDL=0 turns off.
bool can_overlap([[maybe_unused]] const void* kernel) {
#ifdef GGML_CUDA_USE_PDL
  return ggml_cuda_kernel_can_use_pdl(kernel);
#else
  return false;
#endif
}

// It is compiled for the same architectures as every other kernel.
__global__ void nothing() {}

}  // namespace

const Instance* find_instance(int type, int other_type, int tokens) {
  for (const Instance& instance : INSTANCES)
    if (std::minmax(type, other_type) == std::minmax(instance.types[0], instance.types[1]) &&
        (tokens == 1 || instance.takes_batch))
      return instance.gemv ? &instance : nullptr;
  return nullptr;
}

int loaded_architecture() {
  cudaFuncAttributes attributes;
  CUDA_CHECK(cudaFuncGetAttributes(&attributes, nothing));
  return 10 * attributes.ptxVersion;
}

Launcher::Launcher() {
  int device = ggml_cuda_get_device();
  auto read = [&](int& value, cudaDeviceAttr attribute) {
    CUDA_CHECK(cudaDeviceGetAttribute(&value, attribute, device));
  };
  read(gpu.sms, cudaDevAttrMultiProcessorCount);
  read(gpu.threads_per_sm, cudaDevAttrMaxThreadsPerMultiProcessor);
  read(gpu.shared_per_sm, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  read(gpu.shared_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  CUDA_CHECK(cudaStreamCreateWithFlags(&own_stream, cudaStreamNonBlocking));
  CUDA_CHECK(cudaMallocHost(&answer, sizeof(Plan)));
}

Launcher::~Launcher() {
  for (const Scratch& scratch : {for_products, for_attention})
    for (void* memory : scratch.all) CUDA_CHECK(cudaFree(memory));
  CUDA_CHECK(cudaFreeHost(answer));
  CUDA_CHECK(cudaStreamDestroy(own_stream));
}

bool Launcher::launch(const Launches& launches, cudaStream_t stream) {
  const Batch batch = launches.batch;
  for (const Fused& f : launches.products)
    if (auto* instance = plan(f, batch).instance; !instance || !is_aligned(f, *instance))
      return false;
  for (const Fused& f : launches.products) launch_products(f, batch, plan(f, batch), stream);
  if (launches.attention) launch_attention(*launches.attention, stream);
  return true;
}

const Launcher::Plan& Launcher::plan(const Fused& f, Batch batch) {
  static_assert(sizeof(Fused) == 512, "it has no padding, so its bytes can be a key");
  const Fused shape = shape_of(f);
  auto [entry, is_new] =
      plans.try_emplace(std::string((const char*)&shape, sizeof shape) + char(batch.tokens));
  if (is_new) {
    int type = f.matrices[0].type, other_type = type;
    for (const Matrix& matrix : f.matrices)
      if (matrix.rows && matrix.type != type) other_type = matrix.type;
    entry->second = ask(*find_instance(type, other_type, batch.tokens), shape, batch);
  }
  return entry->second;
}

// `plan` is device code, so it runs as a kernel of one thread.
Launcher::Plan Launcher::ask(const Instance& instance, Fused shape, Batch batch) {
  cudaFuncAttributes kernel;
  CUDA_CHECK(cudaFuncGetAttributes(&kernel, instance.gemv));
  Gpu limits = gpu;
  limits.shared_per_block -= kernel.sharedSizeBytes;
  Gemv plain = for_interface_1(shape, batch);
  void *launch = &answer->launch, *settings = answer->settings;
  void* arguments[] = {instance.interface == 1 ? (void*)&plain : &shape, &limits, &launch,
                       &settings};
  CUDA_CHECK(cudaLaunchKernel(instance.plan, 1, 1, arguments, 0, own_stream));
  CUDA_CHECK(cudaStreamSynchronize(own_stream));

  Plan plan = *answer;
  const Launch& l = plan.launch;
  if (l.refusal[0] || l.shared_bytes > limits.shared_per_block ||
      l.block > kernel.maxThreadsPerBlock) {
    GGML_LOG_DEBUG("qgemv: %s %d x %d is left to llama.cpp: %s\n",
                   ggml_type_name((ggml_type)instance.types[0]), plain.rows, plain.cols,
                   l.refusal[0] ? l.refusal : "a block would not fit");
    return {};
  }
  plan.instance = &instance;
  if (instance.interface == 1) std::copy_n(l.settings, std::size(l.settings), plan.settings);
  CUDA_CHECK(cudaFuncSetAttribute(instance.gemv, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  limits.shared_per_block));
  for (const void* each : {instance.gemv, l.overlap == 2 ? instance.prepare : nullptr})
    if (each)
      CUDA_CHECK(
          cudaFuncSetAttribute(each, cudaFuncAttributePreferredSharedMemoryCarveout, l.carveout));
  return plan;
}

void Launcher::launch_products(Fused f, Batch batch, const Plan& plan, cudaStream_t stream) {
  const Launch& launch = plan.launch;
  std::copy_n(plan.settings, std::size(f.settings), f.settings);
  f.scratch = reserve(for_products, launch.scratch_bytes);
  Gemv plain = for_interface_1(f, batch);
  const Instance& instance = *plan.instance;
  void* arguments[] = {instance.interface == 1 ? (void*)&plain : &f};
  int grid_rows = instance.interface == 1 && !instance.takes_batch ? plain.used : 1;
  if (launch.prepare_grid) {
    Launch before{launch.prepare_grid, launch.prepare_block};
    before.overlap = instance.takes_batch && launch.overlap == 2;
    start(instance.prepare, before, grid_rows, arguments, stream);
  }
  start(instance.gemv, launch, grid_rows, arguments, stream);
}

void Launcher::launch_attention(Attention attention, cudaStream_t stream) {
  auto [kernel, launch, splits] = plan_attention(attention, gpu);
  if (!for_attention.bytes)
    for (const void* each : attention_kernels()) {
      CUDA_CHECK(cudaFuncSetAttribute(each, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      gpu.shared_per_block));
      CUDA_CHECK(cudaFuncSetAttribute(each, cudaFuncAttributePreferredSharedMemoryCarveout,
                                      launch.carveout));
    }
  void* scratch = reserve(for_attention, launch.scratch_bytes);
  void* arguments[] = {&attention, &splits, &scratch};
  start(kernel, launch, 1, arguments, stream);
}

void Launcher::start(const void* kernel, const Launch& launch, int grid_rows, void** arguments,
                     cudaStream_t stream) const {
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(launch.grid, grid_rows), config.blockDim = launch.block;
  config.dynamicSmemBytes = launch.shared_bytes, config.stream = stream, config.attrs = attributes;
  if (launch.overlap && can_overlap(kernel)) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {(unsigned)launch.cluster, 1, 1};
  }
  CUDA_CHECK(cudaLaunchKernelExC(&config, kernel, arguments));
}

void* Launcher::reserve(Scratch& scratch, size_t bytes) {
  if (bytes > scratch.bytes) {
    CUDA_CHECK(cudaMalloc(&scratch.all.emplace_back(), bytes));
    CUDA_CHECK(cudaMemsetAsync(scratch.all.back(), 0, bytes, own_stream));
    CUDA_CHECK(cudaStreamSynchronize(own_stream));
    scratch.bytes = bytes;
  }
  return scratch.all.empty() ? nullptr : scratch.all.back();
}

}  // namespace qgemv
