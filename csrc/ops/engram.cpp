// Tables of n-grams, which stay in their files, and the gate through which their rows are added.
#include <sys/mman.h>
#include <unistd.h>

#include <numeric>

#include "ops/rounding.h"
#include "ops/row_wise.h"
#include "ops/sparse.h"
#include "runtime/packing.h"

namespace rorqual::ops {
namespace {

// The bytes of a value, or 0 for a table of blocks.
size_t value_bytes(const Ngrams& n) {
  return n.type == "F32" ? 4 : n.type.ends_with("F16") ? 2 : n.type == "F8_E4M3";
}

void check(const Program& program, const Ngrams& n) {
  const size_t orders = n.multipliers.size() - 1;
  require(n.multipliers.size() >= 2 && !n.moduli.empty() && n.moduli.size() % orders == 0 &&
              n.classes.size() >= size_t(program.limits.vocab_size) &&
              std::ranges::all_of(n.classes, [](float c) { return 0 <= c && c <= kMaxWidth; }) &&
              std::ranges::all_of(n.moduli, [](uint64_t m) { return 0 < m && m < 1ull << 40; }),
          "the n-grams do not fit");
  require(n.dim > 0 && !n.shards.empty() && n.shards[0].rows > 0, "the table is empty");
  const size_t row_bytes = n.shards[0].row_bytes, dim = n.dim;
  size_t rows = 0;
  for (const Table& shard : n.shards) {
    require(rows % n.shards[0].rows == 0 && 0 < shard.rows && shard.rows <= n.shards[0].rows &&
                shard.row_bytes == row_bytes,
            "the table's shards differ");
    rows += shard.rows;
  }
  const BlockType* blocks = value_bytes(n) ? nullptr : &block_type(n.type);
  require(
      std::reduce(n.moduli.begin(), n.moduli.end()) <= rows &&
          (blocks ? dim % blocks->weights == 0 && row_bytes == dim / blocks->weights * blocks->bytes
                  : row_bytes == dim * value_bytes(n)) &&
          (!n.scales || (n.scales->rows == rows && n.scales->row_bytes * kBlock == dim)),
      "the table does not fit its n-grams");
}

std::span<const uint8_t> row_of(const Table& table, uint64_t index) {
  return {table.data.get() + index * table.row_bytes, table.row_bytes};
}

std::span<const uint8_t> row_of(const std::vector<Table>& shards, uint64_t index) {
  return row_of(shards[index / shards[0].rows], index % shards[0].rows);
}

float from_float16(int bits) {
  const int exponent = bits >> 10 & 31, digits = (bits & 1023) + (exponent ? 1024 : 0);
  return std::ldexp(bits >> 15 ? -float(digits) : float(digits), std::max(exponent, 1) - 25);
}

void decode(const Ngrams& n, uint64_t index, float* out) {
  const std::span<const uint8_t> codes = row_of(n.shards, index);
  const size_t size = codes.size() / n.dim;
  const bool is_float16 = n.type == "F16";
  for (int i = 0; i < n.dim; ++i) {
    uint32_t bits = 0;  // Bfloat16 is the upper half of a float.
    for (size_t byte = 0; byte < size; ++byte) bits = bits >> 8 | codes[i * size + byte] << 24;
    out[i] = size == 1    ? from_e4m3(codes[i])
             : is_float16 ? from_float16(bits >> 16)
                          : std::bit_cast<float>(bits);
  }
  for (int i = 0; n.scales && i < n.dim; ++i) {
    out[i] *= from_e8m0(row_of(*n.scales, index)[i / kBlock]);
  }
}

// Calls f(column, the table's row) for each of a token's rows.
template <class F>
void for_table_rows(const Ngrams& n, const Step& step, int row, F f) {
  const size_t heads = n.moduli.size() / (n.multipliers.size() - 1);
  uint64_t hash = 0, first_row = 0;
  bool ended = false;  // Nothing counts from before an image, or the start.
  for (size_t back = 0, column = 0; back < n.multipliers.size(); ++back) {
    const int token = step.token_before(row, back);
    ended |= token < 0 || (back > 0 && token == n.separator);
    hash ^= uint64_t(ended ? n.pad : n.classes[token]) * n.multipliers[back];
    for (; column < back * heads; first_row += n.moduli[column++]) {
      f(column, first_row + hash % n.moduli[column]);
    }
  }
}

// The kernels decode only panels, so a token's rows of blocks are packed as those.
void decode_blocks(const Ngrams& n, const Pass& pass, int row, float* out) {
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  const BlockType& type = block_type(n.type);
  const size_t row_bytes = n.shards[0].row_bytes, count = n.moduli.size();
  std::vector<uint8_t> stored((count + kPanel) * row_bytes);
  std::vector<Line> panel(Matrix::panel_bytes(type.format, n.dim) / sizeof(Line) + 1);
  for_table_rows(n, pass.step, row, [&](size_t column, uint64_t index) {
    std::ranges::copy(row_of(n.shards, index), &stored[column * row_bytes]);
  });
  for (size_t i = 0; i < count; ++i) {
    if (i % kPanel == 0) type.pack(&stored[i * row_bytes], n.dim / type.weights, panel.data());
    pass.kernels.read_output(type.format, panel.data(), n.dim, i % kPanel, 1, out + i * n.dim);
  }
}

struct Prefetch : Op {
  void schedule(const Pass& pass) override {
    pass.for_rows([this, &pass](int row) {
      for_table_rows(*ngrams, pass.step, row, [this](size_t, uint64_t index) {
        ask_for(row_of(ngrams->shards, index));
        if (ngrams->scales) ask_for(row_of(*ngrams->scales, index));
      });
    });
  }

