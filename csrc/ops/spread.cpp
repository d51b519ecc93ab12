// Route, send each row to the ranks of its experts, compute what arrives, send the results back,
// and mix. Results travel one by one: a sum for each rank would depend on the placement.
#include "ops/spread.h"

#include <algorithm>
#include <cstring>

#include "ops/router.h"

namespace rorqual::ops {
namespace {

// What goes out to a rank is a header, its picks, and then each row that they name, once. What
// comes back is a row of floats for each pick.
struct Header {
  int layer, picks, rows;
};

struct Pick {
  int row, expert;
};

struct Parcel {
  Header& header;

  explicit Parcel(std::span<std::byte> box) : header(*reinterpret_cast<Header*>(box.data())) {}
  Pick* picks() const { return reinterpret_cast<Pick*>(&header + 1); }
  std::byte* rows() const { return reinterpret_cast<std::byte*>(picks() + header.picks); }
};

struct RowBytes {
  size_t floats, blocks;

  RowBytes(int width, bool has_floats, bool has_blocks)
      : floats(has_floats * padded(width) * sizeof(float)),
        blocks(has_blocks * padded(width) / kBlock * sizeof(ActivationBlock)) {}
  size_t parcel(size_t picks, size_t rows) const {
    return sizeof(Header) + picks * sizeof(Pick) + rows * (floats + blocks);
  }
};

bool on_one_rank(const std::vector<int>& copies) {
  return std::ranges::count(copies, copies[0]) == std::ssize(copies);
}

struct Buffers {
  RowsRef x, arrived, hidden, outputs;
};

class SpreadExperts : public Op {
 public:
  SpreadExperts(Router router, std::shared_ptr<Share> share, Buffers buffers, int tokens,
                Activation activation)
      : router_(router),
        share_(share),
        exchange_(*share->exchange),
        b_(buffers),
        tokens_(tokens),
        bytes_(b_.arrived->width, b_.arrived->has_floats, b_.arrived->has_blocks),
        activation_(activation),
        ranks_(exchange_.width()) {}

  bool serves_others() const override { return true; }

  void schedule(const Pass& pass) override {
    const std::shared_ptr<const Holding> holding = share_->holding();
    require(holding != nullptr, "the rank holds no experts yet");
    const int width = exchange_.width();
    pass.for_rows(
        [this, &pass](int row) { router_.route(pass.kernels, row, pass.step.embeddings[row]); });
    pass.step.add(1, [this, &pass, holding](int) { address(pass.rows, holding->holders); });
    pass.step.add(width, [this](int rank) { pack(rank); });
    pass.step.add(1, [this, holding](int) {
      send_out();
      sort(*holding);
    });
    pass.step.add(width, [this](int rank) { unpack(rank); });
    schedule_product(pass, Product(b_.hidden, b_.arrived, holding->gate_up, activation_), true);
    schedule_product(pass, Product(b_.outputs, b_.hidden, holding->down), false);
    pass.step.add(width * pass.threads, [this, &pass](int task) {
      reply(task / pass.threads, task % pass.threads, pass.threads);
    });
    pass.step.add(1, [this](int) { send_back(); });
    pass.for_rows([this, &pass](int row) { router_.mix(pass.kernels, row); });
  }

 private:
  struct Rank {
    std::vector<int> rows;  // Ours, which go there.
    std::vector<Pick> picks;
    int load = 0;            // Its picks so far, and those to come that can go nowhere else.
    int first_row = 0;       // Of its own, among those that arrived.
    std::vector<int> slots;  // For each of its picks, once all are sorted by expert.
  };

  Parcel from(int rank) const { return Parcel(exchange_.inboxes[Exchange::kOut][rank]); }
  size_t result_bytes() const { return b_.outputs->stride * sizeof(float); }

  // Of equals, they take turns, from one step to the next too.
  int least_loaded(const std::vector<int>& copies, int64_t turn) const {
    int best = copies[turn % copies.size()];
    for (const int rank : copies) best = ranks_[rank].load < ranks_[best].load ? rank : best;
    return best;
  }

