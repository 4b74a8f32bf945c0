#include "llama/launcher.cuh"

namespace qgemv {
namespace {

using namespace step;

#define QGEMV_MAKE(name) instance_##name(),
const Instance INSTANCES[] = {QGEMV_INSTANCES(QGEMV_MAKE)};

using Words = std::array<uint64_t, sizeof(Step) / 8>;

Words words_of(const Step& step) {
  Words words;
  memcpy(words.data(), &step, sizeof step);
  return words;
}

// Most launches take half of each SM's shared memory. An SM that is empty when a launch starts, as
// after a llama.cpp kernel, may get two blocks while another SM gets none, and all later launches
// inherit that. So the kernels plan for this much less than half, and every second launch is
// "widened" to this much more than half. Two of its blocks then cannot share an SM, and each leaves
// room for exactly one block of the next launch.
constexpr int SLACK_BYTES = 1024;

// From this matrix size on, throughput matters more than start-up time, so `favourites` is ignored.
constexpr int LONG_BYTES = 128 << 20;

// llama.cpp's own rule for programmatic dependent launch, which GGML_CUDA_PDL=0 turns off.
bool can_overlap([[maybe_unused]] const void* kernel) {
#ifdef GGML_CUDA_USE_PDL
  return ggml_cuda_kernel_can_use_pdl(kernel);
#else
  return false;
#endif
}

// `loaded_architecture` queries this kernel, which is built for the same architectures as the rest.
__global__ void nothing() {}

void start(const void* kernel, const Grid& grid, void* arguments, cudaStream_t stream) {
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks, grid.rows), config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes, config.stream = stream, config.attrs = attributes;
  if (grid.overlap && can_overlap(kernel)) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {(unsigned)grid.cluster, 1, 1};
  }
  CUDA_CHECK(cudaLaunchKernelExC(&config, kernel, &arguments));
}

}  // namespace

