// Lays quantised weights out as panels. A checkpoint's own blocks keep their values.
#pragma once

#include <span>
#include <string_view>

#include "kernels/kernels.h"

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

// As `Kernels::quantize_panel`, but it writes the panel as the format has it.
void quantize_panel(const Kernels& kernels, Format from, const void* panel, int inputs, Format to,
                    void* out);

// `numbers` has a row for each entry, which gives the number of each weight's magnitude.
void set_codebook(Format format, std::span<const uint8_t> numbers);
int codebook_size(Format format);  // Of `numbers`, or 0 if it has none.
bool lacks_codebook(Format format);

}  // namespace rorqual
