// The indexer of block-sparse attention. A page holds one key, as floats, for each block of tokens.
#include <limits>

#include "ops/entries.h"
#include "ops/highest.h"
#include "ops/row_wise.h"

namespace rorqual::ops {
namespace {

float* key_of(const Pass& pass, const BlockIndex& index, int row, int block) {
  const int position = block * index.size;
  return reinterpret_cast<float*>(page_of(pass, index.slice, row, position)) +
         position % kPageTokens / index.size * padded(index.dim);
}

// Applies RoPE to a head's first channels, and pads it with zeros.
void rotate(const Pass& pass, const float* x, int dim, const Rows& angles, int row, float* out) {
  pass.kernels.rotate(x, angles.floats(row), angles.width, 1, out);
  std::fill(std::copy(x + angles.width, x + dim, out + angles.width), out + padded(dim), 0.0f);
}

void claim(Program& program, const BlockIndex& index, const Rows& angles) {
  require(!index.slice.window && angles.width % 2 == 0 && angles.width <= index.dim,
          "the block index does not fit");
  program.claim(index.slice, block_index_bytes(index.size, index.dim));
}

struct CacheKeys : Op {
  void schedule(const Pass& pass) override {
    pass.for_rows([this, &pass](int row) {
      const int position = pass.step.positions[row];
      if ((position + 1) % index.size || position < pass.step.chunk_of[row]->kept) return;
      rotate(pass, keys->floats(row), index.dim, *angles, row,
             key_of(pass, index, row, position / index.size));
    });
  }

  RowsRef keys, angles;
  BlockIndex index;
};

}  // namespace

size_t block_index_bytes(int size, int dim) {
  require(0 < size && kPageTokens % size == 0 && 0 < dim && dim <= kMaxWidth,
          "the block index is out of range");
  return size_t(kPageTokens / size) * padded(dim) * sizeof(float);
}

void cache_block_keys(Program& program, RowsRef keys, RowsRef angles, BlockIndex index) {
  check_floats(program, {keys, angles});
  claim(program, index, *angles);
  require(keys->width == index.dim && !program.reads_only, "cache_block_keys: the shapes differ");
  const auto op = std::make_shared<CacheKeys>();
  op->keys = keys;
  op->angles = angles;
  op->index = index;
  program.append(op);
}

void select_blocks(Program& program, RowsRef out, RowsRef queries, RowsRef angles,
                   BlockIndex index) {
  check_floats(program, {queries, angles});
  claim(program, index, *angles);
  require(queries->width % index.dim == 0, "select_blocks: the shapes differ");
  const int heads = queries->width / index.dim, length = padded(index.dim), wanted = out->width;
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    thread_local std::vector<float> rotated, scores;
    rotated.resize(size_t(heads) * length);
    for (int h = 0; h < heads; ++h) {
      rotate(pass, queries->floats(row) + h * index.dim, index.dim, *angles, row,
             &rotated[h * length]);
    }
    const int count = (pass.step.positions[row] + 1) / index.size;
    scores.assign(padded(count), -std::numeric_limits<float>::infinity());
    std::fill_n(scores.begin(), count, 0.0f);
    for (int block = 0; count > wanted && block < count; ++block) {
      const float* key = key_of(pass, index, row, block);
      for (int h = 0; h < heads; ++h) {
        scores[block] += std::max(pass.kernels.dot(&rotated[h * length], key, length), 0.0f);
      }
    }
    std::fill_n(values, padded(wanted), 0.0f);
    keep_highest(pass.kernels, scores.data(), scores.size(), wanted, std::identity{}, values);
  });
}

}  // namespace rorqual::ops
