// Activations, packed matrices and KV pages. Each checks its shape once, when it is made.
#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <vector>

#include "kernels/kernels.h"

namespace rorqual {

constexpr int kMaxWidth = 1 << 24;  // Indices up to here are exact as floats.

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr int divide_up(int n, int by) { return (n + by - 1) / by; }
constexpr int padded(int width) { return divide_up(width, kBlock) * kBlock; }

// Zeroed memory that becomes resident only as it is touched.
class Mapping {
 public:
  explicit Mapping(size_t bytes);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }
  // Makes the huge pages that begin in bytes [first, end) resident, but lets the system take them
  // back until they are written. Nothing from `first` on may hold a value.
  void prepare(size_t first, size_t end) const;

 private:
  void* data_ = nullptr;
  size_t bytes_;
};

// One row per token, held as floats, as 8-bit blocks or as both, as its readers need.
class Rows {
 public:
  Rows(int capacity, int width, bool floats, bool blocks);

  const int capacity, width, stride;
  const bool has_floats, has_blocks;
  const size_t float_pitch, block_pitch;  // From one row to the next.

  float* floats(int row) const { return floats_.as<float>() + row * float_pitch; }
  ActivationBlock* blocks(int row) const {
    return blocks_.as<ActivationBlock>() + row * block_pitch;
  }
  // Stores columns [column, column + length) in every form that is held.
  void write(const Kernels& kernels, int row, int column, const float* values, int length) const;

 private:
  Mapping floats_, blocks_;
};

constexpr bool is_integer(Format format) { return format >= Format::kQ8; }

// Panels in order of expert, then output. A gated matrix has its gate panels, then its up panels.
class Matrix {
 public:
  // `formats` has one for each of an expert's panels.
  Matrix(std::shared_ptr<const std::byte> data, size_t bytes, std::vector<Format> formats,
         int experts, int outputs, int inputs, bool gated, std::vector<float> bias);

  static size_t panel_bytes(Format format, int inputs);

  const std::vector<Format> formats;
  const int experts, outputs, inputs;  // Outputs are counted after gating.
  const bool gated;
  const std::vector<float> bias;  // Empty, or in the order of all experts' panels.

  int panels() const { return padded(outputs) / kPanel * (gated ? 2 : 1); }
  const void* panel(int expert, int index) const {
    return data_.get() + expert * offsets_.back() + offsets_[index];
  }
  bool accepts(const Rows& x, int copies = 1) const;

 private:
  const std::shared_ptr<const std::byte> data_;
  std::vector<size_t> offsets_{0};
};

constexpr size_t residual_bytes(HeadLayout head) {
  return head.format == KvFormat::kK16V8 ? kPageTokens * head.padded_dim : 0;
}

// These two include the residuals.
constexpr size_t key_bytes(HeadLayout head) {
  const size_t slab = head.format == KvFormat::kF16 ? sizeof(HalfSlab)
                                                    : sizeof(KeySlab) + sizeof(BFloat[kPageTokens]);
  return head.padded_dim / kBlock * slab + residual_bytes(head);
}

constexpr size_t head_bytes(HeadLayout head) {
  if (head.format == KvFormat::kF16) return 2 * key_bytes(head);
  return key_bytes(head) + kPageTokens * (sizeof(BFloat) + head.padded_dim);
}

// The KV cache. A page holds all layers of kPageTokens tokens.
class Pages {
 public:
  Pages(int count, size_t bytes);

  const int count;
  const size_t bytes;

  std::byte* operator[](int page) const { return memory_.as<std::byte>() + page * bytes; }
  // Makes pages [first, end) quick to write. None from `first` on may hold a value.
  void prepare(int first, int end) const;

 private:
  Mapping memory_;
};

// Room for the calling thread's temporary values, which lasts until its next call.
float* scratch(size_t floats);

}  // namespace rorqual
