#include "runtime/memory.h"

#include "runtime/packing.h"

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

// Rows that lay a multiple of 512 bytes apart would have each column in a few cache sets.
size_t pitch(size_t count, size_t bytes) {
  return count + (count * bytes % 512 ? 0 : divide_up(64, bytes));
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

void Mapping::prepare(size_t first, size_t end) const {
  constexpr uintptr_t kPage = 4 << 10, kHugePage = 2 << 20;  // Advice for less would split one.
  const auto base = reinterpret_cast<uintptr_t>(data_);
  const auto next_huge_page = [&](size_t at) {
    return std::min((base + at + kHugePage - 1) / kHugePage * kHugePage, base + bytes_);
  };
  const uintptr_t from = next_huge_page(first), to = next_huge_page(end);
  for (uintptr_t at = from; at < to; at += kPage) *reinterpret_cast<volatile char*>(at) = 0;
#ifdef MADV_FREE
  if (from < to) madvise(reinterpret_cast<void*>(from), to - from, MADV_FREE);
#endif
}

Rows::Rows(int capacity, int width, bool floats, bool blocks)
    : capacity(checked(capacity)),
      width(checked(width)),
      stride(padded(width)),
      has_floats(floats),
      has_blocks(blocks),
      float_pitch(pitch(stride, sizeof(float))),
      block_pitch(pitch(stride / kBlock, sizeof(ActivationBlock))),
      floats_(floats ? sizeof(float) * capacity * float_pitch : 0),
      blocks_(blocks ? sizeof(ActivationBlock) * capacity * block_pitch : 0) {}

void Rows::write(const Kernels& kernels, int row, int column, const float* values,
                 int length) const {
  if (has_floats) std::copy_n(values, length, floats(row) + column);
  if (has_blocks) kernels.quantize(values, length, blocks(row) + column / kBlock);
}

Matrix::Matrix(std::shared_ptr<const std::byte> data, size_t bytes, std::vector<Format> formats,
               int experts, int outputs, int inputs, bool gated, std::vector<float> bias)
    : formats(std::move(formats)),
      experts(checked(experts)),
      outputs(checked(outputs)),
      inputs(checked(inputs)),
      gated(gated),
      bias(std::move(bias)),
      data_(data) {
  require(this->formats.size() == size_t(panels()), "the formats do not fit the matrix");
  for (Format format : this->formats) {
    require(!lacks_codebook(format), "the format's codebook is not set");
    offsets_.push_back(offsets_.back() + panel_bytes(format, inputs));
  }
  const size_t expert_bytes = offsets_.back();
  require(bytes % expert_bytes == 0 && bytes / expert_bytes == size_t(experts),
          "the matrix's data does not fit its shape");
  require(reinterpret_cast<uintptr_t>(data.get()) % alignof(float) == 0,
          "the matrix is misaligned");
  require(this->bias.empty() || this->bias.size() == size_t(experts) * panels() * kPanel,
          "the bias does not fit the matrix");
}

size_t Matrix::panel_bytes(Format format, int inputs) {
  const size_t blocks = padded(checked(inputs)) / kBlock;
  size_t bytes = 0;
  with_unit(format, [&]<class Unit>() {
    require(blocks % Unit::kBlocks == 0, "the inputs do not fill the format's groups");
    bytes = blocks / Unit::kBlocks * sizeof(Unit);
  });
  require(bytes > 0, "there is no such format");
  return bytes + (has_row_scales(format) ? sizeof(float[kPanel]) : 0);
}

bool Matrix::accepts(const Rows& x, int copies) const {
  const auto has_input = [&](Format f) { return is_integer(f) ? x.has_blocks : x.has_floats; };
  return x.width == int64_t(inputs) * copies &&
         std::all_of(formats.begin(), formats.end(), has_input);
}

Pages::Pages(int count, size_t bytes)
    : count(count), bytes(bytes), memory_(pool_bytes(count, bytes)) {}

void Pages::prepare(int first, int end) const {
  require(0 <= first && first <= end && end <= count, "a page is out of range");
  memory_.prepare(first * bytes, end * bytes);
}

float* scratch(size_t floats) {
  struct alignas(64) Vector {
    float lanes[kLanes];
  };
  thread_local std::vector<Vector> room;
  room.resize(std::max(room.size(), floats / kLanes + 1));
  return reinterpret_cast<float*>(room.data());
}

}  // namespace rorqual
