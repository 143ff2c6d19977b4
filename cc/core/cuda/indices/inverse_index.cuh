// The inverse of an index tensor: for each row that the index can name, the positions in the index
// that name it, in ascending order. It turns a scatter into a gather, in which one thread writes
// each output and adds its terms in a fixed order.
#pragma once

#include "cc/core/base/tensor.h"
#include "cc/core/cuda/context.h"

namespace tf_fused::cuda {

struct InverseIndex {
  struct Entry {
    int64_t row;
    int64_t position;
  };

  // Launches the kernels that invert `index`. Values outside [0, rows) belong to no row.
  static InverseIndex Build(const Tensor& index, int64_t rows, Context& context);

  constexpr Range EntriesOf(int64_t row) const { return {starts[row], starts[row + 1]}; }

  const int64_t* starts;
  const Entry* entries;
};

}  // namespace tf_fused::cuda
