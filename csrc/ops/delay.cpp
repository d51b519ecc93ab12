// Hands each token the row of the token before it. A page keeps its last rows as bfloat16.
#include <algorithm>
#include <bit>

#include "ops/ops.h"
#include "ops/row_wise.h"

namespace rorqual::ops {
namespace {

uint16_t to_bfloat(float x) { return (uint64_t(std::bit_cast<uint32_t>(x)) + 0x8000) >> 16; }
float from_bfloat(uint16_t x) { return std::bit_cast<float>(uint32_t(x) << 16); }

struct Delay : Op {
  void schedule(const Pass& pass) override {
    const Pages& pages = pass.tilings.at(0).pages;
    for (const Chunk& chunk : pass.step.chunks) {
      const int page = chunk.pages[std::max(chunk.start - 1, 0) / kPageTokens];
      require(0 <= page && page < pages.count, "a page is out of range");
      require(x || chunk.tokens.size() == 1, "recall: a chunk has several tokens");
    }
    pass.for_rows([this, &pass, &pages](int row) { read(pass, pages, row); });
    if (x) pass.for_rows([this, &pass, &pages](int row) { keep(pass.step, pages, row); });
  }

  uint16_t* slot(const Pages& pages, const Chunk& chunk, int position) const {
    std::byte* page = pages[chunk.pages[position / kPageTokens]];
    return reinterpret_cast<uint16_t*>(page + offset) + position % kLastRows * out->stride;
  }

  void read(const Pass& pass, const Pages& pages, int row) const {
    const Chunk& chunk = *pass.step.chunk_of[row];
    const int before = pass.step.positions[row] - 1;
    float* values = scratch(out->stride);
    if (before >= chunk.start) {
      const float* in = x->floats(pass.step.rows_of(chunk)[before - chunk.start]);
      std::transform(in, in + out->stride, values,
                     [](float v) { return from_bfloat(to_bfloat(v)); });
    } else if (before >= 0) {
      const uint16_t* in = slot(pages, chunk, before);
      std::transform(in, in + out->stride, values, from_bfloat);
    } else {
      std::fill_n(values, out->stride, 0.0f);
    }
    out->write(pass.kernels, row, 0, values, out->stride);
  }

  void keep(const Step& step, const Pages& pages, int row) const {
    const Chunk& chunk = *step.chunk_of[row];
    const int position = step.positions[row];
    const int end = std::min(chunk.end(), (position / kPageTokens + 1) * kPageTokens);
    if (position < std::max(chunk.kept, end - kLastRows)) return;
    std::transform(x->floats(row), x->floats(row) + x->stride, slot(pages, chunk, position),
                   to_bfloat);
  }

  RowsRef out, x;
  size_t offset;
};

}  // namespace

size_t last_rows_bytes(int width) {
  require(0 < width && width <= kMaxWidth, "delay: the width is out of range");
  return size_t(kLastRows) * padded(width) * sizeof(uint16_t);
}

void delay(Program& program, RowsRef out, RowsRef x, Slice slice) {
  check_floats(program, {x});
  program.check_capacity(*out);
  require(out != x && (!x || x->width == out->width) && !slice.window && !program.reads_only,
          "delay: the shapes differ");
  program.claim(slice, last_rows_bytes(out->width));
  const auto op = std::make_shared<Delay>();
  op->out = out;
  op->x = x;
  op->offset = slice.offset;
  program.append(op);
}

}  // namespace rorqual::ops
