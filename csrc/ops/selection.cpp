// The indexer: it scores the entries that a token sees, and keeps the best. Ties go to the earlier.
#include <limits>

#include "ops/entries.h"
#include "ops/highest.h"
#include "ops/row_wise.h"

namespace rorqual::ops {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kGroupsAtOnce = 64;

// One token's work. Entries are scored in groups of kLanes.
struct Search {
  std::vector<ActivationBlock> queries;
  std::vector<int> groups;
  std::vector<float> scores, block_scores;
};

struct Select : Op {
  void schedule(const Pass& pass) override {
    if (pass.rows >= 2 * pass.threads) {
      return pass.step.add(pass.rows, [this, &pass](int row) {
        thread_local Search search;
        prepare(pass, row, search);
        score(pass, row, search, 0, 1);
        choose(pass, row, search);
      });
    }
    // A few tokens of a long context: all threads score for each.
    const auto searches = std::make_shared<std::vector<Search>>(pass.rows);
    pass.step.add(pass.rows,
                  [this, &pass, searches](int row) { prepare(pass, row, (*searches)[row]); });
    pass.step.add(pass.rows * pass.threads, [this, &pass, searches](int task) {
      score(pass, task % pass.rows, (*searches)[task % pass.rows], task / pass.rows, pass.threads);
    });
    pass.step.add(pass.rows,
                  [this, &pass, searches](int row) { choose(pass, row, (*searches)[row]); });
  }

  // Calls f(entry) for each visible entry of the pool that the search is confined to.
  template <class F>
  void for_pooled(int row, int count, F f) const {
    for (const float block : std::span(within->floats(row), within->width)) {
      if (!(0 <= block && block < divide_up(count, block_size))) break;
      for (int entry = int(block) * block_size;
           entry < std::min(count, (int(block) + 1) * block_size); ++entry)
        f(entry);
    }
  }

  void prepare(const Pass& pass, int row, Search& search) const {
    constexpr int8_t kDoubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    const int dim = entries.index_dim, count = visible(pass, entries, row);
    float* turned = scratch(queries->width);
    std::copy_n(queries->floats(row), queries->width, turned);
    for (int at = 0; at < queries->width; at += dim)
      turn_tail(turned + at, dim, angles->floats(row), angles->width);
    search.queries.resize(queries->width / kBlock);
    for (ActivationBlock& block : search.queries) {
      uint8_t codes[kBlock];
      block.scale = from_e8m0(round_for_index(turned, codes)) / 4;  // Both sides are doubled.
      block.offset = 0;
      for (int i = 0; i < kBlock; ++i) block.offset -= 128 * (block.values[i] = kDoubled[codes[i]]);
      turned += kBlock;
    }

    search.groups.clear();
    const auto add = [&](int entry) {
      if (search.groups.empty() || search.groups.back() < entry / kLanes)
        search.groups.push_back(entry / kLanes);
    };
    if (within) for_pooled(row, count, add);
    for (int entry = 0; !within && entry < count; entry += kLanes) add(entry);
    search.scores.assign(padded(search.groups.size() * kLanes), -kInfinity);
  }

  void score(const Pass& pass, int row, Search& search, size_t part, size_t parts) const {
    const IndexQuery query{search.queries.data(), weights->floats(row), weights->width,
                           entries.index_dim / kBlock};
    const int end = search.groups.size() * (part + 1) / parts;
    for (int first = search.groups.size() * part / parts; first < end; first += kGroupsAtOnce) {
      const IndexBlock* keys[kGroupsAtOnce];
      const int count = std::min(kGroupsAtOnce, end - first);
      for (int g = 0; g < count; ++g)
        keys[g] = keys_at(pass, entries, row, search.groups[first + g] * kLanes);
      pass.kernels.score_entries(query, keys, count, &search.scores[first * kLanes]);
    }
  }

  // Hides the entries that only share a group with those that count.
  void hide_others(int row, int count, Search& search) const {
    std::vector<float>& scores = search.scores;
    size_t next = std::min<size_t>(within ? 0 : count, scores.size()), g = 0;
    if (within) {
      for_pooled(row, count, [&](int entry) {
        while (search.groups[g] < entry / kLanes) ++g;
        for (const size_t at = g * kLanes + entry % kLanes; next <= at; ++next) {
          if (next < at) scores[next] = -kInfinity;
        }
      });
    }
    std::fill(scores.begin() + next, scores.end(), -kInfinity);
  }

  void choose(const Pass& pass, int row, Search& search) const {
    const int count = visible(pass, entries, row);
    hide_others(row, count, search);
    const auto entry = [&](int i) { return search.groups[i / kLanes] * kLanes + i % kLanes; };
    keep_highest(pass.kernels, search.scores.data(), search.scores.size(), out->width, entry,
                 out->floats(row));
    if (!pool) return;
    std::vector<float>& best = search.block_scores;
    best.assign(padded(divide_up(count, block_size)), -kInfinity);
    for (int block = 0, at = 0; at < count; ++block) {
      for (const int end = std::min(count, at + block_size); at < end; ++at)
        best[block] = std::max(best[block], search.scores[at]);
    }
    if (count) best[(count - 1) / block_size] = kInfinity;  // The newest block is always in.
    keep_highest(pass.kernels, best.data(), best.size(), pool->width, std::identity{},
                 pool->floats(row));
  }

  RowsRef out, queries, weights, angles, pool, within;
  Entries entries;
  int block_size;
};

}  // namespace

void select(Program& program, RowsRef out, RowsRef queries, RowsRef weights, RowsRef angles,
            Entries entries, RowsRef pool, RowsRef within, int block_size) {
  check_floats(program, {out, queries, weights, angles, pool, within});
  claim(program, entries);
  require(queries->width == int64_t(weights->width) * entries.index_dim && angles->width % 2 == 0 &&
              angles->width <= entries.index_dim && !(pool && within) && 0 < block_size &&
              block_size <= 1 << 16,
          "select: the shapes differ");
  const auto op = std::make_shared<Select>();
  op->out = out;
  op->queries = queries;
  op->weights = weights;
  op->angles = angles;
  op->pool = pool;
  op->within = within;
  op->entries = entries;
  op->block_size = block_size;
  program.append(op);
}

}  // namespace rorqual::ops