std::vector<const Instance*> find_instances(Kind kind, int type, int other_type, int tokens) {
  std::vector<const Instance*> found;
  for (const Instance& instance : INSTANCES)
    if (std::minmax(type, other_type) == std::minmax(instance.types[0], instance.types[1]) &&
        instance.kind == kind && (tokens == 1 || instance.takes_batch) && instance.gemv)
      found.push_back(&instance);
  return found;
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
  gpu.shared_per_sm -= 2 * SLACK_BYTES;
  read(gpu.shared_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  CUDA_CHECK(cudaStreamCreateWithFlags(&own_stream, cudaStreamNonBlocking));
  CUDA_CHECK(cudaMalloc(&question, sizeof *question));
}

Launcher::~Launcher() {
  for (const auto& [kind, scratch] : scratches)
    for (void* memory : scratch.all) CUDA_CHECK(cudaFree(memory));
  CUDA_CHECK(cudaFree(question));
  CUDA_CHECK(cudaStreamDestroy(own_stream));
}

bool Launcher::launch(const Steps& steps, bool follows_own, cudaStream_t stream) {
  was_widened &= follows_own;
  std::vector<const Planned*> planned;
  for (const Step& step : steps) {
    const auto& [instance, answer] = *planned.emplace_back(&plan(step));
    if (!instance) return false;
    // The patch makes ggml align tensors for the kernel, but a program may place its own tensors.
    for (const step::Matrix& matrix : step.matrices.items)
      if ((uintptr_t)matrix.w % answer.alignment) return false;
  }
  for (size_t i = 0; i < steps.size(); i++) {
    Step step = steps[i];
    if (held && held->second->plan.y_form == planned[i]->plan.x_form) join(held->first, step);
    flush(stream);
    held = {step, planned[i]};
    if (!planned[i]->plan.y_form) flush(stream);
  }
  return true;
}

// Has `before` hand its only y over to `after`, if that y is its x.
void Launcher::join(Step& before, Step& after) {
  const step::Matrix& last = before.matrices.items[before.matrices.count - 1];
  bool has_halves = false;
  for (const Operation& each : before.after.items)
    has_halves |= before.matrices.count == 1 && each.kind >= Op::Silu && each.kind <= Op::Clamped;
  if (after.x != last.y || after.tokens != before.tokens || after.cols != last.rows >> has_halves)
    return;
  std::swap(handed[0], handed[1]);
  after.handover.x = before.handover.y =
      (uint8_t*)reserve(handed[0], 2 * after.tokens * after.cols);
  before.handover.norm = after.before.items[0].operand;
}

void Launcher::flush(cudaStream_t stream) {
  if (!held) return;
  const auto [step, planned] = *std::exchange(held, {});
  auto [instance, answer] = step.handover.x || step.handover.y ? plan(step) : *planned;
  GGML_ASSERT(instance == planned->instance);
  // Widen only products and steps with a `finish` kernel. In other steps idle blocks exit early,
  // and so reserve no room on their SM.
  Grid& grid = answer.gemv_grid;
  int half = gpu.shared_per_sm / 2, missing = half - grid.shared_bytes;
  was_widened = !was_widened && (step.kind == Kind::Products || answer.finish_grid.blocks) &&
                grid.blocks == gpu.sms && missing > 0 && missing < 2048;
  if (was_widened) grid.shared_bytes += 2 * SLACK_BYTES;
  const Words words = words_of(step);
  void* scratch = reserve(scratches[step.kind], answer.scratch_bytes);
  for (uint64_t& word : answer.arguments)
    if (word == QGEMV_SCRATCH) word = (uintptr_t)scratch;
    else if (word - QGEMV_ADDRESS < words.size()) word = words[word - QGEMV_ADDRESS];
  if (answer.prepare_grid.blocks)
    start(instance->prepare, answer.prepare_grid, answer.arguments, stream);
  start(instance->gemv, answer.gemv_grid, answer.arguments, stream);
  if (answer.finish_grid.blocks)
    start(instance->finish, answer.finish_grid, answer.arguments, stream), was_widened = false;
}

const Launcher::Planned& Launcher::plan(const Step& step) {
  Words words = words_of(step);
  for (int index : {QGEMV_ADDRESS_WORDS})
    if (words[index]) words[index] = QGEMV_ADDRESS + index;
  const step::Matrix& first = step.matrices.items[0];
  int type = first.type_id;
  std::pair sizes(0, 0);
  if (const auto& a = step.attention; step.kind == Kind::Attention)
    type = a.keys.type_id, sizes = {a.head_size, a.value_size};
  if (int size = step.recurrence.head_size; step.kind >= Kind::Recurrence)
    type = GGML_TYPE_F32, sizes = {size, size};
  int other_type = type;
  for (const step::Matrix& matrix : step.matrices.items)
    if (matrix.rows && matrix.type_id != type) other_type = matrix.type_id;
  bool may_favour = step.kind == Kind::Products && step.tokens == 1;
  bool is_short = (int64_t)first.rows * first.row_bytes < LONG_BYTES;
  const Instance* favourite =
      may_favour && is_short && other_type == type ? favourites[type] : nullptr;

  std::string key((const char*)words.data(), sizeof words);
  auto [entry, is_new] = plans.try_emplace(key + (favourite ? "+" : ""));
  Planned& planned = entry->second;
  if (!is_new) return planned;

  Step shown;
  memcpy(&shown, words.data(), sizeof shown);
  if (favourite) planned = ask(favourite, shown);
  const auto instances = find_instances(step.kind, type, other_type, step.tokens);
  for (const Instance* instance : instances)
    if (!planned.instance && sizes == std::pair(instance->sizes[0], instance->sizes[1]))
      planned = ask(instance, shown);
  if (may_favour && planned.instance && (planned.instance != instances[0] || other_type != type))
    for (int each : {type, other_type})
      if (!favourites[each]) favourites[each] = planned.instance;
  return planned;
}

// Runs an instance's `plan` on `shown`. `plan` is device code, so it runs as a one-thread kernel.
Launcher::Planned Launcher::ask(const Instance* instance, const Step& shown) {
  cudaFuncAttributes kernel;
  CUDA_CHECK(cudaFuncGetAttributes(&kernel, instance->gemv));
  Limits limits = gpu;
  limits.shared_per_block -= kernel.sharedSizeBytes;
  limits.threads_per_block = kernel.maxThreadsPerBlock;
  Question own{shown, {}};
  void *step = &question->step, *answer = &question->plan, *arguments[] = {&step, &limits, &answer};
  CUDA_CHECK(cudaMemcpyAsync(question, &own, sizeof own, cudaMemcpyHostToDevice, own_stream));
  CUDA_CHECK(cudaLaunchKernel(instance->plan, 1, 1, arguments, 0, own_stream));
  CUDA_CHECK(cudaMemcpyAsync(&own, question, sizeof own, cudaMemcpyDeviceToHost, own_stream));
  CUDA_CHECK(cudaStreamSynchronize(own_stream));

  const Plan& plan = own.plan;
  if (plan.refusal[0]) {
    GGML_LOG_DEBUG("qgemv: a kernel for %s refuses a step: %s\n",
                   ggml_type_name((ggml_type)instance->types[0]), (const char*)plan.refusal);
    return {};
  }
  constexpr auto CARVEOUT = cudaFuncAttributePreferredSharedMemoryCarveout;
  for (const void* function :
       {instance->gemv, plan.finish_grid.blocks ? instance->finish : instance->gemv}) {
    CUDA_CHECK(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    limits.shared_per_block));
    CUDA_CHECK(cudaFuncSetAttribute(function, CARVEOUT, plan.gemv_grid.carveout));
  }
  if (plan.prepare_grid.blocks)
    CUDA_CHECK(cudaFuncSetAttribute(instance->prepare, CARVEOUT, plan.prepare_grid.carveout));
  return {instance, plan};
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
