// The gated delta net and Mamba-2. Both keep a matrix for each head, to which a token adds the
// outer product of its key and an update; kernels.h has the rule. A task is one head of one chunk.
#include <algorithm>
#include <cmath>

#include "ops/recurrent.h"
#include "ops/row_wise.h"

namespace rorqual::ops {
namespace {

constexpr int kMaxDim = 1024;
constexpr int kRing = 2 * kPageTokens;  // Staged tokens: one run, and any log around it.

// A logged token is its key, its update, and a line for its decay.
constexpr int logged_floats(int depth, int width) { return depth + width + kLanes; }

struct Recur : Op {
  // Fills in a token's key, query, value and strength.
  virtual void stage(const Kernels& kernels, int row, int head, float* key, float* query,
                     RecurrentToken& token) const = 0;
  // Writes a row's strengths, and then its steps, from which the decays follow.
  virtual void gate(const Kernels& kernels, int row, float* strengths, float* steps) const = 0;
  virtual void finish(const Kernels&, int /*row*/, int /*head*/, float* /*out*/) const {}

  // Takes the fields that follow from the others, and joins the program.
  static void append(Program& program, std::shared_ptr<Recur> op) {
    const int heads = op->log_rates.size();
    require(heads > 0 && op->out->width % heads == 0 && op->step_bias.size() == size_t(heads) &&
                op->key_heads > 0 && heads % op->key_heads == 0,
            "a recurrence's heads do not fit");
    op->heads = heads;
    op->value_dim = op->out->width / heads;
    op->bytes = recurrence_bytes(heads, op->key_dim, op->value_dim);
    require(op->x->width == 2 * op->key_heads * op->key_dim + op->out->width &&
                !op->out->has_blocks && op->out != op->x,
            "a recurrence's shapes differ");
    check_floats(program, {op->out, op->x, op->gates});
    program.claim_recurrent(op->offset, op->bytes.state + op->bytes.log);
    op->depth = padded(op->key_dim);
    op->width = padded(op->value_dim);
    op->log_rates.resize(padded(heads));
    op->step_bias.resize(padded(heads));
    op->factors.resize(size_t(program.limits.rows) * 2 * padded(heads));
    program.append(op);
  }

  void schedule(const Pass& pass) override {
    pass.for_rows([this, &pass](int row) {
      const int length = padded(heads);
      float *rates = scratch(length), *decays = strengths(row) + length;
      gate(pass.kernels, row, strengths(row), decays);
      pass.kernels.exponentiate(log_rates.data(), length, 0, 1, rates);
      pass.kernels.multiply_add(nullptr, decays, rates, length, decays);
      pass.kernels.exponentiate(decays, length, 0, -1, decays);
      std::fill(out->floats(row) + out->width, out->floats(row) + out->stride, 0.0f);
    });
    pass.step.add(pass.step.chunks.size() * heads, [this, &pass](int task) {
      run(pass, pass.step.chunks[task / heads], task % heads);
    });
  }

  float* strengths(int row) const { return &factors[size_t(row) * 2 * padded(heads)]; }

  // steps = softplus(raw + the bias).
  void soften(const Kernels& kernels, const float* raw, float* steps) const {
    copy_padded(raw, heads, steps);
    kernels.add_scaled(step_bias.data(), steps, 1, padded(heads), steps);
    kernels.apply(Function::kSoftplus, steps, padded(heads), steps);
  }

  void run(const Pass& pass, const Chunk& chunk, int head) const {
    const std::span<const int> rows = pass.step.rows_of(chunk);
    const int floats = depth * width, logged = logged_floats(depth, width);
    const auto in_block = [&](int block, size_t skip) {
      return reinterpret_cast<float*>((*pass.recurrent)[block] + offset + skip);
    };
    float* own = in_block(chunk.recurrent_block, 0) + size_t(head) * floats;
    float* log = in_block(chunk.recurrent_block, bytes.state) + head * kMostTentative * logged;
    // A staged token is a logged one, then its query and its output.
    const int staged = logged + depth + width;
    float* spare = scratch(floats + kRing * staged);
    const auto slot = [&](int position) { return spare + floats + position % kRing * staged; };

    int at = chunk.start - chunk.pending, done = chunk.start;
    for (int i = 0; i < chunk.pending; ++i) std::copy_n(log + i * logged, logged, slot(at + i));
    if (at == 0) std::fill_n(own, floats, 0.0f);
    const int settled = chunk.settled(), end = chunk.end();
    const int last = settled == end || chunk.snapshots.contains(end) ? end : end - 1;
    const float* state = own;
    do {  // Each run ends where the state may be wanted.
      const int stop =
          std::min(at < settled ? settled : last, (at / kPageTokens + 1) * kPageTokens);
      const int fresh_end = std::min(stop + 1, end);
      RecurrentToken tokens[kPageTokens + 1];
      for (int position = at; position <= stop; ++position) {
        float *key = slot(position), *decay = key + depth + width, *query = key + logged;
        RecurrentToken& token = tokens[position - at] = {key, nullptr, key + depth, query + depth};
        if (done <= position && position < fresh_end) {
          const int row = rows[position - chunk.start];
          stage(pass.kernels, row, head, key, query, token);
          token.query = query;
          token.overlap = pass.kernels.dot(key, query, depth);
          token.strength = strengths(row)[head];
          *decay = strengths(row)[padded(heads) + head];
        }
        token.decay = *decay;
      }
      float* to = stop <= settled ? own : spare;
      pass.kernels.recur({state, to, depth, width, tokens, stop - at + 1, delta});
      for (; done < fresh_end; ++done) {
        const int row = rows[done - chunk.start];
        finish(pass.kernels, row, head, tokens[done - at].out);
        std::copy_n(tokens[done - at].out, value_dim, out->floats(row) + head * value_dim);
      }
      if (const auto snapshot = chunk.snapshots.find(stop); snapshot != chunk.snapshots.end()) {
        std::copy_n(to, floats, in_block(snapshot->second, 0) + size_t(head) * floats);
      }
      state = to;
      at = stop;
    } while (at < last);
    for (int i = 0; i < chunk.tentative; ++i) {
      std::copy_n(slot(settled + i), logged, log + i * logged);
    }
  }

