#!/usr/bin/env bash
# Runs the tests and benchmarks on a GPU machine. It needs no network; see CONTRIBUTING.md.
# Usage: scripts/gpu.sh OUTPUT_FOLDER [STEP...]
# With no step named, it runs all but ship_results.
set -uo pipefail
mkdir -p "${1:?give an output folder}"
output=$(realpath "$1")
shift
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
install=("$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$scratch/site")
shopt -s nullglob
rm -rf build/lib
"${install[@]}" . .wheels/*.whl || exit
export PYTHONPATH="$scratch/site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
"$python" -m tiletune.cli doctor --db "$scratch/doctor.db"

# Without torch's cache of memory, a stray access falls outside every allocation.
memcheck() {
  local checked=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 300 compute-sanitizer --tool memcheck --error-exitcode 1
    "$python" -m pytest -q -p no:benchmark --tb=short)
  # Block-sparse's tests are far slower when their processes share the sanitizer.
  "${checked[@]}" tests/kernels/test_blocksparse.py &&
    "${checked[@]}" tests/kernels/test_attention.py -k "not (2_to_the_31 or graph)" &&
    "${checked[@]}" -n 8 tests/kernels/test_routing.py tests/kernels/test_swiglu.py
}

# Without those wheels, the machine's own transformers runs.
with_transformers() {
  local wheels=(.whl-transformers/*.whl) folder=$scratch/transformers
  if [ ${#wheels[@]} -gt 0 ] && [ ! -d "$folder" ]; then
    "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$folder" "${wheels[@]}" || return
  fi
  PYTHONPATH="$folder:$PYTHONPATH" HF_HUB_OFFLINE=1 "$@"
}

run_step() {
  local pytest=(timeout 600 "$python" -m pytest -q -m '' -p no:benchmark --tb=short --durations=5)
  case $1 in
    kernel_tests) "${pytest[@]}" -n auto tests/kernels ;;
    memcheck) memcheck ;;
    # One at a time: the tuner flags a card that other processes use.
    tuner_tests) "${pytest[@]}" tests/tuner/test_sweep.py tests/end_to_end/test_main_job.py ;;
    fleet_tests) "${pytest[@]}" tests/tuner/test_worker.py ;;
    client_tests) "${pytest[@]}" tests/client/test_{client,runtime,precompile}.py tests/core/test_shipped.py ;;
    own_kernel_tests) "${pytest[@]}" tests/decorated ;;
    exhaustive_tests) "${pytest[@]}" -m exhaustive tests/end_to_end/test_outages.py tests/api/test_openapi.py ;;
    transformers_tests) with_transformers "${pytest[@]}" -n 8 tests/integrations/test_transformers*.py ;;
    ship_results) timeout 1800 "$python" scripts/ship_results.py --db "$output/shipped.db" --output "$output" ;;
    end_to_end | routing_and_swiglu | blocksparse | attention | untuned | client_cost)
      timeout 900 "$python" -m "benchmarks.$1" "$output" ;;
    tuning_speed) timeout 900 "$python" -m benchmarks.tuning.speed "$output" ;;
    under_load | repeatability) timeout 300 "$python" -m "benchmarks.tuning.$1" "$output" ;;
    # It first tunes the shapes that have no shipped result.
    moe) timeout 1800 "$python" -m benchmarks.moe "$output" --others ;;
    moe_quantised) timeout 900 "$python" -m benchmarks.moe "$output" --quantised ;;
    server_tuning) timeout 900 "$python" -m benchmarks.moe.server_tuning "$output" ;;
    transformers_moe) with_transformers timeout 300 "$python" -m benchmarks.transformers_moe "$output" ;;
    launch_cost | first_launch | fused_moe | dyt) timeout 1260 "$python" -m benchmarks.own_kernels "$1" "$output" ;;
    fla) timeout 2460 "$python" -m benchmarks.own_kernels fla "$output" ;;
    *) echo "unknown step $1" && false ;;
  esac
}

[ $# -gt 0 ] || set -- kernel_tests memcheck tuner_tests fleet_tests client_tests own_kernel_tests exhaustive_tests \
  transformers_tests end_to_end routing_and_swiglu blocksparse attention untuned moe moe_quantised transformers_moe \
  server_tuning tuning_speed under_load repeatability client_cost launch_cost first_launch fused_moe dyt fla
failed=0
for step in "$@"; do
  echo "== $step, at ${SECONDS} s"
  run_step "$step" || failed=1
done > >(tee -a "$output/gpu.log") 2>&1
echo "== finished at ${SECONDS} s"
exit $failed
