// The Python boundary. It converts values; the classes behind it check them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "gil.h"
#include "isa/detect.h"
#include "ops/ops.h"
#include "ops/recurrent.h"
#include "ops/sparse.h"
#include "runtime/packing.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace rorqual;

void bind_group(nb::module_& m, nb::class_<Program>& program);

namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using MutableBytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

Sampling to_sampling(nb::handle s) {
  return {field<float>(s, "temperature"),
          field<int64_t>(s, "top_k"),
          field<float>(s, "top_p"),
          field<float>(s, "min_p"),
          field<float>(s, "repetition_penalty"),
          field<float>(s, "presence_penalty"),
          field<float>(s, "frequency_penalty"),
          field<std::map<int, float>>(s, "logit_bias"),
          nb::cast<uint64_t>(s.attr("seed") & nb::int_(UINT64_MAX)),
          field<uint32_t>(s, "choice")};
}

Chunk to_chunk(nb::handle c) {
  std::map<int, std::vector<float>> embeddings;
  for (const auto& [index, row] : field<std::map<int, Floats>>(c, "embeddings")) {
    embeddings[index].assign(row.data(), row.data() + row.size());
  }
  return {field<std::vector<int>>(c, "tokens"),
          field<int>(c, "start"),
          field<std::vector<int>>(c, "pages"),
          field<std::vector<int>>(c, "window_pages"),
          std::move(embeddings),
          field<int>(c, "attention_start"),
          field<int>(c, "kept"),
          field<bool>(c, "bidirectional"),
          field<int>(c, "decoder_start"),
          field<std::vector<int>>(c, "before"),
          field<int>(c, "recurrent_block"),
          field<int>(c, "pending"),
          field<int>(c, "tentative"),
          field<std::map<int, int>>(c, "snapshots"),
          field<std::vector<std::array<int, kRopeAxes>>>(c, "rope_positions"),
          field<std::vector<std::pair<int, int>>>(c, "image_spans")};
}

// The tallies that a step's reads use, by the read's index, each with the tokens that it lacks.
using Tallies = std::map<int, std::pair<std::shared_ptr<Tally>, std::vector<int>>>;

LogitsRequest to_read(nb::handle r, Tallies::node_type counted) {
  LogitsRequest read{field<int>(r, "row"),
                     field<std::optional<int>>(r, "token"),
                     to_sampling(r.attr("sampling")),
                     {},
                     field<int>(r, "prompt_length"),
                     field<std::optional<int>>(r, "logprobs"),
                     field<bool>(r, "keep_logits"),
                     field<bool>(r, "masked"),
                     field<int>(r, "drafts")};
  if (counted) {
    std::tie(read.tally, read.history) = std::move(counted.mapped());
  } else {
    read.history = field<std::vector<int>>(r, "history");
  }
  return read;
}

Order to_order(nb::handle step, Tallies tallies = {}) {
  std::vector<Chunk> chunks;
  for (nb::handle c : step.attr("chunks")) chunks.push_back(to_chunk(c));
  std::vector<LogitsRequest> reads;
  for (nb::handle r : step.attr("logits_requests")) {
    reads.push_back(to_read(r, tallies.extract(reads.size())));
  }
  Order order{std::move(chunks), std::move(reads), field<Copies>(step, "copies"),
              field<Copies>(step, "window_copies"), field<Copies>(step, "recurrent_copies")};
  for (const Floats& value : field<std::vector<Floats>>(step, "received")) {
    order.received.emplace_back(value.data(), value.data() + value.size());
  }
  return order;
}

std::shared_ptr<Step> launch(Runner& runner, nb::handle step, Tallies tallies) {
  return runner.launch(to_order(step, std::move(tallies)));
}

void allow(Step& step, const std::vector<nb::bytes>& given) {
  std::vector<Mask> masks;
  for (const nb::bytes& mask : given) masks.emplace_back(mask.c_str(), mask.c_str() + mask.size());
  step.allow(std::move(masks));
}

