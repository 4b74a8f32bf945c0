// Just enough of libggml-base to multiply q8_0 and f32, and to go wrong on request.
//
// STUB_FAULT names a fault. It strikes only weights in the repacking buffer, so that the plain
// kernel in the same process is an innocent neighbour. STUB_LOG gets a line for each event.
// A version with "fork" in it has more types, and one with "bare" lacks q8_0. It has no fused
// operations, which only a version before 0.26 excuses. STUB_CHANGE names a way in which a
// later ggml might differ from the one that qgemv knows.
//
// Under device.c it is a GPU as Vulkan's: the host cannot touch its memory, its buffers are small,
// and it computes only when it is waited for.
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef VERSION
#define VERSION "0.1"
#endif

enum { F32, F16, Q4_0, Q8_0 = 8, I32 = 26, I64, MINE = 60, DOTLESS, RAW, TYPES, MOST_BUFFER_BYTES = 17 << 20 };

typedef struct { bool repacks; } storage;
typedef struct { storage *storage; char *data; } buffer;
typedef struct tensor { int type; int64_t cols, rows, matrices; char *data; bool repacked; struct tensor *w, *x, *more[2]; } tensor;
typedef struct { size_t count; tensor *nodes[]; } graph;
typedef struct { size_t count; graph *graphs[1 << 16]; } queue;
typedef struct { size_t bytes, used; char pool[]; } context;
typedef struct { size_t bytes; void *pool; bool no_alloc; } init_params;

static storage plain = {false}, repacking = {true}, *extras[] = {&repacking, NULL};
static int something;
bool is_device;

// Turns an address on the device into the host's, and back.
static char *mapped(const char *address) { return (char *)((uintptr_t)address ^ (uintptr_t)is_device << 62); }

static void note(const char *event) {
    FILE *log = getenv("STUB_LOG") ? fopen(getenv("STUB_LOG"), "a") : NULL;
    if (log) fprintf(log, "%s %d\n", event, getpid()), fclose(log);
}

static bool strikes(const tensor *weights, const char *fault) {
    const char *chosen = getenv("STUB_FAULT");
    if (!(weights->repacked || is_device) || !chosen || strcmp(chosen, fault)) return false;
    note(fault);
    return true;
}

static bool changed(const char *what) { return getenv("STUB_CHANGE") && !strcmp(getenv("STUB_CHANGE"), what); }

static void fail_assertion(void) {
    fputs("stub.c:1: GGML_ASSERT(all is well) failed\n", stderr);
    abort();
}

static float scale(const char *block) {
    uint16_t bits;
    memcpy(&bits, block, 2);
    int exponent = bits >> 10 & 31, mantissa = bits & 1023;
    float size = exponent ? (1024.0f + mantissa) * (1 << (exponent - 1)) : mantissa;
    return (bits >> 15 ? -size : size) / (1 << 24);
}

// MINE, DOTLESS and RAW are q8_0 in blocks of 48.
static void decode(const char *block, float *to, int64_t count) {
    if (getenv("STUB_FAULT") && !strcmp(getenv("STUB_FAULT"), "decoder")) fail_assertion();
    for (int64_t i = 0; i < count; i++) to[i] = scale(block + i / 48 * 50) * (int8_t)block[i / 48 * 50 + 2 + i % 48];
}

static void widen(const char *halves, float *to, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] = scale(halves + 2 * i);
}

// What follows ggml's table may look like a type.
typedef struct { const char *name; int64_t len, interleave; size_t bytes; bool quantized; void *decode, *quantize; } traits;
static traits types[] = {
    [F32] = {"f32", 1, 0, 4},
    [F16] = {"f16", 1, 0, 2, false, widen},
    [I32] = {"i32", 1, 0, 4}, {"i64", 1, 0, 8},
    [Q8_0] = {"q8_0", 32, 0, 34, true},
    [MINE] = {"mine", 48, 0, 50, true, decode}, {"dotless", 48, 0, 50, true, decode}, {"raw", 48, 0, 50, true, decode},
    [TYPES] = {"beyond", 48, 0, 50, true, decode},
};

static const traits *of_type(int type) {
    if (type >= TYPES) fail_assertion();
    if (!strstr(VERSION, "fork")) types[MINE] = types[DOTLESS] = types[RAW] = (traits){0};
    else types[Q4_0] = (traits){"q4_0", 64, 0, 34, true};
    if (strstr(VERSION, "bare")) types[Q8_0] = (traits){0};
    if (changed("type-ids")) types[I32].name = "i16";
    if (changed("to-float")) types[F16].decode = NULL;
    return &types[type];
}

const void *ggml_get_type_traits(int type) { return (void **)of_type(type) + changed("traits"); }
const char *ggml_type_name(int type) { return of_type(type)->name; }
int64_t ggml_blck_size(int type) { return of_type(type)->len; }
size_t ggml_type_size(int type) { return of_type(type)->bytes; }

