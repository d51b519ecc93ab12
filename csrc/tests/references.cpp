// The portable kernels against plain double precision, since all tables share their algorithms.
#include <algorithm>
#include <cmath>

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

void check_elementary(const Kernels& k, Random& random) {
  constexpr int kCount = 8192;
  const Floats x = random.uniform(kCount, 87), y = random.uniform(kCount);
  Floats exps(kCount), gated(kCount), normed(kCount);
  k.exponentiate(x.data(), kCount, 0, 1, exps.data());
  k.swiglu(x.data(), y.data(), kCount, gated.data());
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

void check_activations(const Kernels& k, Random& random) {
  const Floats x = random.extreme(2000 * kBlock);
  const float* next = x.data();
  for (const ActivationBlock& block : quantize(k, x)) {
    int sum = 0;
    double peak = 0, error = 0;
    for (int i = 0; i < kBlock; ++i, ++next) {
      const int pair = block.values[i] + block.values[i ^ 1];
      expect_near(pair, 0, 128, "a pair of activations fits the byte multiply");
      sum += block.values[i];
      peak = std::max(peak, std::abs(double(*next)));
      error = std::max(error, std::abs(block.values[i] * double(block.scale) - *next));
    }
    expect_near(block.offset, -128 * sum, 0, "the activations' offset");
    if (peak > 1e38) continue;  // A pair's sum may overflow.
    expect_near(block.scale, 0, peak / 63.49 + 1e-30, "the activations' scale");
    expect_near(error, 0, 0.5001 * block.scale + 1e-30, "the activations' error");
  }
}

void check_products(const Kernels& k, Random& random) {
  constexpr int kInputs = 5 * kBlock, kRows = 7;
  constexpr double kWeightErrors[] = {0, 0x1p-12, 0x1p-8, 0.5 / 121};  // In the order of kFormats.
  const Floats w = random.uniform(kInputs * kPanel), x = random.uniform(kRows * kInputs);
  const std::vector<ActivationBlock> blocks = quantize(k, x);
  for (Format format : kFormats) {
    const Bytes panel = pack(format, w);
    const Floats out = multiply(k, format, panel, kInputs, x);
    const auto input = [&](int i) -> double {
      const ActivationBlock& block = blocks[i / kBlock];
      return format == Format::kQ8 ? block.values[i % kBlock] * double(block.scale) : x[i];
    };
    for (int output = 0; output < kPanel; ++output) {
      Floats stored(kInputs);
      k.read_output(format, panel.data(), kInputs, output, 1, stored.data());
      for (int i = 0; i < kInputs; ++i) {
        expect_near(stored[i], w[i * kPanel + output], kWeightErrors[int(format)], "a weight");
      }
      for (int row = 0; row < kRows; ++row) {
        double sum = 0, magnitude = 0;
        for (int i = 0; i < kInputs; ++i) {
          sum += stored[i] * input(row * kInputs + i);
          magnitude += std::abs(stored[i] * input(row * kInputs + i));
        }
        expect_near(out[row * kPanel + output], sum, 4 * kUlp * magnitude, "a product");
      }
    }
  }
}

// One whole span, merged with part of another.
void check_attention(const Kernels& k, Random& random) {
  constexpr int kDim = 34;
  const Cache spans[] = {{random, kDim}, {random, kDim}};
  const HeadLayout& head = spans[0].head;
  for (int visible : {1, 17, 32, 33, 255, 256}) {
    const Floats query = random.uniform(kDim, 2);
    Floats total = spans[0].attend(k, query, {kSpanTokens});
    k.merge(total.data(), spans[1].attend(k, query, {visible}).data(), head.padded_dim);

    double mixed[kDim] = {}, sum = 0;
    for (int t = 0; t < kSpanTokens + visible; ++t) {
      const Half* page = spans[t / kSpanTokens].pages[t % kSpanTokens / kPageTokens].data();
      const int slot = t % kPageTokens;
      double score = 0;
      for (int i = 0; i < kDim; ++i) score += query[i] * widen(page[i * kPageTokens + slot]);
      sum += std::exp(score);
      for (int i = 0; i < kDim; ++i) {
        const int at = head.values + (i / kPanel * kPageTokens + slot) * kPanel + i % kPanel;
        mixed[i] += std::exp(score) * widen(page[at]);
      }
    }
    for (int i = 0; i < kDim; ++i) {
      expect_near(total[i] / total[head.padded_dim + 1], mixed[i] / sum, 32 * kUlp, "attention");
    }
  }
}

}  // namespace

void compare_with_doubles() {
  Random random;
  check_elementary(portable(), random);
  check_activations(portable(), random);
  check_products(portable(), random);
  check_attention(portable(), random);
}

}  // namespace rorqual::check
