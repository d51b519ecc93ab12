// The operations of DeepSeek-V4.1 and Qwen3.8-Flash-Next, as rorqual.backends.sparse describes
// them. Like those of ops.h, each checks its shapes and then appends itself.
#pragma once

#include <optional>

#include "runtime/program.h"

namespace rorqual::ops {

// Residual streams lie side by side in a row.

void spread_streams(Program& program, RowsRef out, RowsRef x);
// `raw` is the linear map of the streams before their norm.
void weigh_streams(Program& program, RowsRef out, RowsRef streams, RowsRef raw,
                   std::vector<float> base, std::vector<float> scale, int rounds, float floor,
                   float epsilon);
// By the first channels of `weights`, or by `fixed` if that is null.
void merge_streams(Program& program, RowsRef out, RowsRef streams, RowsRef weights,
                   std::vector<float> fixed);
void update_streams(Program& program, RowsRef out, RowsRef streams, RowsRef y, RowsRef weights);

// Attention.

struct Entries {
  Slice slice;
  int ratio, dim, index_dim;
};

size_t entries_bytes(int ratio, int dim, int index_dim);
size_t window_bytes(int dim);
size_t pending_bytes(int dim);

// Pools pairs of tokens. `pending` holds the first of each.
void compress(Program& program, RowsRef out, RowsRef x, Slice pending);
// `angles` are those of each group's first position.
void cache_entries(Program& program, RowsRef rows, RowsRef keys, RowsRef angles, Entries entries);
// `out` and `pool` get rising indices, then -1. `pool` and `within` may be null.
void select(Program& program, RowsRef out, RowsRef queries, RowsRef weights, RowsRef angles,
            Entries entries, RowsRef pool, RowsRef within, int block_size);
// With no `out` and no queries, it only caches. `entries` and `selection` come together.
void attend_sparse(Program& program, RowsRef out, RowsRef queries, RowsRef kv, RowsRef angles,
                   Slice window, float scale, std::vector<float> sinks,
                   std::optional<Entries> entries, RowsRef selection);

// Block-sparse attention. Its other half is `attend_selected`.

struct BlockIndex {
  Slice slice;
  int size, dim;
};

size_t block_index_bytes(int size, int dim);
// `angles` are those of each block's first position.
void cache_block_keys(Program& program, RowsRef keys, RowsRef angles, BlockIndex index);
// `out` gets rising numbers of blocks, then -1.
void select_blocks(Program& program, RowsRef out, RowsRef queries, RowsRef angles,
                   BlockIndex index);

// Engram.

struct Table {
  std::shared_ptr<const uint8_t> data;
  size_t rows, row_bytes;
};

struct Ngrams {
  std::vector<float> classes;  // Of each token.
  int pad;                     // The class before a text's start.
  std::vector<uint64_t> multipliers, moduli;
  int dim;
  std::string type;             // F8_E4M3, F16, BF16, F32, or a type of block.
  std::vector<Table> shards;    // Only the last may be shorter.
  std::optional<Table> scales;  // E8M0, for each kBlock of E4M3.
  int separator;                // Nothing counts from this token back, unless it is the newest.
};

// Asks the system for the rows that `look_up` will read.
void prefetch(Program& program, std::shared_ptr<Ngrams> ngrams);
void look_up(Program& program, RowsRef out, std::shared_ptr<Ngrams> ngrams);
void inject(Program& program, RowsRef out, RowsRef streams, RowsRef keys_and_value,
            std::vector<float> gain, float epsilon, RowsRef residual);

}  // namespace rorqual::ops
