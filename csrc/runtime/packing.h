// Rearranges a checkpoint's quantised blocks as panels. No weight changes its value.
#pragma once

#include <span>
#include <string_view>

#include "kernels/panels.h"

namespace rorqual {

// A type of block, as backends/blocks.py names and describes it.
struct BlockType {
  std::string_view name;
  Format format;
  int weights, bytes;
  // Reads kPanel rows, each of so many blocks, end to end.
  void (*pack)(const uint8_t* rows, int blocks, void* panel);
};

std::span<const BlockType> block_types();
const BlockType& block_type(std::string_view name);

// Takes what `Kernels::quantize_panel` wrote to the format that it was asked for.
void narrow_panel(const ScaledBlock<8>* blocks, int inputs, Format to, void* panel);

// `numbers` has a row for each entry, which gives the number of each weight's magnitude.
void set_codebook(Format format, std::span<const uint8_t> numbers);
int codebook_size(Format format);  // Of `numbers`, or 0 if it has none.
bool lacks_codebook(Format format);

}  // namespace rorqual
