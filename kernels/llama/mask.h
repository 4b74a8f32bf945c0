// What libllama calls before it fills a token's row of the attention mask.
//
// libllama asks of every cell whether the token may see it, which at a long context takes as long
// as several layers. But without a window or ALiBi, a token sees all of its sequence's earlier cells.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <vector>

namespace qgemv {

// If the row's first columns are exactly the sequence's cells, sets those to `keep` and the rest to
// `drop`, and returns true. The cells from position `first` on are the step's own. libllama must still
// decide on those, so their columns are added to `open`. `listed` has each column's cell in rising
// order and then negative padding, or is null if the columns are the cells.
template <class Cells, class Value>
bool fill_mask(const Cells& cells, int32_t sequence, int32_t first, const int32_t* listed,
               Value* row, int64_t columns, Value keep, Value drop, std::vector<uint32_t>& open) {
  const auto& own = cells.seq_pos_get(sequence);
  const int64_t count = own.size();
  const char* is_on = getenv("GGML_CUDA_QGEMV");
  if ((is_on && !atoi(is_on)) || count == 0 || count > columns) return false;
  // The columns include all of the sequence's cells, so if they are no more than those, they are those.
  if (listed ? listed[count - 1] < 0 || (count < columns && listed[count] >= 0)
             : cells.used_max_p1() != count)
    return false;

  for (auto each = own.lower_bound({first, 0}); each != own.end(); ++each) {
    int32_t cell = each->second;
    open.push_back(listed ? std::lower_bound(listed, listed + count - 1, cell) - listed : cell);
    if (listed && listed[open.back()] != cell) return open.clear(), false;
  }
  std::fill(row, row + count, keep), std::fill(row + count, row + columns, drop);
  return true;
}

}  // namespace qgemv