nb::tuple wait_for(Step& step) {
  step.allow({});  // None can come now.
  double seconds;
  {
    WithoutGil released;
    seconds = step.wait();
  }
  nb::list results;
  for (const Result& r : *step.results) {
    nb::object logits = nb::none();
    if (!r.logits.empty()) logits = nb::bytes(r.logits.data(), r.logits.size() * sizeof(float));
    results.append(nb::make_tuple(r.token, r.logprob, nb::tuple(nb::cast(r.top)), logits));
  }
  return nb::make_tuple(results, seconds);
}

std::vector<double> profile(Step& step) {
  step.allow({});
  WithoutGil released;
  step.wait();
  std::vector<double> seconds;
  for (size_t op = 0; op + 1 < step.op_phases.size(); ++op) {
    seconds.push_back(step.seconds_in(step.op_phases[op], step.op_phases[op + 1]));
  }
  return seconds;
}

nb::list emitted(const Step& step) {
  nb::list all;
  for (const auto& floats : step.emitted) {
    all.append(nb::bytearray(floats.data(), floats.size() * sizeof(float)));
  }
  return all;
}

nb::list run_in_slices(Runner& runner, nb::handle given, double seconds) {
  Order order = to_order(given);
  std::shared_ptr<Step> step;
  {
    WithoutGil released;
    step = runner.run_in_slices(std::move(order), seconds);
  }
  return emitted(*step);
}

nb::ndarray<nb::numpy, uint8_t> view_pages(const Pages& pages) {
  return {pages[0], {size_t(pages.count), pages.bytes}};
}

void quantize_panels(const std::string& isa, Format format, Bytes panels, int inputs, Format wanted,
                     MutableBytes out) {
  const Kernels& kernels = kernels_for(isa);
  const size_t from = Matrix::panel_bytes(format, inputs);
  const size_t to = Matrix::panel_bytes(wanted, inputs);
  const size_t count = panels.size() / from;
  require(wanted == Format::kQ8 || wanted == Format::kQ8Bounded || wanted == Format::kQ6 ||
              wanted == Format::kQ4Bounded,
          "there is no quantiser for this format");
  require(format < Format::kFp8 && panels.size() == count * from && out.size() == count * to,
          "the panels do not fit their shape");
  require((uintptr_t(panels.data()) | uintptr_t(out.data())) % alignof(float) == 0,
          "the panels are misaligned");
  WithoutGil released;
  for (size_t p = 0; p < count; ++p) {
    quantize_panel(kernels, format, panels.data() + p * from, padded(inputs), wanted,
                   out.data() + p * to);
  }
}

void pack_blocks(const std::string& name, Bytes rows, int inputs, MutableBytes out) {
  const BlockType& type = block_type(name);
  const size_t to = Matrix::panel_bytes(type.format, inputs), count = out.size() / to;
  const size_t from = size_t(inputs / type.weights) * type.bytes * kPanel;
  require(inputs % type.weights == 0 && rows.size() == count * from && out.size() == count * to,
          "the panels do not fit their shape");
  require(uintptr_t(out.data()) % alignof(float) == 0, "the panels are misaligned");
  WithoutGil released;
  for (size_t p = 0; p < count; ++p) {
    type.pack(rows.data() + p * from, inputs / type.weights, out.data() + p * to);
  }
}

void scan(const std::string& isa, Bytes data, int streams, size_t ahead) {
  require(streams > 0, "the stream count is out of range");
  WithoutGil released;
  kernels_for(isa).scan(data.data(), data.size(), streams, ahead);
}

int64_t spin(const std::string& isa, bool integers, int rounds) {
  WithoutGil released;
  return kernels_for(isa).spin(integers, rounds);
}

// A kernel thread that drops the last reference to a step needs Python's lock to free its arrays,
// so the threads are joined without it.
std::shared_ptr<Machine> new_machine(const std::string& isa, int threads) {
  return {new Machine(isa, threads), [](Machine* machine) {
            {
              WithoutGil released;
              machine->pool.stop();
            }
            delete machine;
          }};
}

