// From one row of logits to a token and its log-probabilities.
#include <algorithm>
#include <bit>
#include <limits>

#include "ops/ops.h"
#include "ops/sample.h"

namespace rorqual::ops {
namespace {

constexpr float kColdest = 1e-6f;  // Lower temperatures are greedy.

uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

uint64_t noise_key(const Sampling& sampling, uint32_t position) {
  return mix(mix(sampling.seed + 0x9e3779b97f4a7c15) ^
             (uint64_t(sampling.choice) << 32 | position));
}

// The highest floor in [0, 1] that still satisfies `enough`. Positive floats sort as their bits.
template <class Enough>
float highest_floor(Enough enough) {
  uint32_t low = 0, high = std::bit_cast<uint32_t>(1.0f);
  while (low < high) {
    const uint32_t middle = (low + high + 1) / 2;
    if (enough(std::bit_cast<float>(middle))) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return std::bit_cast<float>(low);
}

// Writes the logits of the tokens that the tally or `recent`, which follows it, holds.
void penalise(const LogitsRequest& read, std::span<const int> recent, const float* logits,
              float* out) {
  const Sampling& s = read.sampling;
  const Tally& tally = *read.tally;
  const auto write = [&](int token, int uses) {
    float logit = logits[token];
    logit = logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
    out[token] = uses ? logit - (s.presence_penalty + s.frequency_penalty * float(uses)) : logit;
  };
  for (const auto& [token, uses] : tally.entries()) write(token, uses);
  const int in_prompt = std::clamp<int>(read.prompt_length - tally.length(), 0, recent.size());
  for (const int token : recent) {
    write(token, tally.uses(token) + std::ranges::count(recent.subspan(in_prompt), token));
  }
}

// The highest logits in falling order, the lowest id among equals.
std::vector<std::pair<int, float>> highest(const float* logits, int vocab_size, size_t count) {
  std::vector<std::pair<int, float>> top;
  for (int id = 0; id < vocab_size && count > 0; ++id) {
    if (top.size() == count) {
      if (!(logits[id] > top.back().second)) continue;
      top.pop_back();
    }
    const auto lower = [&](const auto& entry) { return logits[id] > entry.second; };
    top.emplace(std::find_if(top.begin(), top.end(), lower), id, logits[id]);
  }
  return top;
}

}  // namespace

void forbid(const Mask& mask, float* logits) {
  constexpr float kNever = -std::numeric_limits<float>::infinity();
  for (const uint8_t bits : mask) {
    if (bits == 0) {  // Most bytes are this or 0xff.
      std::fill_n(logits, 8, kNever);
    } else if (bits != 0xff) {
      for (int i = 0; i < 8; ++i) logits[i] = bits >> i & 1 ? logits[i] : kNever;
    }
    logits += 8;
  }
}

int choose(const Kernels& k, const LogitsRequest& read, const Mask& mask,
           std::span<const int> recent, int position, const float* logits, int length,
           float* room) {
  const Sampling& s = read.sampling;
  const bool penalises = s.repetition_penalty != 1 || s.presence_penalty || s.frequency_penalty;
  if (penalises || !s.logit_bias.empty() || !mask.empty()) {
    std::copy_n(logits, length, room);
    if (penalises) penalise(read, recent, logits, room);
    for (const auto& [id, bias] : s.logit_bias) room[id] += bias;
    forbid(mask, room);
    logits = room;
  }
  const int best = k.argmax(logits, length);
  if (!(s.temperature >= kColdest)) return best;

  // The best token has weight 1, and every filter is a floor under the weights. Ties are kept.
  float* weights = room;
  k.exponentiate(logits, length, logits[best], 1 / s.temperature, weights);
  float floor = 0;
  if (0 < s.top_k && s.top_k < length) {
    floor = highest_floor([&](float f) { return k.count_from(weights, length, f) >= s.top_k; });
  }
  if (s.top_p < 1) {
    const float goal = s.top_p * k.sum_from(weights, length, floor);
    floor = std::max(
        floor, highest_floor([&](float f) { return k.sum_from(weights, length, f) >= goal; }));
  }
  return k.draw(weights, length, std::max(floor, s.min_p), noise_key(s, position));
}

namespace {

class Sample : public Op {
 public:
  explicit Sample(RowsRef logits) : logits_(logits) {}

  void schedule(const Pass& pass) override {
    pass.step.add(pass.rows, [this, &pass](int row) { run(pass.kernels, pass.step, row); });
  }

 private:
  void run(const Kernels& k, Step& step, int row) const {
    const LogitsRequest& read = step.reads[row];
    Result& result = (*step.results)[row];
    const int vocab_size = logits_->width, length = logits_->stride;
    float* logits = logits_->floats(row);
    float* room = scratch(length);
    std::fill(logits + vocab_size, logits + length, -std::numeric_limits<float>::infinity());

    const Mask none;
    const Mask& mask = read.masked ? step.mask(row, vocab_size) : none;
    result.token = read.token ? *read.token
                              : choose(k, read, mask, step.tokens_up_to(row, read.drafts),
                                       step.positions[row] + 1, logits, length, room);
    result.token = std::min(result.token, vocab_size - 1);  // NaN logits may pick the padding.
    if (read.keep_logits) result.logits.assign(logits, logits + vocab_size);
    if (read.logprobs) {
      const float peak = logits[k.argmax(logits, length)];
      const float log_total = k.log(k.exponentiate(logits, length, peak, 1, room));
      result.logprob = logits[result.token] - peak - log_total;
      result.top = highest(logits, vocab_size, *read.logprobs);
      for (auto& [id, value] : result.top) value = value - peak - log_total;
    }
  }

  const RowsRef logits_;
};

class HandOut : public Op {
 public:
  explicit HandOut(RowsRef x) : x_(x) {}

  void schedule(const Pass& pass) override {
    pass.for_rows([this, &pass](int row) {
      (*pass.step.results)[row].logits.assign(x_->floats(row), x_->floats(row) + x_->width);
    });
  }

 private:
  const RowsRef x_;
};

}  // namespace

void hand_out(Program& program, RowsRef x) {
  require(program.reads_only && x->has_floats, "hand_out: the rows do not fit");
  program.check_capacity(*x);
  program.append(std::make_shared<HandOut>(x));
}

void sample(Program& program, RowsRef logits) {
  require(program.reads_only && logits->has_floats && logits->width == program.limits.vocab_size,
          "sample: the logits do not fit");
  program.check_capacity(*logits);
  program.append(std::make_shared<Sample>(logits));
}

}  // namespace rorqual::ops
