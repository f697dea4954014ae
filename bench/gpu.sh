#!/usr/bin/env bash
# Usage: bench/gpu.sh [--part first|tests|losses|steps|memory]... [--dry-run] [RESULTS_FOLDER]
# Runs the GPU tests and the benchmarks, by default all parts. The first is the one to run when time is short.
# Each prints its figures as it ends, and all results go into RESULTS_FOLDER/results.tar.gz.
# It needs no network: only nvcc, cmake, ninja, and a Python (PYTHON, by default python3) that has polia's
# dependencies, pybind11, hypothesis, pytest-xdist and the bench and lowbit extras. A job that fails does not stop the later ones.
# --dry-run checks the script on a CPU, with an installed extension, a few tests and tiny shapes.
set -uo pipefail
parts=() dry_run='' results=$(dirname "$0")/results
while (($#)); do
  case $1:${2:-} in
    --part:first | --part:tests | --part:losses | --part:steps | --part:memory) parts+=("$2") && shift ;;
    --dry-run:*) dry_run=1 ;;
    -*) sed -n 2p "$0" >&2 && exit 2 ;;
    *) results=$1 ;;
  esac
  shift
done
((${#parts[@]})) || parts=(first tests losses steps memory)
results=$(realpath -m "$results")
cd "$(dirname "$0")/.." || exit
python=$(command -v "${PYTHON:-python3}") || { echo "bench/gpu.sh: no Python found; set PYTHON" >&2; exit 2; }
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
pytest=("$python" -m pytest -q --tb=short -rfEs)
summary=() status=0

job() {
  local name=$1 limit=$2 started=$SECONDS outcome=passed
  shift 2
  # Interrupted, not killed, so that a benchmark still writes the rows that it has.
  timeout -s INT -k 5 "$limit" "$@" >"$results/$name.log" 2>&1 || { outcome="FAILED (exit $?)" status=1; }
  grep -aE "${shown:-^(FAILED|ERROR)|^[0-9]+ (passed|failed)}" "$results/$name.log" | cut -c -600 | tail -n 40
  summary+=("$name: $outcome in $((SECONDS - started)) s")
}

build() {
  job configure 15 cmake --fresh -G Ninja -S . -B build/gpu -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_CUDA_ARCHITECTURES="$architecture" -DCMAKE_CUDA_FLAGS=-lineinfo -DPython_EXECUTABLE="$python" \
    -Dpybind11_DIR="$("$python" -m pybind11 --cmakedir)" -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$PWD/polia_kernels"
  job build 40 cmake --build build/gpu
}

tests() {
  if [[ $dry_run ]]; then
    job tests 100 "${pytest[@]}" tests/kernels/test_report.py
    return
  fi
  OMP_NUM_THREADS=1 job tests 300 "${pytest[@]}" -n 8 tests -m "gpu and not download"
  # With torch's caching allocator, a stray access would land in memory that it holds, and go unseen.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 job sanitizer 90 compute-sanitizer --error-exitcode 1 \
    "${pytest[@]}" tests/kernels/test_advantages.py -m gpu -k "not plain_python and not compile"
}

benchmark() {
  local name=$1 chosen=$2 slow='not compile and not 100000 and not teacher.py and not flex and not trl'
  shift 2
  job "$name" "${limit:-400}" "${pytest[@]}" "$@" --benchmark-json "$results/$name.json" \
    -k "$chosen${dry_run:+ and $slow}" ${dry_run:+--dry-run}
  "$python" -m bench.report "$results/$name.json" | grep -v '^$\|^<!-- end\|^| ---'
}

first() {
  shown=. job checks 60 "$python" -m polia info --check
  [[ $dry_run ]] || OMP_NUM_THREADS=1 job kernels 120 "${pytest[@]}" -n 14 -m gpu tests/rollout tests/test_self_checks.py \
    tests/models/test_gpu_layers.py tests/kernels/test_projection.py tests/kernels/test_advantages.py -k "not compile"
  limit=200 benchmark default default bench/test_step.py
}

losses() { benchmark losses bench bench/test_advantages.py bench/test_loss.py; }
steps() { benchmark steps "not default and not download" bench/test_{step,decode,attention,teacher}.py; }

memory() {
  [[ $dry_run ]] && return
  for recipe in recipes/*gb.yaml; do
    shown='^{"recipe"|Error' job "$(basename "$recipe" .yaml)" 240 "$python" -m bench.memory_recipes "$recipe"
  done
}

if [[ ! $dry_run ]]; then
  architecture=$("$python" -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())' 2>/dev/null) ||
    { echo "bench/gpu.sh: $python has no torch that sees a CUDA device" >&2; exit 2; }
fi
mkdir -p "$results"
[[ $dry_run ]] || build
for part in "${parts[@]}"; do "$part"; done
printf '%s\n' "${summary[@]}" | tee "$results/summary.txt"
(cd "$results" && find . -maxdepth 1 \( -name '*.log' -o -name '*.json' -o -name '*.txt' \) | tar -czf results.tar.gz -T -)
exit $status
