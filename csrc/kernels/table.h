// All kernels, compiled for the vectors that the including file has defined.
//
// That file is built with its own -m flags. So kernels have internal linkage and use nothing from
// the standard library: the linker could pick such a copy for a CPU that cannot run it.
#pragma once

#include "kernels/attention.h"
#include "kernels/fp8.h"
#include "kernels/limits.h"
#include "kernels/matmul.h"
#include "kernels/recurrence.h"
#include "kernels/rows.h"
#include "kernels/sampling.h"
#include "kernels/sparse.h"
#include "kernels/weights.h"

namespace rorqual {
namespace {

void multiply(const PanelProduct& p) {
  with_format(
      p.format, [&]<class Codec>() { multiply_integers<Codec>(p); },
      [&]<class Codec>() { multiply_panels<FloatBlocks<Codec>>(p); }, [&] { multiply_fp8(p); });
  scale_rows(p);
}

constexpr Kernels kTable = {
    .multiply = multiply,
    .quantize_panel = quantize_panel,
    .read_output = read_output,
    .quantize = quantize,
    .write_column = write_column,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .activate = activate,
    .dot = dot_product,
    .add_scaled = add_scaled,
    .multiply_add = multiply_add,
    .apply = apply,
    .recur = recur,
    .rotate = rotate,
    .cache = cache,
    .cache_once = cache_once,
    .expand = expand,
    .copy_slot = copy_slot,
    .encode_query = encode_query,
    .decode_values = decode_values,
    .attend = attend,
    .merge = merge,
    .attend_sparse = attend_sparse,
    .score_entries = score_entries,
    .argmax = argmax,
    .exponentiate = exponentiate,
    .log = scalar_log,
    .sum_from = tally_from<false>,
    .count_from = tally_from<true>,
    .draw = draw,
    .scan = scan,
    .spin = spin,
};

}  // namespace
}  // namespace rorqual
