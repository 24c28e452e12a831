#!/usr/bin/env bash
# Check and time everything on a GPU. Logs and results go to the folder in $1.
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} out=${1:-build/gpu} status=0
mkdir -p "$out"
export PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1

sanitize() {  # without the caching allocator, which would hide reads past a tensor's end
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 150 compute-sanitizer --error-exitcode 1 --tool "$1" \
        --kernel-name kns=torch_tiles "$python" -m benchmarks.sanitize > "$out/$1.log" 2>&1
}
sanitize memcheck & memcheck=$!
sanitize racecheck & racecheck=$!
timeout -s INT -k 15 230 "$python" -m pytest -v -n 15 --dist worksteal --tb=short \
    --timeout 150 --ignore tests/score --ignore tests/targets > "$out/tests.log" 2>&1 || status=1
wait $memcheck || status=1
wait $racecheck || status=1
tail -n 3 "$out"/{tests,memcheck,racecheck}.log

timeout $((575 - SECONDS)) "$python" -m benchmarks --quick --output "$out/benchmark.json" \
    > "$out/benchmark.log" 2>&1 || status=1
exit $status
