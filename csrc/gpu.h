// Entry points of the CUDA back end, free of CUDA's headers so that the bindings need no nvcc.
#pragma once

#include <cstddef>
#include <functional>

#include "object_advantages.h"

namespace polia {

struct CudaContext {
  int device;
  std::uintptr_t stream;
  // Scratch comes from the caller's allocator, which may already hold all of the device's memory.
  std::function<std::uintptr_t(std::size_t bytes)> allocate;
};

// False with no device, or with a driver older than the toolkit that built this module.
bool cuda_is_usable();

void run_on_cuda(const CudaContext& context, const NormalizeTask& task);
void run_on_cuda(const CudaContext& context, const ObjectTask& task);

}  // namespace polia
