// The CUDA back end; common.h describes the interface.
#include <cuda_runtime.h>

#include <algorithm>
#include <cub/device/device_merge_sort.cuh>
#include <stdexcept>
#include <string>

#include "gpu.h"

namespace polia {
namespace {

constexpr int kThreads = 128;
constexpr std::size_t kAlignment = 256;
// A request to the caller's allocator goes through Python and costs more than a launch, so few are made.
constexpr std::size_t kBlockBytes = 1 << 20;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <class Step>
__global__ void for_each_kernel(Index count, Step step) {
  const Index i = static_cast<Index>(blockIdx.x) * kThreads + threadIdx.x;
  if (i < count) step(i);
}

struct Enumerate {
  Index* order;
  __device__ void operator()(Index i) const { order[i] = i; }
};

class CudaBackend {
 public:
  explicit CudaBackend(const CudaContext& context)
      : context_(context), stream_(reinterpret_cast<cudaStream_t>(context.stream)) {
    check(cudaSetDevice(context.device));
  }

  template <class T>
  T* allocate(Index count) {
    const std::size_t bytes = (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    if (bytes > block_end_ - unused_) {
      const std::size_t size = std::max(bytes, kBlockBytes);
      unused_ = context_.allocate(size);
      block_end_ = unused_ + size;
    }
    unused_ += bytes;
    return reinterpret_cast<T*>(unused_ - bytes);
  }

  template <class T>
  T* zeros(Index count) {
    T* values = allocate<T>(count);
    check(cudaMemsetAsync(values, 0, count * sizeof(T), stream_));
    return values;
  }

  template <class Step>
  void for_each(Index count, const Step& step) {
    if (count == 0) return;
    const auto blocks = static_cast<unsigned>((count + kThreads - 1) / kThreads);
    for_each_kernel<<<blocks, kThreads, 0, stream_>>>(count, step);
    check(cudaGetLastError());
  }

  template <class Less>
  Index* sorted_indices(Index count, const Less& less) {
    if (count == 0) return nullptr;
    Index* order = allocate<Index>(count);
    for_each(count, Enumerate{order});
    std::size_t bytes = 0;
    check(cub::DeviceMergeSort::StableSortKeys(nullptr, bytes, order, count, less, stream_));
    check(cub::DeviceMergeSort::StableSortKeys(allocate<char>(bytes), bytes, order, count, less, stream_));
    return order;
  }

  template <class T>
  T read(const T* pointer) {
    T value;
    check(cudaMemcpyAsync(&value, pointer, sizeof(T), cudaMemcpyDeviceToHost, stream_));
    check(cudaStreamSynchronize(stream_));
    return value;
  }

 private:
  const CudaContext& context_;
  cudaStream_t stream_;
  std::uintptr_t unused_ = 0, block_end_ = 0;
};

}  // namespace

bool cuda_is_usable() {
  int devices = 0;
  return cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0;
}

void run_on_cuda(const CudaContext& context, const NormalizeTask& task) {
  CudaBackend backend(context);
  run(backend, task);
}

void run_on_cuda(const CudaContext& context, const ObjectTask& task) {
  CudaBackend backend(context);
  run(backend, task);
}

}  // namespace polia
