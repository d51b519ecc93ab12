#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <new>

namespace rorqual {
namespace {

int checked(int size) {
  require(0 < size && size <= kMaxWidth, "a size is out of range");
  return size;
}

size_t pool_bytes(int count, size_t bytes) {
  require(bytes % 64 == 0 && bytes < size_t(1) << 36, "the page size is out of range");
  return checked(count) * bytes;
}

}  // namespace

Mapping::Mapping(size_t bytes) : bytes_(bytes) {
  if (bytes == 0) return;
  data_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
               -1, 0);
  if (data_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

Mapping::~Mapping() {
  if (data_) munmap(data_, bytes_);
}

Rows::Rows(int capacity, int width, bool floats, bool blocks)
    : capacity(checked(capacity)),
      width(checked(width)),
      stride(padded(width)),
      has_floats(floats),
      has_blocks(blocks),
      floats_(floats ? sizeof(float) * capacity * stride : 0),
      blocks_(blocks ? sizeof(ActivationBlock) * capacity * (stride / kBlock) : 0) {}

void Rows::write(const Kernels& kernels, int row, int column, const float* values,
                 int length) const {
  if (has_floats) std::copy_n(values, length, floats(row) + column);
  if (has_blocks) kernels.quantize(values, length, blocks(row) + column / kBlock);
}

Matrix::Matrix(std::shared_ptr<const std::byte> data, size_t bytes, Format format, int experts,
               int outputs, int inputs, bool gated, std::vector<float> bias)
    : format(format),
      experts(checked(experts)),
      outputs(checked(outputs)),
      inputs(checked(inputs)),
      gated(gated),
      bias(std::move(bias)),
      data_(data) {
  const size_t expert_bytes = panels() * panel_bytes(format, inputs);
  require(bytes % expert_bytes == 0 && bytes / expert_bytes == size_t(experts),
          "the matrix's data does not fit its shape");
  require(reinterpret_cast<uintptr_t>(data.get()) % alignof(float) == 0,
          "the matrix is misaligned");
  require(this->bias.empty() || this->bias.size() == size_t(panels()) * kPanel,
          "the bias does not fit the matrix");
}

size_t Matrix::panel_bytes(Format format, int inputs) {
  const size_t depth = padded(checked(inputs));
  if (format == Format::kQ8) return depth / kBlock * sizeof(WeightBlock);
  return depth * kPanel * (format == Format::kF32 ? sizeof(float) : sizeof(Half));
}

Pages::Pages(int count, size_t bytes)
    : count(count), bytes(bytes), memory_(pool_bytes(count, bytes)) {}

float* scratch(size_t floats) {
  struct alignas(64) Vector {
    float lanes[kLanes];
  };
  thread_local std::vector<Vector> room;
  room.resize(std::max(room.size(), floats / kLanes + 1));
  return reinterpret_cast<float*>(room.data());
}

}  // namespace rorqual
