// Attention among all of a step's rows, as two products in 8 bits. Nothing is cached, so unlike a
// language model's, its scales may span tokens.
#include <algorithm>
#include <limits>
#include <numbers>

#include "ops/attention.h"

namespace rorqual::ops {
namespace {

using Block = ScaledBlock<8>;

// One step's keys and values as matrices. A head's keys have a panel for each page of tokens, and
// its values one for each slab of channels.
struct Panels {
  Panels(int heads, int slabs, int pages)
      : slabs(slabs), pages(pages), blocks(new Block[size_t(2) * heads * slabs * pages]) {}

  Block* keys(int head, int page) const { return at(2 * head) + page * slabs; }
  Block* values(int head, int slab) const { return at(2 * head + 1) + slab * pages; }
  Block* at(int matrix) const { return &blocks[size_t(matrix) * slabs * pages]; }

  const int slabs, pages;
  const std::unique_ptr<Block[]> blocks;
};

class ByteAttention : public Op {
 public:
  ByteAttention(RowsRef out, RowsRef qkv, int heads, float scale)
      : out_(out),
        qkv_(qkv),
        heads_(heads),
        dim_(out->width / heads),
        scale_(scale * std::numbers::log2e_v<float>) {}

  void schedule(const Pass& pass) override {
    require(pass.step.chunks.size() == 1 && pass.step.chunks[0].bidirectional &&
                pass.step.chunks[0].start == 0 && pass.rows == pass.step.rows(),
            "attend_in_bytes: the step must be one whole bidirectional chunk");
    const int pages = divide_up(pass.rows, kPageTokens), groups = divide_up(pass.rows, kQueries);
    const auto panels = std::make_shared<Panels>(heads_, dim_ / kBlock, pages);
    pass.step.add(heads_ * pages, [this, &pass, panels](int task) {
      pack(pass, *panels, task % heads_, task / heads_);
    });
    pass.step.add(heads_ * groups, [this, &pass, panels, groups](int task) {
      const int first = task % groups * kQueries;
      attend(pass, *panels, task / groups, first, std::min(kQueries, pass.rows - first));
    });
  }

 private:
  static constexpr int kQueries = 24;  // Whole tiles on every CPU, and few enough for its L2 cache.
  enum Part { kQuery, kKey, kValue };

  const float* read(Part part, int head, int row) const {
    return qkv_->floats(row) + (part * heads_ + head) * dim_;
  }

  void pack(const Pass& pass, const Panels& panels, int head, int page) const {
    const int first = page * kPageTokens, count = std::min(kPageTokens, pass.rows - first);
    float keys[kBlock][kPanel] = {}, values[kBlock][kPanel] = {};
    for (int slab = 0; slab < panels.slabs; ++slab) {
      for (int t = 0; t < count; ++t) {
        const float* key = read(kKey, head, first + t) + slab * kBlock;
        for (int channel = 0; channel < kBlock; ++channel) keys[channel][t] = key[channel];
        std::copy_n(read(kValue, head, first + t) + slab * kBlock, kPanel, values[t]);
      }
      pass.kernels.round_block(keys[0], panels.keys(head, page) + slab);
      pass.kernels.round_block(values[0], panels.values(head, slab) + page);
    }
  }

  void attend(const Pass& pass, const Panels& panels, int head, int first, int count) const {
    const Kernels& kernels = pass.kernels;
    const int slabs = panels.slabs, pages = panels.pages, most = std::max(slabs, pages);
    const size_t pitch = count * kPanel;  // From one panel's sums to the next's.
    float* sums = scratch(most * (pitch + count * sizeof(ActivationBlock) / sizeof(float)));
    ActivationBlock* blocks = reinterpret_cast<ActivationBlock*>(sums + most * pitch);
    const void* rows[kQueries];
    const auto multiply = [&](const Block* matrix, int panel_count, int length) {
      for (int r = 0; r < count; ++r) rows[r] = blocks + r * length;
      for (int p = 0; p < panel_count; ++p) {
        kernels.multiply({Format::kQ8,
                          length * kBlock,
                          rows,
                          count,
                          1,
                          {matrix + p * length},
                          {sums + p * pitch}});
      }
    };

    float row[kMaxHeadDim], totals[kQueries];
    for (int r = 0; r < count; ++r) {
      kernels.add_scaled(nullptr, read(kQuery, head, first + r), scale_, dim_, sums + r * dim_);
    }
    kernels.quantize(sums, count * dim_, blocks);
    multiply(panels.keys(head, 0), pages, slabs);
    for (int r = 0; r < count; ++r) {
      float* last = sums + (pages - 1) * pitch + r * kPanel;
      std::fill(last + (pass.rows - 1) % kPanel + 1, last + kPanel,
                -std::numeric_limits<float>::infinity());
      totals[r] = kernels.weigh(sums + r * kPanel, pitch, pages, blocks + r * pages);
    }
    multiply(panels.values(head, 0), slabs, pages);
    for (int r = 0; r < count; ++r) {
      for (int slab = 0; slab < slabs; ++slab) {
        const float* mixed = sums + slab * pitch + r * kPanel;
        kernels.add_scaled(nullptr, mixed, 1 / totals[r], kPanel, row + slab * kPanel);
      }
      out_->write(kernels, first + r, head * dim_, row, dim_);
    }
  }

  const RowsRef out_, qkv_;
  const int heads_, dim_;
  const float scale_;
};

}  // namespace

void attend_in_bytes(Program& program, RowsRef out, RowsRef qkv, int heads, float scale) {
  require(0 < heads && heads <= 4096 && out->width % (heads * kBlock) == 0 &&
              out->width / heads <= kMaxHeadDim,
          "attend_in_bytes: the head size must be a multiple of 32, and at most 1024");
  require(qkv->has_floats && qkv->width == 3 * out->width, "attend_in_bytes: the shapes differ");
  for (const RowsRef& rows : {out, qkv}) program.check_capacity(*rows);
  program.append(std::make_shared<ByteAttention>(out, qkv, heads, scale));
}

}  // namespace rorqual::ops
