// Python bindings. Buffers arrive as addresses; polia_kernels checks their shapes, types and devices.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>

#include "cpu.h"
#include "draft_index.h"
#include "gpu.h"

namespace py = pybind11;

namespace polia {
namespace {

#ifdef POLIA_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

// Becomes whichever pointer the task's field needs.
struct Buffer {
  std::uintptr_t address;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(address);
  }
};

template <class Task>
void dispatch(const std::optional<CudaContext>& cuda, const Task& task) {
  if (!cuda) {
    CpuBackend backend;
    run(backend, task);
  } else if constexpr (kWithCuda) {
    run_on_cuda(*cuda, task);
  } else {
    throw std::runtime_error("this build of polia has no CUDA kernels");
  }
}

void group_normalize(const std::optional<CudaContext>& cuda, const std::array<std::uintptr_t, 3>& buffers,
                     Index count, Index correction, double eps) {
  const auto [values, group_ids, normalized] = buffers;
  dispatch(cuda, NormalizeTask{count, Buffer{values}, Buffer{group_ids}, correction, eps, Buffer{normalized}});
}

// `buffers` follows the order of ObjectTask's fields.
void object_advantages(const std::optional<CudaContext>& cuda, const std::array<std::uintptr_t, 11>& buffers,
                       Index boxes, Index objects, Index rollouts, Index prompts, double eps, double match_iou) {
  const auto at = [&](int i) { return Buffer{buffers[i]}; };
  dispatch(cuda, ObjectTask{boxes, objects, rollouts, prompts, at(0), at(1), at(2), at(3), at(4), at(5), at(6), eps,
                            match_iou, at(7), at(8), at(9), at(10)});
}

}  // namespace
}  // namespace polia

PYBIND11_MODULE(_native, module) {
  using namespace polia;
  py::class_<CudaContext>(module, "CudaContext")
      .def(py::init<int, std::uintptr_t, std::function<std::uintptr_t(std::size_t)>>());
  py::class_<DraftIndex>(module, "DraftIndex")
      .def(py::init<>())
      .def_readonly_static("longest_suffix", &DraftIndex::kLongestSuffix)
      .def("learn", &DraftIndex::learn)
      .def("guess", &DraftIndex::guess);
  module.attr("built_with_cuda") = kWithCuda;
  module.def("cuda_is_usable", [] {
#ifdef POLIA_WITH_CUDA
    return cuda_is_usable();
#else
    return false;
#endif
  });
  module.def("group_normalize", &group_normalize);
  module.def("object_advantages", &object_advantages);
}
