#!/usr/bin/env bash
# Check and time everything on a GPU, from these files alone, offline:
#   [PYTHON=python3] [LIMIT=570] benchmarks/gpu.sh [FOLDER [STEP ...]]
# Steps run one at a time, the most telling first, and write to FOLDER as they go. Each has a share
# of LIMIT seconds, and gets what the steps before it left. TESTS and CASES narrow them, as
# pytest's -k and as the benchmark's filters, with `;` between them.
set -u
out=$(realpath -m "${1:-build/gpu}") && shift $(($# > 0))
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} limit=${LIMIT:-570} status=0
declare -A shares=([values]=20 [headline]=27 [sanitizer]=15 [tests]=20 [benchmarks]=18)
steps=("$@")
(($#)) || steps=(values headline sanitizer tests benchmarks)
total=0
for step in "${steps[@]}"; do
    [[ -v shares[$step] ]] || { echo "no step '$step'; there are: ${!shares[*]}" >&2; exit 2; }
    total=$((total + shares[$step]))
done

# torch finds backend="tiles" by its entry point, so one is written here in place of an install.
site=$(mktemp -d) && trap 'rm -rf "$site"' EXIT
mkdir -p "$out" "$site/torch_tiles-0.dist-info"
printf 'Metadata-Version: 2.1\nName: torch-tiles\nVersion: 0\n' > "$site"/torch_tiles-0.dist-info/METADATA
sed -n '/^\[project.entry-points/,/^$/{s/project.entry-points.//; s/"//g; p}' pyproject.toml \
    > "$site"/torch_tiles-0.dist-info/entry_points.txt
export PYTHONPATH=$PWD:$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1

"$python" -c 'import torch, triton; print(torch.cuda.get_device_name(), torch.__version__, triton.__version__)' \
    > "$out/summary.txt" || { echo "$python needs torch, Triton and a GPU" >&2; exit 2; }

in_time() { timeout -s INT -k 10 "$seconds" "$@"; }

run_tests() {
    in_time "$python" -m pytest -v -n auto --maxprocesses 15 --dist worksteal --tb=short \
        --continue-on-collection-errors -p no:cacheprovider -p benchmarks.failures -k "${TESTS:-}" "$@"
}

run_benchmarks() {
    IFS=';' read -ra cases <<< "${CASES:-}"
    in_time "$python" -m benchmarks --quick --part "$1" --output "$out/$step.json" "${cases[@]}"
}

sanitize() {  # without the caching allocator, which would hide reads past a tensor's end
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 in_time compute-sanitizer --error-exitcode 1 --tool "$1" \
        --kernel-name kns=torch_tiles --kernel-name kns=triton_tem "$python" -m benchmarks.sanitize
}

values() { run_tests -m gpu tests/ops/test_{compiled_values,matmul}.py tests/test_backend.py; }
headline() { run_benchmarks headline; }
tests() { run_tests --ignore=tests/{cpu,score,targets,ops/test_compiled_values.py} tests; }
benchmarks() { run_benchmarks rest; }
sanitizer() {
    sanitize racecheck > "$site/racecheck.log" 2>&1 &
    sanitize memcheck
    local failed=$?
    wait $! || failed=$?
    cat "$site/racecheck.log"
    return $failed
}

for step in "${steps[@]}"; do
    seconds=$(((limit - SECONDS) * shares[$step] / total)) began=$SECONDS
    total=$((total - shares[$step]))
    if ((seconds > 0)); then "$step" > "$out/$step.log" 2>&1; else (exit 124); fi
    case $? in
        0) verdict=passed ;;
        124 | 137) verdict='ran out of time' status=1 ;;
        *) verdict=failed status=1 ;;
    esac
    echo "$step: $verdict after $((SECONDS - began)) s" | tee -a "$out/summary.txt"
done
exit $status
