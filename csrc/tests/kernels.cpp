// Every kernel of every instruction set against the portable one. Arrays have their exact sizes,
// so that AddressSanitizer sees any overrun.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "ops/rounding.h"
#include "tests/check.h"

namespace rorqual::check {

Bytes pack(Format format, const Floats& weights) {
  const int count = weights.size();
  Bytes panel(Matrix::panel_bytes(format, count / kPanel));
  void* out = panel.data();
  if (format == Format::kF32) std::memcpy(out, weights.data(), panel.size());
  if (format == Format::kF16) std::memcpy(out, narrow(portable(), weights).data(), panel.size());
  for (int i = 0; i < count && format == Format::kBF16; ++i) {
    static_cast<BFloat*>(out)[i].bits = std::bit_cast<uint32_t>(weights[i]) >> 16;
  }
  if (is_integer(format))
    quantize_panel(portable(), Format::kF32, weights.data(), count / kPanel, format, out);
  return panel;
}

namespace {

using Block = std::vector<uint8_t>;

Block random_bytes(int size, int end, Random& random) {
  Block bytes(size);
  for (uint8_t& byte : bytes) byte = random.below(end);
  return bytes;
}

Bytes pack_any_of(const std::vector<Block>& blocks, const BlockType& type, int inputs, int count,
                  Random& random) {
  const size_t size = Matrix::panel_bytes(type.format, inputs);
  Bytes panels(count * size);
  for (int i = 0; i < count; ++i) {
    Block rows;
    for (int b = 0; b < kPanel * inputs / type.weights; ++b) {
      const Block& block = blocks[random.below(blocks.size())];
      rows.insert(rows.end(), block.begin(), block.end());
    }
    type.pack(rows.data(), inputs / type.weights, &panels[i * size]);
  }
  return panels;
}

std::vector<Block> moderate_blocks(const BlockType& type) {
  Random random;
  if (const int size = codebook_size(type.format)) {
    set_codebook(type.format, random_bytes(size, 8, random));
  }
  std::vector<Block> found;
  while (found.size() < 24) {
    const Block block = random_bytes(type.bytes, 256, random);
    const Bytes panel = pack_any_of({block}, type, type.weights, 1, random);
    Floats weights(type.weights);
    portable().read_output(type.format, panel.data(), type.weights, 0, 1, weights.data());
    float size = 0;
    for (float weight : weights) size += std::abs(weight) / type.weights;
    if (0.01f < size && size < 10) found.push_back(block);
  }
  return found;
}

}  // namespace

Bytes random_panels(const BlockType& type, int inputs, int count, Random& random) {
  static std::map<std::string_view, std::vector<Block>> known;
  if (!known.contains(type.name)) known[type.name] = moderate_blocks(type);
  return pack_any_of(known[type.name], type, inputs, count, random);
}

std::vector<Half> narrow(const Kernels& k, const Floats& x) {
  std::vector<Half> halves;
  for (size_t i = 0; i < x.size(); i += kBlock) {
    HalfSlab page[2];
    k.cache({KvFormat::kF16, kBlock}, page, 0, &x[i], &x[i]);
    halves.insert(halves.end(), page[1].values[0], page[1].values[0] + kBlock);
  }
  return halves;
}

std::vector<ActivationBlock> quantize(const Kernels& k, const Floats& x) {
  std::vector<ActivationBlock> blocks(x.size() / kBlock);
  k.quantize(x.data(), x.size(), blocks.data());
  return blocks;
}

Floats multiply(const Kernels& k, Format format, const Bytes& panels, int inputs, const Floats& x,
                bool interleaved) {
  const std::vector<ActivationBlock> blocks = quantize(k, x);
  std::vector<const void*> rows;
  for (size_t i = 0; i < x.size(); i += inputs) {
    rows.push_back(is_integer(format) ? static_cast<const void*>(&blocks[i / kBlock]) : &x[i]);
  }
  const size_t panel_bytes = Matrix::panel_bytes(format, inputs), sums = rows.size() * kPanel;
  const int count = panels.size() / panel_bytes;
  Floats out(count * sums, kNan);
  PanelProduct product{format, inputs, rows.data(), int(rows.size()), count, {}, {}, interleaved};
  for (int i = 0; i < count; ++i) {
    product.panels[i] = &panels[i * panel_bytes];
    product.out[i] = &out[i * sums];
  }
  k.multiply(product);
  return out;
}

Cache::Cache(const Kernels& k, HeadLayout head, Floats keys, Floats values)
    : head(head), keys(keys), values(values) {
  for (Bytes& page : pages) page.resize(head_bytes(head), std::byte(0xff));
  for (size_t t = 0; t < keys.size() / head.padded_dim; ++t) {
    k.cache(head, pages[t / kPageTokens].data(), t % kPageTokens, &keys[t * head.padded_dim],
            &values[t * head.padded_dim]);
  }
}

Cache::Cache(const Kernels& k, Random& random, HeadLayout head)
    : Cache{k, head, random.uniform(kSpanTokens * head.padded_dim),
            random.uniform(kSpanTokens * head.padded_dim)} {}

Floats Cache::attend(const Kernels& k, Floats queries, const std::vector<int>& visible,
                     bool distant) const {
  Span span{head, {}, {}};
  for (int p = 0; p < kSpanPages; ++p) span.pages[p] = span.next[p] = pages[p].data();
  Floats partials(visible.size() * stride(), kNan);
  std::vector<Sight> sights;
  for (int end : visible) sights.push_back({0, end, distant});
  for (size_t q = 0; q < sights.size(); ++q) k.encode_query(head, &queries[q * head.padded_dim]);
  k.attend(span, queries.data(), sights.data(), sights.size(), partials.data());
  for (size_t q = 0; q < sights.size(); ++q) k.decode_values(head, &partials[q * stride()]);
  return partials;
}

namespace {

// Every tile size of every instruction set, and the ways of cutting more rows into tiles.
std::vector<int> row_counts() {
  std::vector<int> counts = {25, 33, 132};
  for (int count = 1; count <= 20; ++count) counts.push_back(count);
  return counts;
}

void products(const Kernels& k, Random& random, Trace& trace) {
  for (Format format : kFormats) {
    for (auto [inputs, panels] : {std::pair{32, 2}, {64, PanelProduct::kMostPanels}, {160, 1}}) {
      const Bytes plain = pack(format, random.uniform(panels * inputs * kPanel));
      const Bytes extreme = pack(format, random.extreme(panels * inputs * kPanel));
      for (int count : row_counts()) {
        trace.add(multiply(k, format, plain, inputs, random.uniform(count * inputs), count % 2));
        if (count > 8) continue;  // Subnormal arithmetic is slow.
        trace.add(multiply(k, format, plain, inputs, random.extreme(count * inputs)));
        trace.add(multiply(k, format, extreme, inputs, random.uniform(count * inputs)));
      }
    }
  }
}

// Several stretches, read directly and unpacked. A row must not depend on its company either.
void short_products(const Kernels& k, Random& random, Trace& trace) {
  constexpr int kInputs = 3 * kGroup;
  for (const BlockType& type : block_types()) {
    const Format format = type.format;
    const Bytes panels = random_panels(type, kInputs, 2, random);
    const Floats x = random.uniform(19 * kInputs), all = multiply(k, format, panels, kInputs, x);
    trace.add(all);
    for (int count = 1; count <= 9; ++count) {
      const Floats few(x.begin(), x.begin() + count * kInputs);
      const Floats some = multiply(k, format, panels, kInputs, few, count % 2);
      expect(std::equal(&some[0], &some[count * kPanel], all.begin()), "rows keep to themselves");
      trace.add(some);
    }
    Floats row(kInputs);
    for (int output : {0, 13, 31}) {
      k.read_output(format, panels.data(), kInputs, output, 1.7f, row.data());
      trace.add(row);
    }
  }
}

// The least and greatest codes against pairs that round up to 128, or that cancel at full range.
void saturating_products(const Kernels& k, Random& random, Trace& trace) {
  constexpr float kPairs[][2] = {{63.5, 63.5}, {-63.5, -63.5}, {127, -127}, {-127, 127}, {127, 0}};
  const Bytes whole = pack(Format::kQ8, random.uniform(kBlock * kPanel));
  for (Format format : {Format::kQ8, Format::kQ6, Format::kQ5}) {
    Bytes panel(whole.end() - Matrix::panel_bytes(format, kBlock), whole.end());
    for (size_t i = 0; i < panel.size() - sizeof(Half[kPanel]); ++i) {
      panel[i] = std::byte(i / 4 % kLanes >> i % 4 & 1 ? 255 : 0);  // A pattern for each lane.
    }
    for (int count : row_counts()) {
      Floats x(count * kBlock);
      for (size_t i = 0; i < x.size(); ++i) x[i] = kPairs[(i / kBlock + count) % 5][i % 2];
      trace.add(multiply(k, format, panel, kBlock, x));
    }
  }
}

// Weights and activations that are nearly parallel, so that a run's sum is as large as can be.
void bounded_products(const Kernels& k, Random& random, Trace& trace) {
  constexpr int kInputs = 18 * kBlock;
  for (Format format : kBoundedFormats) {
    for (float spread : {0.0f, 0.1f, 1.0f, 9.0f}) {
      const Floats direction = random.uniform(kInputs, spread);
      Floats w(kInputs * kPanel);
      for (size_t i = 0; i < w.size(); ++i)
        w[i] = (1 + direction[i / kPanel]) * (i % kPanel - 9.3f);
      const Bytes panel = pack(format, w);
      for (int count : {1, 2, 3, 4, 7, 8, 19}) {
        Floats x(count * kInputs);
        for (size_t i = 0; i < x.size(); ++i)
          x[i] = (1 + direction[i % kInputs]) * (i / kInputs - 1.7f);
        trace.add(multiply(k, format, panel, kInputs, x, count % 2));
      }
    }
  }
}

void weights(const Kernels& k, Random& random, Trace& trace) {
  constexpr int kInputs = 3 * kBlock;
  for (Format format : kFormats) {
    for (float bound : {0.0f, 1e-40f, 1e-5f, 0.02f, 1.0f, 6e4f, 1e7f, 3e38f}) {
      const Bytes panel = pack(format, random.uniform(kInputs * kPanel, bound));
      Floats row(kInputs);
      for (int output = 0; output < kPanel; ++output) {
        k.read_output(format, panel.data(), kInputs, output, 1.7f, row.data());
        trace.add(row);
      }
      if (format == Format::kQ8) continue;
      for (Format wanted : {Format::kQ8, Format::kQ8Bounded, Format::kQ6, Format::kQ4Bounded}) {
        Bytes quantised(Matrix::panel_bytes(wanted, kInputs));
        quantize_panel(k, format, panel.data(), kInputs, wanted, quantised.data());
        trace.add(quantised);
      }
    }
  }
}

// Widens every f16 value. Narrows each, the tie above it, and the floats on either side of that.
void halves(const Kernels& k, Random&, Trace& trace) {
  constexpr int kCount = 1 << 16, kInputs = kCount / kPanel;
  std::vector<Half> all(kCount);
  for (int i = 0; i < kCount; ++i) all[i % kInputs * kPanel + i / kInputs].bits = i;
  Floats wide(kCount), x;
  for (int output = 0; output < kPanel; ++output) {
    k.read_output(Format::kF16, all.data(), kInputs, output, 1, &wide[output * kInputs]);
  }
  trace.add(wide);

  for (int i = 0; i < kCount; ++i) {
    const uint32_t tie = std::bit_cast<uint32_t>((wide[i] + wide[(i + 1) % kCount]) / 2);
    x.push_back(wide[i]);
    for (uint32_t near : {tie - 1, tie, tie + 1}) {
      x.push_back((i & 0x7fff) < 0x7bff ? std::bit_cast<float>(near) : wide[i] * 1.001f);
    }
  }
  trace.add(narrow(k, x));
}

void rows(const Kernels& k, Random& random, Trace& trace) {
  for (int width = 1; width < 300; ++width) {
    const int length = padded(width);
    const Floats x = random.extreme(length), y = random.extreme(length);
    Floats out(length), sums = x;
    trace.add(quantize(k, x));
    Floats poisoned = x;
    poisoned[width - 1] = width % 2 ? NAN : INFINITY;
    trace.add(Floats{float(std::isnan(quantize(k, poisoned).back().scale))});
    for (KvFormat format : kKvFormats) {
      const HeadLayout head{format, length};
      const int slot = width % kPageTokens;
      Bytes page(head_bytes(head)), copy(page), once(key_bytes(head)), expanded(page);
      k.cache(head, page.data(), slot, x.data(), y.data());
      k.copy_slot(head, page.data(), slot, copy.data(), 5);
      k.copy_slot(head, copy.data(), 5, expanded.data(), slot);
      expect(expanded == page, "a slot is copied whole");
      if (width % 8 == 0) trace.add(page);
      k.cache(head, page.data(), slot, x.data(), x.data());
      k.cache_once(head, once.data(), slot, x.data());
      k.expand(head, once.data(), length, expanded.data());
      const size_t exact =
          format == KvFormat::kF16 ? page.size() : once.size() - residual_bytes(head);
      const int residuals = residual_bytes(head);
      expect(!std::memcmp(expanded.data(), page.data(), exact) &&
                 std::equal(page.end() - residuals, page.end(), expanded.end() - residuals),
             "a key that is cached once expands");
      if (width % 8 == 1) trace.add(expanded);
    }
    k.rotate(x.data(), y.data(), width / 2 * 2, 0.3f, out.data());
    trace.add(out);
    std::vector<ActivationBlock> blocks(length / kBlock);
    k.write_column({sums.data(), length / kPanel, 0.7f, width % 2 ? y.data() : nullptr, out.data(),
                    blocks.data(), kPanel, 1});
    trace.add(out);
    trace.add(blocks);
    k.rms_norm(x.data(), y.data(), length, width, 1e-5f, out.data());
    trace.add(out);
    k.layer_norm(x.data(), y.data(), x.data(), length, width, 1e-5f, out.data());
    trace.add(out);
    for (Activation f : {kSilu, kGelu, kClamped}) {
      k.activate(f, x.data(), width % 4 ? y.data() : nullptr, length, out.data());
      trace.add(out);
    }
    k.add_scaled(width % 2 ? y.data() : nullptr, x.data(), -0.3f, length, out.data());
    trace.add(out);
  }
}

void attention(const Kernels& k, Random& random, Trace& trace) {
  for (HeadLayout head : {HeadLayout{KvFormat::kF16, 32},
                          {KvFormat::kF16, 96},
                          {KvFormat::kK16V8, 32},
                          {KvFormat::kK16V8, 96},
                          {KvFormat::kQ8, 64}}) {
    const Cache cache(k, random, head);
    const int dim = head.padded_dim;
    for (int count : row_counts()) {
      std::vector<int> visible(count);
      for (int& keys : visible) keys = std::clamp(random.below(300) - 20, 1, kSpanTokens);
      std::sort(visible.begin(), visible.end());
      const float sharpness = count % 3 ? 1 : 40;  // So that some weights underflow.
      Floats queries = random.uniform(count * dim, sharpness);
      for (size_t i = 0; i < queries.size(); ++i) queries[i] *= i / dim % 4 ? 1 : 50;  // In words.
      Floats partials = cache.attend(k, queries, visible, count % 5);
      trace.add(partials);
      const int last = count - 1;
      const Floats alone = cache.attend(k, {&queries[last * dim], &queries[last * dim] + dim},
                                        {visible[last]}, count % 5);
      expect(
          !std::memcmp(alone.data(), &partials[last * cache.stride()], sizeof(float) * (dim + 2)),
          "a query's result does not depend on the others");
      for (int q = 1; q < count; ++q) {
        k.merge(partials.data(), &partials[q * cache.stride()], cache.head.padded_dim);
      }
      trace.add(partials);
    }
    // Equal weights on values that fill their bytes give the largest sums.
    Floats spikes(kSpanTokens * dim);
    for (size_t i = 0; i < spikes.size(); i += kBlock)
      spikes[i] = i / kBlock % (dim / kBlock) ? -127 : 127;
    for (int keys : {1, 2, 34, 130, 225, 256}) {
      trace.add(Cache(k, head, spikes, spikes).attend(k, Floats(dim), {keys}));
    }
    const Floats awkward = random.extreme(kSpanTokens * dim);
    trace.add(Cache(k, head, cache.keys, awkward).attend(k, random.uniform(2 * dim), {9, 256}));
  }
}

void sparse(const Kernels& k, Random& random, Trace& trace) {
  for (const int dim : {32, 96}) {
    std::vector<std::vector<uint8_t>> rows(50, std::vector<uint8_t>(ops::window_row_bytes(dim)));
    std::vector<const uint8_t*> places;
    for (size_t i = 0; i < rows.size(); ++i) {
      const Floats row = random.uniform(dim, i % 7 ? 1 : 0.01f);
      (i < 21 ? ops::write_window_row : ops::write_entry)(row.data(), dim, rows[i].data());
      places.push_back(rows[i].data());
    }
    std::vector<IndexBlock> keys(3 * dim / kBlock);
    for (IndexBlock& block : keys) {
      std::generate_n(reinterpret_cast<uint8_t*>(&block), sizeof block.codes,
                      [&] { return random.below(256); });
      for (uint8_t& exponent : block.exponents) exponent = 120 + random.below(12);
    }
    const IndexBlock* groups[] = {&keys[0], &keys[2 * dim / kBlock], &keys[dim / kBlock]};
    for (int heads = 1; heads <= 19; ++heads) {
      Floats partials(heads * (dim + kPartialTail)), room(kLanes * (dim + kLanes)),
          scores(3 * kLanes);
      const Floats queries = random.uniform(heads * dim, 2);
      const int count = 1 + random.below(50);
      k.attend_sparse({places.data(), std::min(count, 21), count, dim}, queries.data(), heads,
                      partials.data(), room.data());
      trace.add(partials);
      trace.add(k.dot(queries.data(), queries.data() + (heads - 1) * dim, dim));

      std::vector<ActivationBlock> blocks(heads * dim / kBlock);
      for (ActivationBlock& block : blocks) {
        block.scale = 0.25f;
        for (int8_t& value : block.values) block.offset -= 128 * (value = random.below(25) - 12);
      }
      k.score_entries({blocks.data(), queries.data(), heads, dim / kBlock}, groups, 3,
                      scores.data());
      trace.add(scores);
    }
  }
}

void functions(const Kernels& k, Random& random, Trace& trace) {
  for (const Floats& x : {random.uniform(64 * kBlock, 20), random.extreme(64 * kBlock)}) {
    const Floats y = random.uniform(x.size());
    Floats out(x.size());
    for (Function f : {Function::kIdentity, Function::kSigmoid, Function::kSilu, Function::kGelu,
                       Function::kTanh, Function::kSoftplus}) {
      k.apply(f, x.data(), x.size(), out.data());
      trace.add(out);
    }
    for (const float* other : {y.data(), static_cast<const float*>(nullptr)}) {
      k.activate({.squared_relu = true}, x.data(), other, x.size(), out.data());
      trace.add(out);
      k.multiply_add(other, x.data(), y.data(), x.size(), out.data());
      trace.add(out);
    }
  }
}

void sampling(const Kernels& k, Random& random, Trace& trace) {
  for (int width = 1; width < 700; width += 3) {
    const int length = padded(width);
    Floats x = width % 2 ? random.uniform(width, 10) : random.extreme(width), weights(length);
    x.resize(length, -kInfinity);
    const int best = k.argmax(x.data(), length);
    trace.add(best);
    trace.add(k.exponentiate(x.data(), length, x[best], 0.7f, weights.data()));
    trace.add(weights);
    for (float floor : {0.0f, weights[random.below(width)], 1.0f}) {
      trace.add(k.sum_from(weights.data(), length, floor));
      trace.add(k.count_from(weights.data(), length, floor));
      Floats scores = weights;
      trace.add(k.draw(scores.data(), length, floor, random.bits() * 0x9e3779b97f4a7c15));
      trace.add(scores);
    }
    for (float odd : {kNan, kInfinity}) {
      x[random.below(length)] = odd;
      trace.add(k.argmax(x.data(), length));
    }
  }
  for (uint32_t bits = 0x00800000; bits < 0x7f800000; bits += random.below(1 << 19)) {
    trace.add(k.log(std::bit_cast<float>(bits)));
  }
}

void compare(const std::string& name, void (*kernels)(const Kernels&, Random&, Trace&)) {
  const auto run = [&](const Kernels& k) {
    Random random;
    Trace trace;
    kernels(k, random, trace);
    return trace;
  };
  const Trace expected = run(portable());
  publish(expected);
  for (const std::string& isa : available_isas()) {
    if (isa != "portable") expect_same(run(kernels_for(isa)), expected, name + " on " + isa);
  }
}

}  // namespace

void compare_kernels() {
  // All but `scan` and `spin`, which compute nothing, and `recur`, which recurrent.cpp compares.
  static_assert(sizeof(Kernels) == 32 * sizeof(void*), "a new kernel needs a case here");
  compare("products", products);
  compare("short products", short_products);
  compare("saturating products", saturating_products);
  compare("bounded products", bounded_products);
  compare("weights", weights);
  compare("halves", halves);
  compare("rows", rows);
  compare("functions", functions);
  compare("attention", attention);
  compare("sparse", sparse);
  compare("sampling", sampling);
}

}  // namespace rorqual::check
