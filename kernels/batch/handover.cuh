// The launch that computes a batch's y also quantizes it, if y is the x of the launch after it.
// That launch then needs no `prepare`, and only copies its records.
//
// A *slice* of 32 values has one scale, so one thread block must have all of it. Blocks get whole
// tiles of 16 rows. If each has an odd number of tiles, they form clusters of two, and the second
// block of a cluster sends its first tile's results to the first.
#pragma once
#include "batch/inputs.cuh"

class Handover {
  // A thread has four values of a slice, so 64 threads have that slice of all eight tokens.
  static constexpr int MOST_ROWS = 32 * (WARPS / 2);

  // The barrier takes the first 16 bytes. Then come the norm's weights and each token's values, with
  // room for the tile that another block sends, and with a pitch that spreads tokens over the banks.
  static constexpr int HEADER_BYTES = 16, EXTRA_ROWS = TILE_ROWS + 4;

  const Fused& f;
  const Layout& l;
  uint8_t* memory;

  __device__ uint64_t* landed() const { return (uint64_t*)memory; }
  __device__ float* weights() const { return (float*)(memory + HEADER_BYTES); }
  __device__ float* values(int token) const {
    return weights() + (token + 1) * (l.handed_rows + EXTRA_ROWS);
  }
  __device__ int first_row() const { return blockIdx.x * l.handed_rows; }
  __device__ int own_rows() const { return min(l.handed_rows, l.rows - first_row()); }
  __device__ bool is_paired() const { return l.handed_rows % 32; }

 public:
  // The `x_form` and `y_form` of a launch that can take part. Codebooks order x's quants differently.
  static constexpr int FORM = CAN_HAND_OVER ? 1 + BY_EIGHTS : 0;

  // The rows of each thread block if the launch hands its y over, or 0 if it cannot.
  __device__ static int block_rows(const Fused& f, int blocks) {
    int rows = f.matrices[0].rows, each = ceil_div(rows, blocks * TILE_ROWS) * TILE_ROWS;
    bool has_one_y = is_gated(f) || !f.matrices[1].rows;
    bool fits = rows % TILE_COLS == 0 && each <= MOST_ROWS && (each % 32 == 0 || blocks % 2 == 0);
    return CAN_HAND_OVER && has_one_y && fits ? each : 0;
  }

  __device__ static int bytes(const Fused& f, int block_rows) {
    return block_rows ? HEADER_BYTES + (f.tokens + 1) * (block_rows + EXTRA_ROWS) * 4 : 0;
  }

  // Run by the whole thread block.
  __device__ Handover(const Fused& f, const Layout& l, uint8_t* memory)
      : f(f), l(l), memory(memory) {
    if (!hands_over(f)) return;
    int row = 4 * threadIdx.x;
    if (threadIdx.x == 0) barrier_init(landed());
    // Without this, racecheck warns of a race between the two accesses of one thread.
    __syncwarp();
    if (threadIdx.x == 0) expect_pieces(TILE_ROWS * f.tokens * 4, landed());
    if (is_paired()) cluster_arrive();
    // The first warps wait for this copy together with their first records of x.
    copy_async_if(f.next_norm && row < l.handed_rows + TILE_ROWS && row < l.rows - first_row(),
                  (uint4*)(weights() + row), (const uint4*)(f.next_norm + first_row() + row));
    close_copy_group();
  }

  // Where the results for `token` are kept, by their row in the matrix.
  __device__ float* kept(int token) const { return values(token) - first_row(); }

  // Run by all WARPS warps, once they have stored the block's last band.
  __device__ void finish() const {
    int thread = opaque(threadIdx.x), rows = own_rows(), skipped = first_row() % 32;
    int row = skipped + thread / 64 * 32, token = thread / 8 % 8, lane = thread % 8;
    if (is_paired()) cluster_wait();
    sync_warps(15, WARPS);
    if (skipped && rows > 0 && thread < TILE_ROWS * f.tokens) {
      float* own = values(thread / TILE_ROWS) + thread % TILE_ROWS;
      send_to_block(0, own + l.handed_rows, *own, landed());
    }
    if (row >= rows) return;
    if (row + 32 > rows) barrier_wait_for_cluster(landed());

    float4 four = *(const float4*)(values(min(token, f.tokens - 1)) + row + 4 * lane);
    float squares = f.next_norm ? weigh(four, *(const float4*)(weights() + row + 4 * lane)) : 0.f;
    unsigned col = first_row() + row;
    Lines* record = (Lines*)f.quantized_y + token * (l.rows / TILE_COLS) + col / TILE_COLS;
    store_slice(record, col / 32 % 8, four, squares, token < f.tokens);
  }

 private:
  // Eight lanes have the slice. The next launch may have another type, so the sums are always stored.
  __device__ static void store_slice(Lines* record, unsigned slice, float4 four, float squares,
                                     bool wanted) {
    const auto [words, scale] = Int8X::quantize(four, four);
    int lane = threadIdx.x % 8, sum = dot4(each_byte(1), words[0], 0);
#pragma unroll
    for (int offset = 1; offset < 8; offset *= 2) {
      squares += __shfl_xor_sync(~0u, squares, offset);
      if (offset < 4) sum += __shfl_xor_sync(~0u, sum, offset);
    }
    if (!wanted) return;
    *record->word(slice, lane) = words[0];
    if (lane % 4 == 0) record->sums[2 * slice + lane / 4] = sum;
    if (lane == 0) record->scales[slice] = scale, record->squares[slice] = squares;
  }
};
