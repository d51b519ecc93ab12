// Tables of n-grams, which stay in their files, and the gate through which their rows are added.
#include <sys/mman.h>
#include <unistd.h>

#include <numeric>

#include "ops/rounding.h"
#include "ops/row_wise.h"
#include "ops/sparse.h"

namespace rorqual::ops {
namespace {

void check(const Program& program, const Ngrams& n) {
  const size_t orders = n.multipliers.size() - 1;
  require(n.multipliers.size() >= 2 && !n.moduli.empty() && n.moduli.size() % orders == 0 &&
              n.classes.size() >= size_t(program.limits.vocab_size) &&
              std::ranges::all_of(n.classes, [](float c) { return 0 <= c && c <= kMaxWidth; }) &&
              std::ranges::all_of(n.moduli, [](uint64_t m) { return 0 < m && m < 1ull << 40; }),
          "the n-grams do not fit");
  require(std::reduce(n.moduli.begin(), n.moduli.end()) <= n.values.rows &&
              n.scales.rows == n.values.rows && n.values.row_bytes == n.scales.row_bytes * kBlock,
          "the table does not fit its n-grams");
}

// Calls f(column, the table's row) for each of a token's rows.
template <class F>
void for_table_rows(const Ngrams& n, const Step& step, int row, F f) {
  const size_t heads = n.moduli.size() / (n.multipliers.size() - 1);
  uint64_t hash = 0, first_row = 0;
  bool ended = false;  // Nothing counts from before an image, or the start.
  for (size_t back = 0, column = 0; back < n.multipliers.size(); ++back) {
    const int token = step.token_before(row, back);
    ended |= token < 0;
    hash ^= uint64_t(ended ? n.pad : n.classes[token]) * n.multipliers[back];
    for (; column < back * heads; first_row += n.moduli[column++]) {
      f(column, first_row + hash % n.moduli[column]);
    }
  }
}

struct Prefetch : Op {
  void schedule(const Pass& pass) override {
    pass.for_rows([this, &pass](int row) {
      for_table_rows(*ngrams, pass.step, row, [this](size_t, uint64_t index) {
        for (const Table* table : {&ngrams->values, &ngrams->scales}) {
          const auto address = uintptr_t(table->data.get() + index * table->row_bytes);
          madvise(reinterpret_cast<void*>(address / page * page), address % page + table->row_bytes,
                  MADV_WILLNEED);
        }
      });
    });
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
  const size_t dim = ngrams->values.row_bytes;
  require(size_t(out->width) == ngrams->moduli.size() * dim, "look_up: the shapes differ");
  append_row_wise(program, out, [ngrams, dim](const Pass& pass, int row, float* values) {
    for_table_rows(*ngrams, pass.step, row, [&](size_t column, uint64_t index) {
      const uint8_t* codes = ngrams->values.data.get() + index * dim;
      const uint8_t* scales = ngrams->scales.data.get() + index * dim / kBlock;
      for (size_t block = 0; block < dim; block += kBlock) {
        const float scale = from_e8m0(scales[block / kBlock]);
        for (size_t i = block; i < block + kBlock; ++i)
          values[column * dim + i] = from_e4m3(codes[i]) * scale;
      }
    });
  });
}

void inject(Program& program, RowsRef out, RowsRef streams, RowsRef keys_and_value,
            std::vector<float> gain, float epsilon) {
  check_floats(program, {streams, keys_and_value});
  const int all = streams->width, width = keys_and_value->width - all;
  require(width > 0 && width % kBlock == 0 && all % width == 0 && out->width == all &&
              gain.size() == size_t(all),
          "inject: the shapes differ");
  append_row_wise(program, out, [=](const Pass& pass, int row, float* values) {
    const Kernels& k = pass.kernels;
    const float *x = streams->floats(row), *keys = keys_and_value->floats(row);
    if (pass.step.embeddings[row]) return void(std::copy_n(x, all, values));
    for (int at = 0; at < all; at += width) {
      k.rms_norm(x + at, &gain[at], width, width, epsilon, values + at);
      const float key_norm = std::sqrt(k.dot(keys + at, keys + at, width) / width + epsilon);
      const float match = k.dot(values + at, keys + at, width) / key_norm / std::sqrt(float(width));
      float gate[kBlock] = {std::copysign(std::sqrt(std::max(std::fabs(match), 1e-6f)), match)};
      k.exponentiate(gate, kBlock, 0, -1, gate);
      k.add_scaled(x + at, keys + all, 1 / (1 + gate[0]), width, values + at);
    }
  });
}

}  // namespace rorqual::ops
