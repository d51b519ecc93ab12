// A small model through the whole runtime. No width is a multiple of a vector.
#include <algorithm>
#include <cstring>

#include "ops/ops.h"
#include "ops/sparse.h"
#include "tests/check.h"

namespace rorqual::check {
namespace {

constexpr int kVocab = 101, kWidth = 45, kHidden = 37, kExperts = 6, kTopK = 2, kMatrices = 29;
constexpr int kLong = 2 * kSpanTokens + 14, kShort = 41, kGenerated = 6, kWindow = 70;
constexpr Limits kLimits = {kLong + kShort, 32, kVocab};

// Puts `value` into some weights of one matrix, or into some scales if it is q8.
struct Damage {
  int matrix = -1;
  float value = 0;
};

void spoil(Bytes& data, Format format, float value, Random& random) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const Half half = {uint16_t((bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff))};
  const auto any = [&]<class T>(T) -> T& {
    return reinterpret_cast<T*>(data.data())[random.below(data.size() / sizeof(T))];
  };
  for (int i = 0; i < 20; ++i) {
    if (format == Format::kF32) any(value) = value;
    if (format == Format::kF16) any(half) = half;
    if (format == Format::kBF16) any(BFloat{}).bits = bits >> 16;
    if (format == Format::kQ8) any(ScaledBlock<8>{}).scales[i] = half;
  }
  if (is_bounded(format)) std::memcpy(&data.end()[-4], &value, 4);  // The last row's scale.
}

// Every kind of attention and of routing, with weights in every format.
Program build(Damage damage = {}) {
  using enum Format;
  using enum ops::Routing::Scores;
  Program program(kLimits);
  Random random;
  int matrices = 0;
  const auto rows = [&](int width, int copies = 1) {
    return std::make_shared<Rows>(kLimits.rows * copies, width, true, true);
  };
  const auto matrix = [&](Format format, int outputs, int inputs, bool gated, int experts = 1) {
    const int panels = padded(outputs) / kPanel * (1 + gated), depth = padded(inputs);
    Floats weights = random.uniform(experts * panels * depth * kPanel, 0.3f);
    Floats bias = random.uniform(experts * panels * kPanel, 0.1f);
    const auto is_padding = [&](int panel, int lane) {
      return (panel * kPanel + lane) % padded(outputs) >= outputs;
    };
    for (int i = 0; i < int(weights.size()); ++i) {
      if (i / kPanel % depth >= inputs || is_padding(i / kPanel / depth, i % kPanel)) {
        weights[i] = 0;
      }
    }
    for (int i = 0; i < int(bias.size()); ++i) bias[i] *= !is_padding(i / kPanel, i % kPanel);
    const auto data = std::make_shared<Bytes>();
    for (auto panel = weights.begin(); panel < weights.end(); panel += depth * kPanel) {
      const Bytes packed = pack(format, {panel, panel + depth * kPanel});
      data->insert(data->end(), packed.begin(), packed.end());
    }
    if (matrices++ == damage.matrix) spoil(*data, format, damage.value, random);
    return std::make_shared<Matrix>(std::shared_ptr<const std::byte>(data, data->data()),
                                    data->size(), std::vector(panels, format), experts, outputs,
                                    inputs, gated, bias);
  };
  const auto linear = [&](RowsRef x, Format format, int outputs, RowsRef residual = nullptr,
                          bool gated = false) {
    const RowsRef out = rows(outputs);
    ops::linear(program, out, x, matrix(format, outputs, x->width, gated), 0.9f, residual);
    return out;
  };
  const auto norm = [&](RowsRef x) {
    const RowsRef out = rows(kWidth);
    ops::rms_norm(program, out, x, random.uniform(kWidth, 2), 1e-5f);
    return out;
  };
  const auto head_norm = [&](int dim) { return ops::RmsNorm{random.uniform(dim, 2), 1e-5f}; };
  const auto attend = [&](RowsRef x, Format format, int heads, int kv_heads, int dim, KvFormat kv,
                          int window = 0) {
    const RowsRef angles = rows(dim), mixed = rows(heads * dim);
    const RowsRef qkv = linear(norm(x), format, (heads + 2 * kv_heads) * dim);
    ops::rotary(program, angles, random.uniform(dim / 2), 1.1f);
    const ops::RmsNorm of_heads = head_norm(dim);
    ops::attend(program, mixed, qkv, angles, heads, kv_heads, dim, 0.3f, kv,
                {window, program.page_bytes}, of_heads, of_heads, random.uniform(heads));
    return linear(mixed, format, kWidth, x);
  };

  RowsRef x = rows(kWidth);
  ops::embed(program, x, matrix(kQ8, kVocab, kWidth, false), 3);
  x = attend(x, kBF16, 4, 2, 10, KvFormat::kF16);
  x = linear(linear(norm(x), kF16, kHidden, nullptr, true), kQ8Bounded, kWidth, x);
  x = attend(x, kQ8, 1, 1, 34, KvFormat::kQ8);
  x = attend(x, kQ8, 2, 2, 32, KvFormat::kK16V8, kWindow);

  const RowsRef stacked = rows(2 * kBlock), angles = rows(6), mixed = rows(2 * kBlock);
  const RowsRef shares = linear(x, kQ8, 2 * kBlock), turning = linear(x, kF16, 2 * 6);
  const RowsRef kv = linear(x, kF32, kBlock + 6);
  ops::linear(program, stacked, shares, matrix(kQ8, kBlock, kBlock, false, 2), 1, nullptr, kGelu);
  ops::rotary(program, angles, random.uniform(3), 1);
  ops::attend_latent(program, mixed, stacked, turning, kv, angles, 2, 0.3f, KvFormat::kK16V8,
                     {0, program.page_bytes}, head_norm(kBlock), true);
  x = linear(mixed, kQ8, kWidth, x);

  {  // Two streams around sparse attention, over pairs that are chosen from a pool.
    const auto window = [&](int size) {
      return Slice{size, (program.window_page_bytes + 63) / 64 * 64};
    };
    const RowsRef streams = linear(norm(x), kF32, 2 * kBlock), weights = rows(8), y = rows(kBlock);
    // Apart, since machines differ in the order of arguments, and both draw numbers.
    const RowsRef raw = linear(streams, kF32, 8);
    ops::weigh_streams(program, weights, streams, raw, random.uniform(8), {1, 1, 1}, 3, 1e-6f,
                       1e-6f);
    ops::merge_streams(program, y, streams, weights, {});
    const ops::Entries entries{{0, program.page_bytes}, 2, kBlock, kBlock};
    const RowsRef pooled = rows(kBlock), turns = rows(8), pool = rows(5), chosen = rows(7);
    ops::rotary(program, turns, random.uniform(4), 1, 2);
    ops::compress(program, pooled, linear(y, kF32, 2 * kBlock), window(2));
    ops::cache_entries(program, pooled, linear(pooled, kF32, kBlock), turns, entries);
    const RowsRef queries = linear(y, kF32, 3 * kBlock), shares = linear(y, kF32, 3);
    ops::select(program, chosen, queries, shares, turns, entries, pool, nullptr, 6);
    ops::select(program, chosen, queries, shares, turns, entries, nullptr, pool, 6);
    const RowsRef seen = rows(3 * kBlock), updated = rows(2 * kBlock);
    ops::attend_sparse(program, seen, queries, y, turns, window(21), 0.2f, random.uniform(3),
                       entries, chosen);
    ops::update_streams(program, updated, streams, linear(seen, kF32, kBlock), weights);
    x = linear(updated, kF32, kWidth, x);
  }

  const MatrixRef gate_up = matrix(kQ8, kHidden, kWidth, true, kExperts);
  const MatrixRef down = matrix(kBF16, kWidth, kHidden, false, kExperts);
  for (const auto& routing : {ops::Routing{},
                              {kSoftmax, false},
                              {kSigmoid, true, random.uniform(kExperts), 3, 2},
                              {kRootOfSoftplus, true, random.uniform(kExperts)}}) {
    const RowsRef normed = norm(x), router = linear(normed, kF32, kExperts), out = rows(kWidth);
    ops::mix_experts(program, out, normed, router, gate_up, down, kTopK, rows(kHidden, kTopK),
                     rows(kWidth, kTopK), 0.8f, x, routing, kClamped);
    x = out;
  }
  program.reads_only = true;
  ops::sample(program, linear(norm(x), kF32, kVocab));
  expect(matrices == kMatrices, "kMatrices counts the matrices");
  return program;
}

LogitsRequest read_at(int row, int position, uint64_t seed) {
  const Sampling kinds[] = {{0, 0, 1, 0, 1, 0, 0, {}, 0, 0},
                            {1.5f, 0, 1, 0, 1, 0, 0, {}, seed, 0},
                            {2, 20, 0.9f, 0.01f, 1.3f, 0.2f, 0.1f, {{kVocab - 1, 2}}, seed, 1}};
  return {row, std::nullopt, kinds[position % 3], {3, 5, 5, kVocab - 1}, 2, 4, true};
}

struct Schedule {
  int threads, chunk;
};

// Two prompts, the shorter joining late so that they end together, and then their continuations.
// All steps are launched before any is awaited.
Trace generate(const Program& program, const std::string& isa, Schedule schedule,
               int length = kLong, uint64_t seed = 7) {
  constexpr int kPagesEach = divide_up(kLong + kGenerated, kPageTokens);
  struct Sequence {
    int joins;
    std::vector<int> pages = {};
    int last_read = 0;
    std::vector<const Result*> results = {};
  } sequences[] = {{0}, {length - length * kShort / kLong}};
  for (int page = 2 * kPagesEach; page-- > 0;) sequences[page % 2].pages.push_back(page);

  const auto machine = std::make_shared<Machine>(isa, schedule.threads);
  machine->interleaves = schedule.threads == 3;
  const auto pool = [](size_t bytes) {
    return std::make_shared<Pages>(2 * kPagesEach + 1, (bytes + 63) / 64 * 64);
  };
  Runner runner(program, machine, pool(program.page_bytes), pool(program.window_page_bytes));
  std::vector<std::shared_ptr<Step>> steps;
  for (int begin = 0, end; begin < length + kGenerated; begin = end) {
    end = begin < length ? std::min(begin + schedule.chunk, length) : begin + 1;
    std::vector<Chunk> chunks;
    std::vector<LogitsRequest> reads;
    std::vector<Sequence*> readers;
    Copies copies;
    if (begin == length && schedule.threads > 1) {  // Moving a page must change nothing.
      copies.emplace_back(std::exchange(sequences[0].pages[0], 2 * kPagesEach), 2 * kPagesEach);
    }
    int row = 0;
    for (Sequence& s : sequences) {
      if (end <= s.joins) continue;
      chunks.push_back({{}, std::max(begin - s.joins, 0), s.pages, s.pages});
      for (int time = std::max(begin, s.joins); time < end; ++time, ++row) {
        const int position = time - s.joins;
        chunks.back().tokens.push_back(time < length ? time * (time + 7) % kVocab : ~s.last_read);
        if (position % 32 != 0 && time < length - 1) continue;
        s.last_read = reads.size();
        reads.push_back(read_at(row, position, seed));
        readers.push_back(&s);
      }
    }
    steps.push_back(runner.launch({chunks, reads, copies, copies}));
    const Result* result = steps.back()->results->data();
    for (Sequence* reader : readers) reader->results.push_back(result++);
  }
  for (const auto& step : steps) step->wait();

  Trace trace;
  const auto add_token = [&](int token, float logprob) {
    expect(0 <= token && token < kVocab, "a token is in the vocabulary");
    trace.add(token);
    trace.add(logprob);
  };
  for (const Sequence& s : sequences) {
    for (const Result* result : s.results) {
      add_token(result->token, result->logprob.value());
      for (const auto& [token, logprob] : result->top) add_token(token, logprob);
      trace.add(result->logits);
    }
  }
  return trace;
}

Trace attend_both_ways(const std::string& isa, int threads, int rows) {
  constexpr int kHeads = 2, kDim = 32;
  Program program({rows, 1, 1});
  const auto qkv = std::make_shared<Rows>(rows, 3 * kHeads * kDim, true, false);
  const auto out = std::make_shared<Rows>(rows, kHeads * kDim, true, true);
  ops::input_embeddings(program, qkv, nullptr);
  ops::attend(program, out, qkv, nullptr, kHeads, kHeads, kDim, 0.1f, KvFormat::kK16V8, {}, {}, {},
              {}, {}, nullptr);
  ops::emit(program, out);

  Random random;
  Chunk chunk{.tokens = std::vector<int>(rows), .start = 0, .pages = {}, .bidirectional = true};
  for (int row = 0; row < rows; ++row) chunk.embeddings[row] = random.uniform(qkv->width, 3);
  for (int page = 0; page * kPageTokens < rows; ++page) chunk.pages.push_back(page);
  const auto pages = std::make_shared<Pages>(chunk.pages.size(), program.page_bytes);
  Runner runner(program, std::make_shared<Machine>(isa, threads), pages, pages);
  const auto step = runner.launch({{chunk}, {}});
  step->wait();
  Trace trace;
  trace.add(step->emitted);
  return trace;
}

}  // namespace

