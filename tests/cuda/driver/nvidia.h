// NVIDIA's declarations, as TensorFlow ships them. Whatever of them is defined here is exported.
#pragma once

#include "tests/cuda/driver/stand_in.h"

#pragma GCC visibility push(default)
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nvml.h>
#pragma GCC visibility pop

namespace stand_in {

// Sets a call's one result.
template <class T, class Value>
CUresult Answer(T* result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}

// For an object without state, of which callers know only that it is not null.
template <class T>
CUresult AnswerWithHandle(T** result) {
  static char nothing;
  return Answer(result, reinterpret_cast<T*>(&nothing));
}

}  // namespace stand_in
