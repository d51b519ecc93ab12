// The operations of recurrent layers. Each keeps its state at `offset` in a sequence's block.
//
// A state cannot be cut back, so it stands before a chunk's tentative tokens. A log after it holds
// what those would change, and the next step applies as many of them as turned out right.
#pragma once

#include "runtime/program.h"

namespace rorqual::ops {

// The bytes that a layer takes of a block: first its state, which is all that a snapshot needs,
// and then its log.
struct RecurrentBytes {
  size_t state, log;
};

RecurrentBytes convolution_bytes(int channels, int taps);
RecurrentBytes recurrence_bytes(int heads, int key_dim, int value_dim);

// A causal convolution of each channel. `weights` is [channels][taps], and the last tap meets the
// token itself.
void convolve(Program& program, RowsRef out, RowsRef x, size_t offset, std::vector<float> weights,
              std::optional<std::vector<float>> bias, bool silu);

// The gated delta rule. A row of `gates` is each head's b, and then each head's a.
void delta_rule(Program& program, RowsRef out, RowsRef qkv, RowsRef gates, size_t offset,
                int key_heads, int key_dim, std::vector<float> log_rates,
                std::vector<float> step_bias);

// Mamba-2's scan. A row of `ubc` is u, B and C, and one of `steps` is each head's dt.
void selective_scan(Program& program, RowsRef out, RowsRef ubc, RowsRef steps, size_t offset,
                    int groups, int state_size, std::vector<float> log_rates,
                    std::vector<float> step_bias, std::vector<float> skip, float least_step,
                    float most_step);

}  // namespace rorqual::ops