void init_matrix(Matrix* self, Bytes data, std::vector<Format> formats, int experts, int outputs,
                 int inputs, bool gated, std::vector<float> bias) {
  const auto* bytes = reinterpret_cast<const std::byte*>(data.data());
  const std::shared_ptr<const std::byte> kept_alive(std::make_shared<Bytes>(data), bytes);
  new (self) Matrix(kept_alive, data.size(), formats, experts, outputs, inputs, gated, bias);
}

using TableBytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void init_ngrams(ops::Ngrams* self, std::vector<float> classes, int pad,
                 std::vector<uint64_t> multipliers, std::vector<uint64_t> moduli, int dim,
                 std::string type, std::vector<TableBytes> shards, std::optional<TableBytes> scales,
                 int separator) {
  const auto table = [](TableBytes rows) {
    return ops::Table{
        {std::make_shared<TableBytes>(rows), rows.data()}, rows.shape(0), rows.shape(1)};
  };
  new (self) ops::Ngrams{classes, pad, multipliers, moduli, dim, type, {}, {}, separator};
  for (const TableBytes& shard : shards) self->shards.push_back(table(shard));
  if (scales) self->scales = table(*scales);
}

void bind_recurrent(nb::module_& m, nb::class_<Program>& program) {
  nb::class_<ops::RecurrentBytes>(m, "RecurrentBytes")
      .def_ro("state", &ops::RecurrentBytes::state)
      .def_ro("log", &ops::RecurrentBytes::log);
  m.def("convolution_bytes", ops::convolution_bytes);
  m.def("recurrence_bytes", ops::recurrence_bytes);
  program
      .def("convolve", ops::convolve, "out"_a, "x"_a, "offset"_a, "weights"_a, "bias"_a.none(),
           "silu"_a)
      .def("delta_rule", ops::delta_rule)
      .def("selective_scan", ops::selective_scan);
}

