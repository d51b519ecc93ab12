// The portable kernels against plain double precision, since all tables share their algorithms.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "tests/check.h"

namespace rorqual::check {
namespace {

constexpr double kUlp = 0x1p-23;

void expect_near(double actual, double expected, double tolerance, const char* what) {
  if (!(std::abs(actual - expected) <= tolerance)) expect(false, what);
}

double widen(Half h) {
  const int exponent = h.bits >> 10 & 31, fraction = h.bits & 1023;
  const double magnitude = std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  return h.bits >> 15 ? -magnitude : magnitude;
}

// The sum and the norm of one run of a block.
std::pair<double, double> measure_run(const auto& block, int run) {
  double sum = 0, squares = 0;
  for (int i = 0; i < kBlock; ++i) {
    if (i / 2 % 2 == run) sum += block[i], squares += double(block[i]) * block[i];
  }
  return {sum, std::sqrt(squares)};
}

void check_elementary(const Kernels& k, Random& random) {
  constexpr int kCount = 8192;
  const Floats x = random.uniform(kCount, 87), y = random.uniform(kCount);
  Floats exps(kCount), gated(kCount), normed(kCount);
  k.exponentiate(x.data(), kCount, 0, 1, exps.data());
  k.activate(kSilu, x.data(), y.data(), kCount, gated.data());
  k.rms_norm(x.data(), y.data(), kCount, kCount, 100, normed.data());
  double squares = 0;
  for (double value : x) squares += value * value;
  const auto expect_ulps = [](double actual, double expected, int ulps, const char* what) {
    expect_near(actual, expected, ulps * kUlp * std::abs(expected) + 0x1p-149, what);
  };
  for (int i = 0; i < kCount; ++i) {
    const double value = x[i];
    expect_ulps(exps[i], std::exp(value), 1, "exp");
    expect_ulps(gated[i], value / (1 + std::exp(-value)) * y[i], 3, "swiglu");
    expect_ulps(normed[i], value / std::sqrt(squares / kCount + 100) * y[i], 8, "rms_norm");
    for (float z : {exps[i], 1 + y[i] / 2}) expect_ulps(k.log(z), std::log(double(z)), 2, "log");
  }
}

void check_layer_norm_and_gates(const Kernels& k, Random& random) {
  constexpr int kWidth = 1000, kLength = padded(kWidth);
  Floats x = random.uniform(kWidth, 10), normed(kLength), gelu(kLength), clamped(kLength);
  const Floats y = random.uniform(kLength, 10);
  double mean = 0, variance = 0;
  for (float& value : x) mean += (value += 2) / double(kWidth);
  for (double value : x) variance += (value - mean) * (value - mean) / kWidth;
  x.resize(kLength);
  k.layer_norm(x.data(), y.data(), x.data(), kLength, kWidth, 3, normed.data());
  k.activate(kGelu, x.data(), nullptr, kLength, gelu.data());
  k.activate(kClamped, x.data(), y.data(), kLength, clamped.data());
  for (int i = 0; i < kWidth; ++i) {
    const double value = x[i], gate = std::min(value, 7.0), up = std::clamp(y[i], -7.0f, 7.0f);
    const double inner = std::sqrt(2 / std::numbers::pi) * (value + 0.044715 * std::pow(value, 3));
    expect_near(normed[i], (value - mean) / std::sqrt(variance + 3) * y[i] + value, 1e-5, "norm");
    expect_near(gelu[i], value * (1 + std::tanh(inner)) / 2, 2e-6, "GELU");
    expect_near(clamped[i], gate / (1 + std::exp(-1.702 * gate)) * (up + 1), 2e-5,
                "a clamped gate");
  }
}

void check_activations(const Kernels& k, Random& random) {
  const Floats x = random.extreme(2000 * kBlock);
  const float* next = x.data();
  for (const ActivationBlock& block : quantize(k, x)) {
    int sums[2] = {};
    double peak = 0, error = 0;
    for (int i = 0; i < kBlock; ++i, ++next) {
      const int pair = block.values[i] + block.values[i ^ 1];
      expect_near(pair, 0, 128, "a pair of activations fits the byte multiply");
      sums[i / kLanes] += block.values[i];
      peak = std::max(peak, std::abs(double(*next)));
      error = std::max(error, std::abs(block.values[i] * double(block.scale) - *next));
    }
    expect_near(block.offset, -128 * (sums[0] + sums[1]), 0, "the activations' offset");
    for (int i : {0, 1}) expect_near(block.part_offsets[i], -128 * sums[i], 0, "a part's offset");
    for (int run : {0, 1}) {
      const auto [sum, norm] = measure_run(block.values, run);
      expect_near(norm, 0, kActivationNorm, "a run of activations is bounded");
      expect(block.run_offsets[run] == uint16_t(-128 * int(sum)), "a run's offset");
    }
    if (std::isinf(block.scale)) {
      expect(peak > 1e18, "only squares that overflow poison a row");
      continue;
    }
    expect_near(block.scale, 0, peak / 42.4 + 1e-20, "the activations' scale");
    expect_near(error, 0, 0.5001 * block.scale + 1e-18, "the activations' error");
  }
}

void check_product(const Kernels& k, Format format, const Bytes& panel, int inputs,
                   Random& random) {
  const Floats x = random.uniform(7 * inputs), out = multiply(k, format, panel, inputs, x);
  const std::vector<ActivationBlock> blocks = quantize(k, x);
  const auto input = [&](int i) -> double {
    const ActivationBlock& block = blocks[i / kBlock];
    return is_integer(format) ? block.values[i % kBlock] * double(block.scale) : x[i];
  };
  for (int output = 0; output < kPanel; ++output) {
    Floats stored(inputs);
    k.read_output(format, panel.data(), inputs, output, 1, stored.data());
    for (size_t row = 0; row < x.size() / inputs; ++row) {
      double sum = 0, magnitude = 0;
      for (int i = 0; i < inputs; ++i) {
        sum += stored[i] * input(row * inputs + i);
        magnitude += std::abs(stored[i] * input(row * inputs + i));
      }
      expect_near(out[row * kPanel + output], sum, 4 * kUlp * magnitude, "a product");
    }
  }
}

void check_products(const Kernels& k, Random& random) {
  constexpr int kInputs = 5 * kBlock;
  constexpr double kWeightErrors[] = {0, 0x1p-12, 0x1p-8,
                                      0, 0,       0.5 / 121};  // In the order of Format.
  const Floats w = random.uniform(kInputs * kPanel);
  for (Format format : kFormats) {
    const Bytes panel = pack(format, w);
    check_product(k, format, panel, kInputs, random);
    for (int output = 0; output < kPanel; ++output) {
      Floats stored(kInputs);
      k.read_output(format, panel.data(), kInputs, output, 1, stored.data());
      for (int i = 0; i < kInputs; ++i) {
        expect_near(stored[i], w[i * kPanel + output], kWeightErrors[int(format)], "a weight");
      }
    }
  }
  for (Format format : kBoundedFormats) {
    Floats uneven = w;  // One block of each row is much larger than the others.
    for (int i = 0; i < kBlock * kPanel; ++i) uneven[i] *= 1 + i % kPanel;
    const Bytes panel = pack(format, uneven);
    check_product(k, format, panel, kInputs, random);
    for (int output = 0; output < kPanel; ++output) {
      Floats stored(kInputs);
      k.read_output(format, panel.data(), kInputs, output, 1, stored.data());
      for (int i = kBlock; i < kInputs; ++i) {
        expect_near(stored[i], w[i * kPanel + output], format == Format::kQ8Bounded ? 0.012 : 0.25,
                    "a weight beside much larger ones");
      }
    }
  }
  for (float bound : {1e-7f, 1e-5f, 1.0f, 3e38f}) {  // Small scales are rounded coarsely.
    const Bytes panel = pack(Format::kQ8Bounded, random.uniform(kBlock * kPanel, bound));
    const auto& codes = reinterpret_cast<const BoundedBlock*>(panel.data())->codes.vectors;
    for (int output = 0; output < kPanel; ++output) {
      int block[kBlock];
      for (int i = 0; i < kBlock; ++i)
        block[i] = codes[output / kLanes][i / 4][output % kLanes * 4 + i % 4] - 128;
      for (int run : {0, 1})
        expect_near(measure_run(block, run).second, 0, kWeightNorm, "a run of weights is bounded");
    }
  }
  for (const BlockType& type : block_types()) {
    check_product(k, type.format, random_panels(type, 3 * kGroup, 1, random), 3 * kGroup, random);
  }
}

// What the cache holds for a token's channel, which must be near what was given.
double cached(const Cache& cache, bool is_key, int token, int channel) {
  const int dim = cache.head.padded_dim, slot = token % kPageTokens, at = channel % kBlock;
  const int index = (is_key ? channel : dim + channel) / kBlock;
  const int row = is_key ? at : slot, lane = is_key ? slot : at;
  const std::byte* page = cache.pages[token / kPageTokens].data();
  const double value = widen(reinterpret_cast<const HalfSlab*>(page)[index].values[row][lane]);
  expect_near(value, (is_key ? cache.keys : cache.values)[token * dim + channel], 0x1p-12, "KV");
  return value;
}

// One whole span, merged with part of another.
void check_float_attention(const Kernels& k, Random& random) {
  constexpr int kDim = 64;
  const Cache spans[] = {{k, random, {KvFormat::kF16, kDim}}, {k, random, {KvFormat::kF16, kDim}}};
  for (int visible : {1, 17, 32, 33, 255, 256}) {
    const Floats query = random.uniform(kDim, 2);
    Floats total = spans[0].attend(k, query, {kSpanTokens});
    k.merge(total.data(), spans[1].attend(k, query, {visible}).data(), kDim);

    double mixed[kDim] = {}, sum = 0;
    for (int t = 0; t < kSpanTokens + visible; ++t) {
      const Cache& span = spans[t / kSpanTokens];
      double score = 0;
      for (int i = 0; i < kDim; ++i) score += query[i] * cached(span, true, t % kSpanTokens, i);
      sum += std::exp2(score);
      for (int i = 0; i < kDim; ++i) {
        mixed[i] += std::exp2(score) * cached(span, false, t % kSpanTokens, i);
      }
    }
    for (int i = 0; i < kDim; ++i) {
      expect_near(total[i] / total[kDim + 1], mixed[i] / sum, 32 * kUlp, "attention");
    }
  }
}

// How far a result lies from that of the keys and values before rounding, as a share of its length.
double attention_error(const Kernels& k, const Cache& cache, const Floats& query, int value_dim,
                       bool distant) {
  const int dim = query.size(), keys = cache.keys.size() / dim;
  const Floats total = cache.attend(k, query, {keys}, distant);
  std::vector<double> mixed(dim);
  double sum = 0, error = 0, length = 0;
  for (int t = 0; t < keys; ++t) {
    double score = 0;
    for (int i = 0; i < dim; ++i) score += double(query[i]) * cache.keys[t * dim + i];
    const double weight = std::exp2(score - total[dim]);
    sum += weight;
    for (int i = 0; i < dim; ++i) mixed[i] += weight * cache.values[t * dim + i];
  }
  for (int i = 0; i < value_dim; ++i) {
    error += std::pow(total[i] / total[dim + 1] - mixed[i] / sum, 2);
    length += std::pow(mixed[i] / sum, 2);
  }
  return std::sqrt(error / length) + std::abs(total[dim + 1] / sum - 1);
}

void check_integer_attention(const Kernels& k, Random& random, HeadLayout head, double tolerance) {
  const int dim = head.padded_dim;
  for (int count : {1, 17, 33, 255, 256}) {
    Floats keys = random.uniform(count * dim), values = random.uniform(count * dim);
    Floats query = random.uniform(dim, 40 / std::sqrt(dim) / 8);
    // Bytes may move the scores of distant keys by a quarter of a power of two, but seldom do.
    const auto check = [&](const Cache& cache, int value_dim, const char* what, double by = 0.02) {
      expect_near(attention_error(k, cache, query, value_dim, false), 0, tolerance, what);
      expect_near(attention_error(k, cache, query, value_dim, true), 0, tolerance + by, what);
    };
    const auto takes_bytes = [&] {
      const Cache cache(k, head, keys, values);
      return cache.attend(k, query, {count}, true)[dim] != cache.attend(k, query, {count})[dim];
    };
    check({k, head, keys, values}, dim, "integer attention");
    expect(takes_bytes(), "distant keys are scored in bytes");

    if (Cache latent(k, head, keys, keys); dim > kBlock) {
      for (int first = 0; first < count; first += kPageTokens) {
        Bytes once(key_bytes(head));
        for (int t = first; t < std::min(first + kPageTokens, count); ++t)
          k.cache_once(head, once.data(), t - first, &keys[t * dim]);
        k.expand(head, once.data(), dim - kBlock, latent.pages[first / kPageTokens].data());
      }
      check(latent, dim - kBlock, "latent integer attention");
    }
    if (head.format != KvFormat::kK16V8) continue;
    const auto add_outliers = [&](float factor) {
      for (int channel : {3, 4, 30}) {
        for (int t = 0; t < count; ++t) keys[t * dim + channel] *= factor;
        query[channel] /= factor;
      }
    };
    add_outliers(50);
    check({k, head, keys, values}, dim, "integer attention over keys with outliers",
          0.25 * std::log(2));
    add_outliers(10);
    expect(!takes_bytes(), "keys with large outliers are scored in words");

    // Rotated, one channel fills a slab with the largest words.
    std::ranges::fill(keys, 0);
    std::ranges::fill(query, 0);
    for (int t = 0; t < count; ++t) keys[t * dim] = t % 3 - 1.0f;
    query[0] = 1;
    check({k, head, keys, values}, dim, "integer attention with the largest scores");
  }
}

}  // namespace

void compare_with_doubles() {
  Random random;
  check_elementary(portable(), random);
  check_layer_norm_and_gates(portable(), random);
  check_activations(portable(), random);
  check_products(portable(), random);
  check_float_attention(portable(), random);
  for (int dim : {32, 96, 512}) {
    check_integer_attention(portable(), random, {KvFormat::kK16V8, dim}, 0.025);
    check_integer_attention(portable(), random, {KvFormat::kQ8, dim}, 0.03);
  }
}

}  // namespace rorqual::check