  static void copy_padded(const float* x, int count, float* out) {
    std::fill(std::copy_n(x, count, out), out + padded(count), 0.0f);
  }

  RowsRef out, x, gates;
  size_t offset;
  bool delta;
  int key_heads, key_dim;
  std::vector<float> log_rates, step_bias;

  int heads, value_dim;
  int depth, width;  // The padded sizes of a key and of a value.
  RecurrentBytes bytes;
  mutable std::vector<float> factors;  // For each row, its strengths and then its decays.
};

struct DeltaRule : Recur {
  void gate(const Kernels& kernels, int row, float* strengths, float* steps) const override {
    copy_padded(gates->floats(row), heads, strengths);
    kernels.apply(Function::kSigmoid, strengths, padded(heads), strengths);
    soften(kernels, gates->floats(row) + heads, steps);
  }

  void stage(const Kernels& kernels, int row, int head, float* key, float* query,
             RecurrentToken& token) const override {
    const float* first = x->floats(row) + head / (heads / key_heads) * key_dim;
    to_unit_length(kernels, first, 1 / std::sqrt(float(key_dim)), query);
    to_unit_length(kernels, first + key_heads * key_dim, 1, key);
    copy_padded(x->floats(row) + 2 * key_heads * key_dim + head * value_dim, value_dim,
                token.value);
  }

  void to_unit_length(const Kernels& kernels, const float* raw, float factor, float* out) const {
    copy_padded(raw, key_dim, out);
    const float length = std::sqrt(kernels.dot(out, out, depth) + 1e-6f);
    kernels.add_scaled(nullptr, out, factor / length, depth, out);
  }
};

struct SelectiveScan : Recur {
  void gate(const Kernels& kernels, int row, float* strengths, float* steps) const override {
    soften(kernels, gates->floats(row), steps);
    for (int h = 0; h < heads; ++h) {
      strengths[h] = steps[h] = std::clamp(steps[h], least_step, most_step);
    }
  }

  void stage(const Kernels&, int row, int head, float* key, float* query,
             RecurrentToken& token) const override {
    const float* first = x->floats(row) + out->width + head / (heads / key_heads) * key_dim;
    copy_padded(first, key_dim, key);
    copy_padded(first + key_heads * key_dim, key_dim, query);
    copy_padded(x->floats(row) + head * value_dim, value_dim, token.value);
  }

  void finish(const Kernels& kernels, int row, int head, float* out) const override {
    float value[kMaxDim];
    copy_padded(x->floats(row) + head * value_dim, value_dim, value);
    kernels.add_scaled(out, value, skip[head], width, out);
  }

  std::vector<float> skip;
  float least_step, most_step;
};

template <class Kind>
std::shared_ptr<Kind> make(RowsRef out, RowsRef x, RowsRef gates, size_t offset, int key_heads,
                           int key_dim, std::vector<float> log_rates,
                           std::vector<float> step_bias) {
  const auto op = std::make_shared<Kind>();
  op->out = out;
  op->x = x;
  op->gates = gates;
  op->offset = offset;
  op->delta = std::is_same_v<Kind, DeltaRule>;
  op->key_heads = key_heads;
  op->key_dim = key_dim;
  op->log_rates = std::move(log_rates);
  op->step_bias = std::move(step_bias);
  return op;
}

}  // namespace

RecurrentBytes recurrence_bytes(int heads, int key_dim, int value_dim) {
  require(0 < heads && heads <= 4096, "a recurrence's head count is out of range");
  require(0 < std::min(key_dim, value_dim) && std::max(key_dim, value_dim) <= kMaxDim,
          "a recurrence's head size must be at most 1024");
  const int depth = padded(key_dim), width = padded(value_dim);
  const size_t each = heads * sizeof(float);
  return {each * depth * width, each * kMostTentative * logged_floats(depth, width)};
}

void delta_rule(Program& program, RowsRef out, RowsRef qkv, RowsRef gates, size_t offset,
                int key_heads, int key_dim, std::vector<float> log_rates,
                std::vector<float> step_bias) {
  require(size_t(gates->width) == 2 * log_rates.size(), "delta_rule: the gates do not fit");
  Recur::append(program,
                make<DeltaRule>(out, qkv, gates, offset, key_heads, key_dim, log_rates, step_bias));
}

void selective_scan(Program& program, RowsRef out, RowsRef ubc, RowsRef steps, size_t offset,
                    int groups, int state_size, std::vector<float> log_rates,
                    std::vector<float> step_bias, std::vector<float> skip, float least_step,
                    float most_step) {
  require(size_t(steps->width) == log_rates.size() && skip.size() == log_rates.size() &&
              least_step <= most_step,
          "selective_scan: the steps do not fit");
  const auto op =
      make<SelectiveScan>(out, ubc, steps, offset, groups, state_size, log_rates, step_bias);
  op->skip = std::move(skip);
  op->least_step = least_step;
  op->most_step = most_step;
  Recur::append(program, op);
}

}  // namespace rorqual::ops
