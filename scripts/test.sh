#!/usr/bin/env bash
# Installs what is missing, builds, and runs every test: on a GPU where there is one, and under the
# emulator in any case.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/stage.sh
source scripts/wheels.sh
root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# With the same compiler and headers, the wheel takes the library's objects from this cache.
# Its folder is beside the build's, so that relative paths are the same too.
export CXX=${CXX:-c++} CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_DIR=$root/build/ccache CCACHE_BASEDIR=$root
# Without bytecode, each of the tests' many processes would compile PyTorch's sources anew.
unset PYTHONDONTWRITEBYTECODE

install_python_tools() {
  install_test_wheels -r tests/requirements.txt
  install_apart transformers-old transformers==5.12.1
  install_apart transformers-newest transformers
  install_apart engines --no-deps -r tests/engines/requirements-alone.txt
  install_apart engines-imports -r tests/engines/requirements.txt
  # Once, or the processes that start together would each compile these to bytecode.
  .venv/bin/python -c 'import torch._dynamo, torch._inductor.compile_fx, transformers.modeling_utils'
}

build() {
  # Where make would wait for the library before it compiles the tests, Ninja keeps the cores busy.
  CMAKE_GENERATOR=Ninja cmake -S . -B build -DLATHE_TESTS=ON -DLATHE_WERROR=ON
  cmake --build build --parallel "$(nproc)"
}

test_library() {
  ctest --test-dir build --parallel "$(nproc)" --output-on-failure
  grep -hE '^(Running on|SKIPPED)' build/Testing/Temporary/LastTest.log | sort -u
}

build_wheel() {
  local headers
  mapfile -t headers < <(sed -nE 's/^(LATHE_\w+_INCLUDE_DIR):PATH/-Ccmake.define.\1/p' build/CMakeCache.txt)
  .venv/bin/pip wheel -q --no-deps --wheel-dir "$scratch" -Cbuild-dir=build-wheel \
    -Ccmake.define.LATHE_WERROR=ON -Ccmake.define.LATHE_dlpack_INCLUDE_DIR=/usr/include "${headers[@]}" .
  wheel=$(echo "$scratch"/lathe_kernels-*-cp310-abi3-*.whl)
  .venv/bin/pip install -q --force-reinstall --no-deps "$wheel"
}

warm_up_in_fresh_environment() (
  cd "$scratch"
  export LATHE_CACHE_DIR=$scratch/cache
  python3 -m venv fresh
  fresh/bin/pip install -q "${wheel}[cu13]"
  fresh/bin/lathe warmup "$root/config/example.json" --target sm_90
  fresh/bin/python - "$root/config/example.json" <<'PYTHON'
import sys
import lathe

report = lathe.warmup(sys.argv[1], targets="sm_90")
assert report["cached"] == report["kernels"] > 0, report
assert sys.prefix + "/lib" in open("/proc/self/maps").read().split("libnvrtc.so")[0].splitlines()[-1]
PYTHON
)

test_with_transformers() {
  PYTHONPATH=.venv/others/transformers-$1 .venv/bin/pytest -q -p no:cacheprovider tests/python/test_patch_safety.py
}

test_on_a_small_card() {
  LATHE_TEST_DEVICE=emulator LATHE_EMULATED_GPUS=120:16 .venv/bin/pytest -q -p no:cacheprovider \
    tests/python/test_{delta_gradients,channel_prefill}.py -k "every_config and channels or summary_stops"
}

# Each engine has a process of its own, since both patch what they share.
test_in_engine() {
  PYTHONPATH=.venv/others/engines:.venv/others/engines-imports \
    .venv/bin/pytest -q -p no:cacheprovider "tests/engines/test_$1"*.py
}

stage "set-up" scripts/setup.sh --dev
# Downloads leave the cores idle.
stage "Python's packages" install_python_tools &
stage "build" build
wait $!
{
  stage "wheel" build_wheel
  stage "wheel in a fresh environment" warm_up_in_fresh_environment
} &
stage "tests of the library" test_library
wait $!
# It has the kernels of the library's tests, which emptied it first.
export LATHE_CACHE_DIR=$root/build/tests/cache
# Side by side, OpenMP's waiting threads would only take each other's time. nproc obeys this too.
export OMP_NUM_THREADS=1
stage "vLLM" test_in_engine vllm &
vllm=$!
{
  stage "SGLang" test_in_engine sglang
  stage "an old transformers" test_with_transformers old
  stage "the newest transformers" test_with_transformers newest
  stage "a card with 99 KB" test_on_a_small_card
} &
stage "tests of the command and the package" .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal tests/cli tests/python
wait $!
wait $vllm
