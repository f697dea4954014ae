cmake_minimum_required(VERSION 3.24)
project(polia LANGUAGES CXX)

option(POLIA_CUDA "Build the CUDA kernels when nvcc is found" ON)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Not linked against libtorch, so one build serves every torch release.
pybind11_add_module(_native NO_EXTRAS csrc/bindings.cpp)

# No fused multiply-add on either side: a CPU and a GPU then round alike, and break ties alike.
target_compile_options(_native PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off -Wall -Wextra>)

if(POLIA_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()

if(POLIA_CUDA AND CMAKE_CUDA_COMPILER)
  # A fixed list, since the build machine often lacks the GPU that runs the job. Newer cards use the PTX.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
  enable_language(CUDA)
  target_sources(_native PRIVATE csrc/gpu.cu)
  set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
  target_compile_definitions(_native PRIVATE POLIA_WITH_CUDA)
  target_compile_options(_native PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)
else()
  message(STATUS "polia: building without CUDA; CUDA tensors will be matched and grouped on the CPU")
endif()