void bind_sparse(nb::module_& m, nb::class_<Program>& program) {
  m.def("entries_bytes", ops::entries_bytes);
  m.def("window_bytes", ops::window_bytes);
  m.def("pending_bytes", ops::pending_bytes);
  nb::class_<ops::Entries>(m, "Entries").def(nb::init<Slice, int, int, int>());
  nb::class_<ops::Ngrams>(m, "Ngrams")
      .def("__init__", init_ngrams, "classes"_a, "pad"_a, "multipliers"_a, "moduli"_a, "dim"_a,
           "type"_a, "shards"_a, "scales"_a.none(), "separator"_a);
  m.def("block_index_bytes", ops::block_index_bytes);
  nb::class_<ops::BlockIndex>(m, "BlockIndex").def(nb::init<Slice, int, int>());
  program.def("spread_streams", ops::spread_streams)
      .def("weigh_streams", ops::weigh_streams)
      .def("merge_streams", ops::merge_streams, "out"_a, "streams"_a, "weights"_a.none(), "fixed"_a)
      .def("update_streams", ops::update_streams)
      .def("compress", ops::compress)
      .def("cache_entries", ops::cache_entries)
      .def("select", ops::select, "out"_a, "queries"_a, "weights"_a, "angles"_a, "entries"_a,
           "pool"_a.none(), "within"_a.none(), "block_size"_a)
      .def("attend_sparse", ops::attend_sparse, "out"_a.none(), "queries"_a.none(), "kv"_a,
           "angles"_a, "window"_a, "scale"_a, "sinks"_a, "entries"_a.none(), "selection"_a.none())
      .def("prefetch", ops::prefetch)
      .def("look_up", ops::look_up)
      .def("cache_block_keys", ops::cache_block_keys)
      .def("select_blocks", ops::select_blocks)
      .def("inject", ops::inject, "out"_a, "streams"_a, "keys_and_value"_a, "gain"_a, "epsilon"_a,
           "residual"_a.none());
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // A program may exit while its engine's thread is still running.
  m.attr("BLOCK") = kBlock;
  m.attr("PANEL") = kPanel;
  m.attr("PAGE_TOKENS") = kPageTokens;

  nb::enum_<Format> formats(m, "Format");
#define X(name, label, ...) formats.value(#label, Format::name);
  RORQUAL_FORMATS(X)
#undef X
  nb::enum_<KvFormat>(m, "KvFormat")
      .value("F16", KvFormat::kF16)
      .value("K16V8", KvFormat::kK16V8)
      .value("Q8", KvFormat::kQ8);

  m.def("available_isas", available_isas);
  m.def("panel_bytes", Matrix::panel_bytes);
  m.def("is_integer", is_integer);
  m.def("format_of", [](const std::string& type) { return block_type(type).format; });
  m.def("pack_blocks", pack_blocks, "type"_a, "rows"_a.noconvert(), "inputs"_a,
        "out"_a.noconvert());
  m.def("lacks_codebook", lacks_codebook);
  m.def("set_codebook", [](Format format, Bytes numbers) {
    set_codebook(format, {numbers.data(), numbers.size()});
  });
  m.def("last_rows_bytes", ops::last_rows_bytes);
  m.def("latent_bytes", &ops::latent_bytes);
  m.def("slice_bytes", ops::slice_bytes);
  m.def("quantize_panels", quantize_panels, "isa"_a, "format"_a, "panels"_a.noconvert(), "inputs"_a,
        "wanted"_a, "out"_a.noconvert());

  m.def("scan", scan);
  m.def("spin", spin);

  nb::class_<Rows>(m, "Rows").def(nb::init<int, int, bool, bool>());
  nb::class_<Matrix>(m, "Matrix").def("__init__", init_matrix);

  nb::class_<Activation>(m, "Activation").def(nb::init<float, float, float, float, bool>());
  nb::class_<ops::RmsNorm>(m, "RmsNorm").def(nb::init<std::vector<float>, float>());
  using Scores = ops::Routing::Scores;
  using Bias = std::optional<std::vector<float>>;
  nb::enum_<Scores>(m, "Scores")
      .value("SOFTMAX", Scores::kSoftmax)
      .value("SIGMOID", Scores::kSigmoid)
      .value("ROOT_OF_SOFTPLUS", Scores::kRootOfSoftplus);
  nb::class_<ops::Routing>(m, "Routing")
      .def(nb::init<Scores, bool, Bias, int, int, Bias, Bias>(), "scores"_a, "normalised"_a,
           "bias"_a.none(), "groups"_a, "top_groups"_a, "image_bias"_a.none(), "scales"_a.none());
  nb::enum_<Function>(m, "Function")
      .value("IDENTITY", Function::kIdentity)
      .value("SIGMOID", Function::kSigmoid)
      .value("SILU", Function::kSilu)
      .value("GELU", Function::kGelu);

  nb::class_<Slice>(m, "Slice").def(nb::init<int, size_t>()).def_ro("offset", &Slice::offset);
  nb::class_<Pages>(m, "Pages")
      .def(nb::init<int, size_t>())
      .def("prepare", &Pages::prepare, nb::call_guard<WithoutGil>())
      .def_prop_ro("bytes", view_pages, nb::rv_policy::reference_internal);

  nb::class_<Program> program(m, "Program");
  bind_sparse(m, program);
  bind_recurrent(m, program);
  bind_group(m, program);
  program
      .def("__init__", [](Program* self, int rows, int reads,
                          int vocab_size) { new (self) Program({rows, reads, vocab_size}); })
      .def_rw("reads_only", &Program::reads_only)
      .def_rw("late_only", &Program::late_only)
      .def("embed", ops::embed)
      .def("rms_norm", ops::rms_norm, "out"_a, "x"_a, "gain"_a, "epsilon"_a,
           "residual"_a = nb::none())
      .def("layer_norm", ops::layer_norm)
      .def("linear", ops::linear, "out"_a, "x"_a, "w"_a, "scale"_a, "residual"_a.none(),
           "activation"_a = nb::none())
      .def("mix_experts", ops::mix_experts, "out"_a, "x"_a, "logits"_a, "gate_up"_a, "down"_a,
           "top_k"_a, "hidden"_a, "outputs"_a, "scale"_a, "residual"_a.none(),
           "routing"_a = ops::Routing{}, "activation"_a = Activation{})
      .def("rotary", ops::rotary, "out"_a, "frequencies"_a, "amplitude"_a, "every"_a = 1)
      .def("group_norm", ops::group_norm)
      .def("gate", ops::gate, "out"_a, "x"_a, "gates"_a, "f"_a, "residual"_a.none())
      .def("add", ops::add, "out"_a, "x"_a, "y"_a.none(), "scale"_a)
      .def("soft_cap", ops::soft_cap)
      .def("clamp", ops::clamp)
      .def("concatenate", ops::concatenate)
      .def("multiaxis_rotary", ops::multiaxis_rotary)
      .def("columns", ops::columns)
      .def("gather", ops::gather)
      .def("position_scales", ops::position_scales)
      .def("planar_rotary", ops::planar_rotary)
      .def("hand_out", ops::hand_out)
      .def("exact_gelu", ops::exact_gelu)
      .def("attend", ops::attend, "out"_a.none(), "qkv"_a, "angles"_a.none(), "heads"_a,
           "kv_heads"_a, "head_dim"_a, "scale"_a, "format"_a, "slice"_a,
           "query_norm"_a = nb::none(), "key_norm"_a = nb::none(), "sinks"_a = nb::none(),
           "value_epsilon"_a = nb::none(), "query_scales"_a = nb::none())
      .def("attend_selected", ops::attend_selected, "out"_a, "queries"_a, "angles"_a.none(),
           "heads"_a, "kv_heads"_a, "head_dim"_a, "scale"_a, "format"_a, "slice"_a,
           "query_norm"_a.none(), "selection"_a, "block_size"_a)
      .def("attend_latent", ops::attend_latent, "out"_a.none(), "queries"_a.none(),
           "turning"_a.none(), "kv"_a, "angles"_a, "heads"_a, "scale"_a, "format"_a, "slice"_a,
           "norm"_a, "interleaved"_a)
      .def("delay", ops::delay, "out"_a, "x"_a.none(), "slice"_a)
      .def("input_embeddings", ops::input_embeddings, "out"_a, "otherwise"_a.none())
      .def("emit", ops::emit)
      .def("receive", ops::receive)
      .def("head", ops::head)
      .def("sample", ops::sample)
      .def("draft", ops::draft);

  nb::class_<Tally>(m, "Tally").def(nb::new_([] { return std::make_shared<Tally>(); }));
  nb::class_<Step>(m, "Step")
      .def("allow", allow)
      .def("wait", wait_for)
      .def("emitted", emitted)
      .def("profile", profile);
  nb::class_<Machine>(m, "Machine")
      .def(nb::new_(&new_machine))
      .def_rw("interleaves", &Machine::interleaves);
  nb::class_<Runner>(m, "Runner")
      .def(nb::init<const Program&, std::shared_ptr<Machine>, std::shared_ptr<Pages>,
                    std::shared_ptr<Pages>, std::shared_ptr<Pages>>(),
           "program"_a, "machine"_a, "pages"_a, "window_pages"_a, "recurrent"_a = nb::none())
      .def("launch", launch, "step"_a, "tallies"_a = nb::dict())
      .def("run_in_slices", run_in_slices)
      .def("begin_sweep",
           [](Runner& runner, nb::handle step) { runner.begin_sweep(to_order(step)); })
      .def("sweep", &Runner::sweep, nb::call_guard<WithoutGil>())
      .def("serve_others", &Runner::serve_others)
      .def("finish", &Runner::finish, nb::call_guard<WithoutGil>());
}