void compare_programs() {
  compare_recurrent();
  for (int rows : {1, 33, kSpanTokens + 35}) {
    const Trace expected = attend_both_ways("portable", 1, rows);
    publish(expected);
    for (const std::string& isa : available_isas()) {
      expect_same(attend_both_ways(isa, 3, rows), expected, "bidirectional attention on " + isa);
    }
  }
  const Program program = build();
  const Trace expected = generate(program, "portable", {1, kLong});
  publish(expected);
  expect(!std::count(expected.words.begin(), expected.words.end(), std::bit_cast<uint32_t>(kNan)),
         "sound weights give no NaN");
  for (const std::string& isa : available_isas()) {
    if (isa == "portable") continue;
    expect_same(generate(program, isa, {3, 100}), expected, "model on " + isa);
  }
}

void compare_schedules() {
  const Program program = build();
  const std::string isa = available_isas().front();
  const Trace expected = generate(program, isa, {1, kLong});
  for (Schedule schedule : {Schedule{1, 1}, {3, 7}, {7, 37}, {7, 255}, {64, 300}}) {
    expect_same(generate(program, isa, schedule), expected,
                std::to_string(schedule.threads) + " threads, in chunks of " +
                    std::to_string(schedule.chunk));
  }
}

// Results may be anything, but tokens stay in range and a sanitizer must find nothing.
void survive_bad_weights() {
  uint64_t seed = 0;  // Only some draws from NaN logits land in the padding.
  for (int matrix = 0; matrix < kMatrices; ++matrix) {
    for (float value : {kNan, kInfinity, -kInfinity}) {
      const Program program = build({matrix, value});
      for (const std::string& isa : available_isas()) generate(program, isa, {3, 14}, 14, ++seed);
    }
  }
}

}  // namespace rorqual::check