// Reads only the type of a file's one tensor, whose name is a letter.
void *gguf_init_from_file(const char *path) {
    FILE *file = fopen(path, "rb");
    int type;
    bool known = !fseek(file, 45, SEEK_SET) && fread(&type, 4, 1, file) && type < TYPES && of_type(type)->len;
    fclose(file);
    return known || changed("gguf") ? &something : NULL;
}

typedef struct { bool mask[512]; int threads, priority, poll; bool flags[2]; } pool_params;

void ggml_threadpool_params_init(char *params, int threads) {
    *(pool_params *)(params + 8 * changed("pool-fields")) = (pool_params){.threads = threads};
}

bool ggml_threadpool_params_match(pool_params *a, pool_params *b) {
    return a->flags[changed("pool-flags")] == b->flags[changed("pool-flags")];
}

void **ggml_get_type_traits_cpu(int type) {
    static void *dot[] = {NULL, &something}, *none[2];
    return type == DOTLESS || type == I32 ? none : dot;
}

bool ggml_quantize_requires_imatrix(int type) { return type == MINE; }

// Every scale is 2^-10.
size_t ggml_quantize_chunk(int type, const float *from, char *to, int64_t start, int64_t rows, int64_t cols, const float *imatrix) {
    if (type == RAW || (type == MINE && !imatrix)) fail_assertion();
    for (int64_t i = 0; i < rows * cols; i++) {
        if (i % 48 == 0) *to++ = 0, *to++ = 0x14;
        *to++ = (int)(from[i] * 1024);
    }
    return rows * cols / 48 * 50;
}

static void multiply(tensor *node) {
    float *y = (float *)node->data;
    int64_t rows = node->w->rows, cols = node->w->cols, batch = node->x->rows, len = types[node->w->type].len;
    if (strikes(node->w, "abort")) fail_assertion();
    if (strikes(node->w, "lost")) fputs("stub: device lost\n", stderr), abort();
    if (strikes(node->w, "crash")) raise(SIGSEGV), raise(SIGSEGV);
    if (strikes(node->w, "hang")) for (;;) pause();
    if (strikes(node->w, "overrun")) y[batch * rows] = 0;
    if (strikes(node->w, "chatter")) puts("{\"Ok\":0}"), fflush(stdout), fprintf(stderr, "%999d\n", getchar());
    for (int64_t index = 0; index < batch * rows; index++) {
        const char *block = node->w->data + index % rows * (cols / len * (len + 2));
        const float *x = (float *)node->x->data + index / rows * cols;
        double sum = 0;
        for (int64_t col = 0; col < cols; col += len, block += len + 2)
            for (int i = 0; i < len; i++) sum += scale(block) * (int8_t)block[2 + i] * x[col + i];
        y[index] = sum;
        if (x[0] > 2000 && strikes(node->w, "large-x")) y[index] = 0;
        // As a kernel for batches does that has 16-bit floats, or one that is just wrong.
        if (batch > 2 && strikes(node->w, "rounds")) y[index] *= 1 + 1.0 / 4096;
        if (batch > 2 && strikes(node->w, "scales")) y[index] *= 1.02;
        if (batch == 1 && strikes(node->w, "rounds-one")) y[index] *= 1 + 1.0 / 4096;
        if (batch > 2 && cols > 1000 && strikes(node->w, "last-weight")) y[index] += scale(block - len - 2) * x[cols - 1];
    }
    if (batch == 5 && strikes(node->w, "batch-5")) y[batch * rows - 1] = y[rows - 1];
}

static void multiply_floats(tensor *node) {
    const float *w = (float *)node->w->data, *x = (float *)node->x->data;
    for (int64_t row = 0; row < node->w->rows; row++) {
        double sum = 0;
        for (int64_t col = 0; col < node->w->cols; col++) sum += *w++ * x[col];
        ((float *)node->data)[row] = sum;
    }
}

// Notes whether a node would have run beside the one before it.
static void compute(graph *g) {
    for (size_t i = 0; i < g->count; i++) {
        tensor *node = g->nodes[i];
        node->w->type ? multiply(node) : multiply_floats(node);
        if (is_device && i && node->w->type == Q8_0) note(node->more[1] == g->nodes[i - 1] ? "waited" : "beside");
    }
}

static void *take(context *c, size_t bytes) { return c->pool + (c->used += bytes) - bytes; }
static storage **extra_bufts(void) { return extras; }

static const char **features(void) {
    static const char *all[] = {"AVX2", "1", "FMA", "1", "F16C", "1", "AVX512", "1", "AVX512_VNNI", "1",
                                "DOTPROD", "1", "MATMUL_INT8", "1", "REPACK", "1", NULL, NULL};
    return all;
}

const char *ggml_version(void) { return VERSION; }
void ggml_log_set(void) {}

context *ggml_init(init_params params) {
    context *c = calloc(1, sizeof(context) + params.bytes);
    c->bytes = params.bytes;
    return c;
}