  // Experts with copies fill the gaps that the others leave, which makes up for a placement that
  // was fitted on other text. Each rank evens out its own picks, so it needs no word from the rest.
  void address(int rows, const Holders& holders) {
    for (Rank& rank : ranks_) rank.rows.clear(), rank.picks.clear(), rank.load = 0;
    for (int row = 0; row < rows; ++row) {
      for (const Router::Choice& choice : router_.choices(row)) {
        const std::vector<int>& copies = holders[choice.expert];
        ranks_[copies[0]].load += on_one_rank(copies);
      }
    }
    for (int row = 0; row < rows; ++row) {
      for (Router::Choice& choice : router_.choices(row)) {
        std::atomic<int64_t>& chosen = share_->chosen[choice.expert];
        const int64_t turn = chosen.load(std::memory_order_relaxed);
        chosen.store(turn + 1, std::memory_order_relaxed);
        const std::vector<int>& copies = holders[choice.expert];
        const int to = least_loaded(copies, turn + exchange_.index);
        Rank& rank = ranks_[to];
        rank.load += !on_one_rank(copies);
        if (rank.rows.empty() || rank.rows.back() != row) rank.rows.push_back(row);
        const std::byte* results = exchange_.inboxes[Exchange::kBack][to].data();
        choice.output =
            reinterpret_cast<const float*>(results + rank.picks.size() * result_bytes());
        rank.picks.push_back({int(rank.rows.size()) - 1, choice.expert});
      }
    }
  }

  void pack(int to) const {
    const Rank& rank = ranks_[to];
    const Parcel parcel(exchange_.outboxes[Exchange::kOut][to]);
    parcel.header = {share_->layer, int(rank.picks.size()), int(rank.rows.size())};
    std::ranges::copy(rank.picks, parcel.picks());
    std::byte* next = parcel.rows();
    for (const int row : rank.rows) {
      if (bytes_.floats) std::memcpy(next, b_.x->floats(row), bytes_.floats);
      if (bytes_.blocks) std::memcpy(next + bytes_.floats, b_.x->blocks(row), bytes_.blocks);
      next += bytes_.floats + bytes_.blocks;
    }
  }

  void send_out() {
    Exchange::Lengths sent;
    for (const Rank& rank : ranks_)
      sent.push_back(bytes_.parcel(rank.picks.size(), rank.rows.size()));
    exchange_.swap(Exchange::kOut, sent, {});
  }

  // Also checks every number that came from another rank.
  void sort(const Holding& holding) {
    const auto within = [](int value, int end) { return 0 <= value && value < end; };
    std::vector<int> loads(holding.down->experts), starts;
    int rows = 0, picks = 0;
    for (int r = 0; r < exchange_.width(); ++r) {
      const Parcel parcel = from(r);
      const Header header = parcel.header;
      require(header.layer == share_->layer && within(header.rows, tokens_ + 1) &&
                  within(header.picks, header.rows * router_.top_k + 1),
              "the ranks are out of step");
      for (const auto [row, expert] : std::span(parcel.picks(), header.picks)) {
        require(within(row, header.rows) && within(expert, router_.experts()) &&
                    holding.slots[expert] >= 0,
                "the ranks disagree on where an expert is");
        ++loads[holding.slots[expert]];
      }
      ranks_[r].first_row = rows;
      ranks_[r].slots.resize(header.picks);
      rows += header.rows;
      picks += header.picks;
    }
    lay_out_groups(loads, starts, groups_);
    sources_.resize(picks);
    for (int r = 0; r < exchange_.width(); ++r) {
      const Pick* pick = from(r).picks();
      for (int& slot : ranks_[r].slots) {
        slot = starts[holding.slots[pick->expert]]++;
        sources_[slot] = ranks_[r].first_row + pick++->row;
      }
    }
    share_->served += picks;
    for (std::atomic<int>& claimed : claimed_) claimed = 0;
  }

  void unpack(int rank) const {
    const Parcel parcel = from(rank);
    const std::byte* next = parcel.rows();
    for (int row = ranks_[rank].first_row, left = parcel.header.rows; left > 0; --left, ++row) {
      if (bytes_.floats) std::memcpy(b_.arrived->floats(row), next, bytes_.floats);
      if (bytes_.blocks) std::memcpy(b_.arrived->blocks(row), next + bytes_.floats, bytes_.blocks);
      next += bytes_.floats + bytes_.blocks;
    }
  }

