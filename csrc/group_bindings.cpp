// The part of the Python boundary that only the ranks of a group use.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "gil.h"
#include "ops/spread.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace rorqual;

namespace {

using Box = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Boxes = std::array<std::vector<Box>, 2>;

Exchange::Boxes spans_of(const Boxes& boxes) {
  Exchange::Boxes spans;
  for (const int leg : {0, 1}) {
    for (const Box& box : boxes[leg]) {
      spans[leg].emplace_back(reinterpret_cast<std::byte*>(box.data()), box.size());
    }
  }
  return spans;
}

// It runs on a kernel thread, which must not be left holding a Python object, such as the error.
Exchange::Carry calling(nb::callable carry) {
  return [carry](int leg, const Exchange::Lengths& sent, const Exchange::Lengths& expected) {
    WithGil held;
    try {
      carry(leg, sent, expected);
    } catch (const nb::python_error& error) {
      throw std::runtime_error(nb::str(error.value()).c_str());
    }
  };
}

void init_exchange(Exchange* self, int index, const Boxes& outboxes, const Boxes& inboxes,
                   std::optional<nb::callable> carry, std::vector<int> sockets, double patience) {
  new (self) Exchange(index, spans_of(outboxes), spans_of(inboxes),
                      carry ? calling(*carry) : meet_over(sockets, patience));
}

std::vector<int64_t> chosen(const ops::Share& share) {
  return {share.chosen.begin(), share.chosen.end()};
}

}  // namespace

void bind_group(nb::module_& m, nb::class_<Program>& program) {
  m.def("box_bytes", ops::box_bytes);
  nb::class_<Exchange>(m, "Exchange")
      .def("__init__", init_exchange, "index"_a, "outboxes"_a.noconvert(), "inboxes"_a.noconvert(),
           "carry"_a.none(), "sockets"_a, "patience"_a, nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>())
      .def_prop_ro("waited", &Exchange::waited);
  nb::class_<ops::Share>(m, "Share")
      .def(nb::init<std::shared_ptr<Exchange>, int, int>())
      .def_prop_ro("chosen", chosen)
      .def_prop_ro("served", [](const ops::Share& share) { return share.served.load(); })
      .def("prepare", &ops::Share::prepare, nb::call_guard<WithoutGil>())
      .def("adopt", &ops::Share::adopt);
  program.def("spread_experts", ops::spread_experts, "share"_a, "arrived"_a, "out"_a, "x"_a,
              "logits"_a, "gate_up"_a, "down"_a, "top_k"_a, "hidden"_a, "outputs"_a, "scale"_a,
              "residual"_a.none(), "routing"_a = ops::Routing{}, "activation"_a = Activation{});
}
