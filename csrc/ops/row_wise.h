// Operations that fill each row of `out` with compute(pass, row, values), which has room for one
// block beyond the row.
#pragma once

#include "runtime/program.h"

namespace rorqual::ops {

template <class Compute>
class RowWise : public Op {
 public:
  RowWise(RowsRef out, Compute compute) : out_(out), compute_(std::move(compute)) {}

  void schedule(const Pass& pass) override {
    pass.for_rows([this, &pass](int row) {
      float* values = scratch(out_->stride + kBlock);
      compute_(pass, row, values);
      out_->write(pass.kernels, row, 0, values, out_->stride);
    });
  }

 private:
  const RowsRef out_;
  const Compute compute_;
};

template <class Compute>
void append_row_wise(Program& program, RowsRef out, Compute compute) {
  program.check_capacity(*out);
  program.append(std::make_shared<RowWise<Compute>>(out, std::move(compute)));
}

// Throws unless each that is not null holds floats, for all the rows that are now computed.
inline void check_floats(const Program& program, std::initializer_list<RowsRef> all) {
  for (const RowsRef& rows : all) {
    if (!rows) continue;
    require(rows->has_floats, "a buffer does not fit: it holds no floats");
    program.check_capacity(*rows);
  }
}

}  // namespace rorqual::ops
