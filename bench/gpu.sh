#!/usr/bin/env bash
# Usage: bench/gpu.sh [RESULTS_FOLDER]
# Builds the extension, runs the GPU tests, checks the CUDA code with compute-sanitizer and times the loss.
# It needs no network: only nvcc, cmake, ninja, and a Python (PYTHON, by default python3) that has torch, triton,
# transformers, accelerate, pybind11, pytest, pytest-benchmark and hypothesis.
# The parts' time limits add up to under 8 minutes. A part that fails does not stop the later ones.
set -uo pipefail
results=$(realpath -m "${1:-$(dirname "$0")/results}")
cd "$(dirname "$0")/.." || exit
python=$(command -v "${PYTHON:-python3}") || { echo "bench/gpu.sh: no Python found; set PYTHON" >&2; exit 2; }
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

architecture=$("$python" -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())' 2>/dev/null) ||
  { echo "bench/gpu.sh: $python has no torch that sees a CUDA device" >&2; exit 2; }
mkdir -p "$results"
summary=() status=0

part() {
  local name=$1 limit=$2 started=$SECONDS outcome=passed
  shift 2
  timeout "$limit" "$@" 2>&1 | tee "$results/$name.log" || { outcome="FAILED (exit $?)" status=1; }
  summary+=("$name: $outcome in $((SECONDS - started)) s")
}

part configure 20 cmake --fresh -G Ninja -S . -B build/gpu -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_CUDA_ARCHITECTURES="$architecture" -DCMAKE_CUDA_FLAGS=-lineinfo -DPython_EXECUTABLE="$python" \
  -Dpybind11_DIR="$("$python" -m pybind11 --cmakedir)" -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$PWD/polia_kernels"
part build 40 cmake --build build/gpu

pytest=("$python" -m pytest -q --tb=short -rfE)
part kernel-tests 130 "${pytest[@]}" tests/kernels -m "gpu and not download"
part model-tests 90 "${pytest[@]}" tests --ignore tests/kernels -m "gpu and not download"
# With torch's caching allocator, a stray access would land in memory that it holds, and go unseen.
part sanitizer 70 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
  "${pytest[@]}" tests/kernels/test_advantages.py -m gpu -k "not plain_python and not compile"
part timing 115 "${pytest[@]}" bench/test_loss.py bench/test_advantages.py --benchmark-json "$results/timing.json"

printf '%s\n' "${summary[@]}" | tee "$results/summary.txt"
exit $status