  void ask_for(std::span<const uint8_t> bytes) const {
    const auto address = uintptr_t(bytes.data());
    madvise(reinterpret_cast<void*>(address / page * page), address % page + bytes.size(),
            MADV_WILLNEED);
  }

  std::shared_ptr<Ngrams> ngrams;
  const uintptr_t page = sysconf(_SC_PAGESIZE);
};

}  // namespace

void prefetch(Program& program, std::shared_ptr<Ngrams> ngrams) {
  check(program, *ngrams);
  const auto op = std::make_shared<Prefetch>();
  op->ngrams = ngrams;
  program.append(op);
}

void look_up(Program& program, RowsRef out, std::shared_ptr<Ngrams> ngrams) {
  check(program, *ngrams);
  const size_t dim = ngrams->dim;
  require(size_t(out->width) == ngrams->moduli.size() * dim, "look_up: the shapes differ");
  append_row_wise(program, out, [ngrams, dim](const Pass& pass, int row, float* values) {
    std::fill_n(values, padded(ngrams->moduli.size() * dim), 0.0f);
    if (!value_bytes(*ngrams)) return decode_blocks(*ngrams, pass, row, values);
    for_table_rows(*ngrams, pass.step, row, [&](size_t column, uint64_t index) {
      decode(*ngrams, index, values + column * dim);
    });
  });
}

void inject(Program& program, RowsRef out, RowsRef streams, RowsRef keys_and_value,
            std::vector<float> gain, float epsilon, RowsRef residual) {
  check_floats(program, {streams, keys_and_value, residual});
  const int all = streams->width, width = keys_and_value->width - all;
  require(width > 0 && width % kBlock == 0 && all % width == 0 && out->width == all &&
              gain.size() == size_t(all) && (!residual || residual->width == all),
          "inject: the shapes differ");
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    const Kernels& k = pass.kernels;
    const float *x = streams->floats(row), *keys = keys_and_value->floats(row);
    const float* base = residual ? residual->floats(row) : nullptr;
    if (pass.step.embeddings[row]) {
      return void(base ? std::copy_n(base, all, values) : std::fill_n(values, all, 0.0f));
    }
    for (int at = 0; at < all; at += width) {
      k.rms_norm(x + at, &gain[at], width, width, epsilon, values + at);
      const float key_norm = std::sqrt(k.dot(keys + at, keys + at, width) / width + epsilon);
      const float match = k.dot(values + at, keys + at, width) / key_norm / std::sqrt(float(width));
      float gate[kBlock] = {std::copysign(std::sqrt(std::max(std::fabs(match), 1e-6f)), match)};
      k.exponentiate(gate, kBlock, 0, -1, gate);
      k.add_scaled(base ? base + at : nullptr, keys + all, 1 / (1 + gate[0]), width, values + at);
    }
  });
}

}  // namespace rorqual::ops
