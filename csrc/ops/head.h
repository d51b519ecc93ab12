// Products with a vocabulary's rows, of which a step's masks may leave most unread.
#pragma once

#include "ops/product.h"

namespace rorqual::ops {

// The columns, of kPanel tokens each, that hold a token which some read may choose.
class AllowedColumns {
 public:
  // Adds a phase that waits for the step's masks.
  AllowedColumns(const Pass& pass, int vocab_size);

  // Adds a phase that computes those columns for the first `rows`, with the bits that
  // the whole product gives. The others may hold anything.
  void multiply(const Product& product, int rows) const;

 private:
  const Pass& pass_;
  const std::shared_ptr<std::vector<int>> allowed_ = std::make_shared<std::vector<int>>();
};

}  // namespace rorqual::ops
