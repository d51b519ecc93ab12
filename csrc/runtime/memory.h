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

 private:
  void* data_ = nullptr;
  size_t bytes_;
};

// One row per token, held as floats, as q8 blocks or as both, as its readers need.
class Rows {
 public:
  Rows(int capacity, int width, bool floats, bool blocks);

  const int capacity, width, stride;
  const bool has_floats, has_blocks;

  float* floats(int row) const { return floats_.as<float>() + size_t(row) * stride; }
  ActivationBlock* blocks(int row) const {
    return blocks_.as<ActivationBlock>() + size_t(row) * (stride / kBlock);
  }
  // Stores columns [column, column + length) in every form that is held.
  void write(const Kernels& kernels, int row, int column, const float* values, int length) const;

 private:
  Mapping floats_, blocks_;
};

// Panels in order of expert, then output. A gated matrix has its gate panels, then its up panels.
class Matrix {
 public:
  Matrix(std::shared_ptr<const std::byte> data, size_t bytes, Format format, int experts,
         int outputs, int inputs, bool gated, std::vector<float> bias);

  static size_t panel_bytes(Format format, int inputs);

  const Format format;
  const int experts, outputs, inputs;  // Outputs are counted after gating.
  const bool gated;
  const std::vector<float> bias;  // Empty, or in the order of the panels.

  int panels() const { return padded(outputs) / kPanel * (gated ? 2 : 1); }
  const void* panel(int expert, int index) const {
    return data_.get() + (size_t(expert) * panels() + index) * panel_bytes(format, inputs);
  }
  bool accepts(const Rows& x) const {
    return x.width == inputs && (format == Format::kQ8 ? x.has_blocks : x.has_floats);
  }

 private:
  const std::shared_ptr<const std::byte> data_;
};

// The KV cache. A page holds all layers of kPageTokens tokens.
class Pages {
 public:
  Pages(int count, size_t bytes);

  const int count;
  const size_t bytes;

  Half* operator[](int page) const { return memory_.as<Half>() + page * (bytes / sizeof(Half)); }

 private:
  Mapping memory_;
};

// Room for the calling thread's temporary values, which lasts until its next call.
float* scratch(size_t floats);

}  // namespace rorqual