  // How much will arrive is not known yet. So each thread has one task, which claims parts of
  // groups while there are any. The parts are small enough for the threads to end together.
  void schedule_product(const Pass& pass, Product product, bool first) {
    constexpr int kPartsPerThread = 8;
    pass.step.add(pass.threads, [this, &pass, product, first](int) {
      const int groups = groups_.size();
      if (groups == 0) return;
      const Product::Cut cut =
          product.cut(divide_up(groups, kPartsPerThread), sources_.size() / groups, pass);
      for (int part; (part = claimed_[first]++) < groups * cut.parts;) {
        for (int i = 0; i < cut.tasks_per_part; ++i) {
          product.run(pass.kernels, groups_[part / cut.parts], cut,
                      part % cut.parts * cut.tasks_per_part + i, first ? sources_.data() : nullptr);
        }
      }
    });
  }

  void reply(int to, size_t part, size_t parts) const {
    const std::vector<int>& slots = ranks_[to].slots;
    std::byte* results = exchange_.outboxes[Exchange::kBack][to].data();
    for (size_t i = slots.size() * part / parts; i < slots.size() * (part + 1) / parts; ++i) {
      std::memcpy(results + i * result_bytes(), b_.outputs->floats(slots[i]), result_bytes());
    }
  }

  void send_back() {
    Exchange::Lengths sent, expected;
    for (const Rank& rank : ranks_) {
      sent.push_back(rank.slots.size() * result_bytes());
      expected.push_back(rank.picks.size() * result_bytes());
    }
    exchange_.swap(Exchange::kBack, sent, expected);
  }

  Router router_;
  const std::shared_ptr<Share> share_;
  Exchange& exchange_;
  const Buffers b_;
  const int tokens_;  // The most that any rank has.
  const RowBytes bytes_;
  const Activation activation_;
  std::vector<Rank> ranks_;
  std::vector<int> sources_;  // The row in `arrived`, by slot.
  std::vector<Group> groups_;
  std::atomic<int> claimed_[2];  // For each product.
};

}  // namespace

std::array<size_t, 2> box_bytes(int tokens, int top_k, int width, bool floats, bool blocks) {
  const size_t picks = size_t(tokens) * top_k;
  return {RowBytes(width, floats, blocks).parcel(picks, tokens),
          picks * padded(width) * sizeof(float)};
}

void spread_experts(Program& program, std::shared_ptr<Share> share, RowsRef arrived, RowsRef out,
                    RowsRef x, RowsRef router_logits, MatrixRef gate_up, MatrixRef down, int top_k,
                    RowsRef hidden, RowsRef outputs, float scale, RowsRef residual, Routing routing,
                    Activation activation) {
  const Router router(program, out, router_logits, *gate_up, *down, top_k, scale, residual,
                      routing);
  const Exchange& exchange = *share->exchange;
  require(outputs->has_floats && outputs->width == out->width && x->width == out->width &&
              arrived->width == x->width && arrived->has_floats <= x->has_floats &&
              arrived->has_blocks <= x->has_blocks && gate_up->accepts(*arrived) &&
              down->accepts(*hidden) && int(share->chosen.size()) == router.experts(),
          "spread_experts: the shapes differ");
  program.check_capacity(*x);
  program.check_capacity(*arrived, exchange.width());
  program.check_capacity(*hidden, exchange.width() * top_k);
  program.check_capacity(*outputs, exchange.width() * top_k);
  const int tokens = program.reads_only ? program.limits.reads : program.limits.rows;
  const auto needed = box_bytes(tokens, top_k, x->width, arrived->has_floats, arrived->has_blocks);
  for (const Exchange::Leg leg : {Exchange::kOut, Exchange::kBack}) {
    require(exchange.box_bytes(leg) >= needed[leg], "spread_experts: the boxes are too small");
  }
  const Buffers buffers{x, arrived, hidden, outputs};
  program.append(std::make_shared<SpreadExperts>(router, share, buffers, tokens, activation));
}

}  // namespace rorqual::ops