size_t ggml_get_mem_size(context *c) { return c->bytes; }
bool ggml_get_no_alloc(void) { return !changed("init"); }
void ggml_free(context *c) { free(c); }
size_t ggml_tensor_overhead(void) { return sizeof(tensor); }
size_t ggml_graph_overhead_custom(size_t size) { return sizeof(graph) + size * sizeof(tensor *); }
graph *ggml_new_graph_custom(context *c, size_t size) { return take(c, ggml_graph_overhead_custom(size)); }
void ggml_build_forward_expand(graph *g, tensor *node) { g->nodes[g->count++] = node; }

tensor *ggml_new_tensor_3d(context *c, int type, int64_t cols, int64_t rows, int64_t matrices) {
    tensor *t = take(c, sizeof(tensor));
    *t = (tensor){.type = type, .cols = cols, .rows = rows, .matrices = matrices};
    return t;
}

tensor *ggml_mul_mat(context *c, tensor *w, tensor *x) {
    tensor *t = ggml_new_tensor_3d(c, 0, w->rows, x->rows, 1);
    t->w = w, t->x = x;
    if (changed("sources")) t->more[1] = w;
    return t;
}

tensor *ggml_mul_mat_id(context *c, tensor *w, tensor *x) { return ggml_mul_mat(c, w, x); }

size_t ggml_backend_reg_dev_count(void) {
    static int calls;
    if (!calls++) note("start");
    return 1;
}

void *ggml_backend_reg_dev_get(void) { return &something; }
const char *ggml_backend_dev_name(void) { return "Stub0"; }
const char *ggml_backend_dev_description(void) { return "a stub"; }
void ggml_backend_dev_memory(void *device, size_t *free, size_t *total) { *free = *total = 1 << 30; }
queue *ggml_backend_dev_init(void) { return calloc(1, sizeof(queue)); }
void ggml_backend_free(queue *q) { free(q); }
storage *ggml_backend_dev_buffer_type(void) { return &plain; }

// The fault "killed" strikes the first worker that is asked, whatever the weights.
bool ggml_backend_dev_supports_op(void *device, tensor *node) {
    if (node->w->type == F16 || node->w->matrices > 1) return false;
    const char *fault = getenv("STUB_FAULT");
    if (!fault || strcmp(fault, "killed")) return true;
    char mark[4096];
    snprintf(mark, sizeof mark, "%s.killed", getenv("STUB_LOG"));
    if (fopen(mark, "wx")) raise(SIGKILL);
    return true;
}

void *ggml_backend_reg_get_proc_address(void *registry, const char *name) {
    if (!strcmp(name, "ggml_backend_get_features")) return changed("features") ? NULL : features;
    return strcmp(name, "ggml_backend_dev_get_extra_bufts") || changed("repacking") ? NULL : extra_bufts;
}

buffer *ggml_backend_buft_alloc_buffer(storage *s, size_t bytes) {
    if (is_device && bytes > MOST_BUFFER_BYTES) return NULL;
    buffer *b = malloc(sizeof(buffer));
    *b = (buffer){s, malloc(bytes)};
    return b;
}

size_t ggml_backend_buft_get_alloc_size(storage *s, tensor *t) {
    return t->matrices * t->rows * (t->type ? t->cols / types[t->type].len * types[t->type].bytes : t->cols * 4);
}
size_t ggml_backend_buft_get_max_size(void) { return MOST_BUFFER_BYTES / 8; }
void ggml_backend_buffer_free(buffer *b) { free(b->data), free(b); }
char *ggml_backend_buffer_get_base(buffer *b) { return mapped(b->data); }
void ggml_backend_tensor_alloc(buffer *b, tensor *t, char *data) { t->data = mapped(data), t->repacked = b->storage->repacks; }
void ggml_backend_tensor_copy(tensor *from, tensor *to) { memcpy(to->data, from->data, ggml_backend_buft_get_alloc_size(NULL, to)); }
void ggml_backend_tensor_get(tensor *t, void *to, size_t offset, size_t bytes) { memcpy(to, t->data + offset, bytes); }

void ggml_backend_tensor_set(tensor *t, const void *from, size_t offset, size_t bytes) {
    if (strikes(t, "upload")) fail_assertion();
    memcpy(t->data + offset, from, bytes);
}

int ggml_backend_graph_compute_async(queue *q, graph *g) {
    static int computes;
    tensor *first = g->nodes[0]->w;
    if (strikes(first, "status")) return -1;
    // By then the neighbour has been checked, and is being sampled.
    if (first->repacked && ++computes == 12 && strikes(first, "late")) fail_assertion();
    if (is_device) q->graphs[q->count++] = g;
    else compute(g);
    return 0;
}

void ggml_backend_synchronize(queue *q) {
    for (size_t i = 0; i < q->count; i++) compute(q->graphs[i]);
    q->count = 0;
}

void gguf_free(void) {}

#define NOTHING(name) void *ggml_##name(void) { return NULL; }
NOTHING(backend_buffer_set_usage) NOTHING(backend_event_new)
NOTHING(backend_event_free) NOTHING(backend_event_record) NOTHING(backend_event_wait)
NOTHING(backend_event_synchronize)
