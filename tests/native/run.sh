#!/usr/bin/env bash
# Builds and runs the tests of the C++ that needs no TensorFlow. Needs only g++.
#
#   CXX             the compiler (default g++)
#   TSO_JOBS        how many compilers or tests run at once (default: one per core)
#   TSO_NATIVE_DIR  builds here and keeps the programs (default: a temporary folder)
set -euo pipefail
cd "$(dirname "$0")/../.."

cxx=${CXX:-g++}
max_jobs=${TSO_JOBS:-$(nproc)}
out=${TSO_NATIVE_DIR:-$(mktemp -d)}
[[ -n ${TSO_NATIVE_DIR:-} ]] || trap 'rm -rf "$out"' EXIT
rm -rf "$out/logs"
mkdir -p "$out/logs"

common=(-std=c++17 -ffp-contract=off -fno-math-errno -fno-trapping-math -pthread -Wall -I.)
asan=(-g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
tsan=(-g1 -fsanitize=thread)
library=(tf_sparse_ops/cpu/*.cc tf_sparse_ops/core/*.cc)
here=tests/native

# Runs a command in the background once a core is free. `finish` fails if any such command did.
start() {
  while (($(jobs -rp | wc -l) >= max_jobs)); do wait -n || true; done
  { "$@" || touch "$out/logs/broken"; } &
}
finish() {
  wait
  [[ ! -e $out/logs/broken ]] || { echo "0 passed, 1 failed" && exit 1; }
}

# compile FOLDER SOURCE FLAGS...
compile() {
  mkdir -p "$out/$1"
  start "$cxx" "${@:3}" "${common[@]}" -c "$2" -o "$out/$1/$(basename "$2" .cc).o"
}

# plant NAME OLD NEW HEADER: makes a copy of the header in which OLD, which must occur once, is NEW.
plant() {
  local header=tf_sparse_ops/cuda/$4 text
  text=$(<"$header")
  if [[ $text != *"$2"* || $text == *"$2"*"$2"* ]]; then
    echo "FAIL $header must hold '$2' exactly once; update the planted error in $0"
    echo "0 passed, 1 failed"
    exit 1
  fi
  mkdir -p "$out/$1/${header%/*}"
  printf '%s\n' "${text/"$2"/"$3"}" >"$out/$1/$header"
}

# The first stays inside every array, so only the results show it. The second leaves an array.
plant wrong_slot 'job.slots_like_parent ? parent : dense;' \
  'job.slots_like_parent ? parent : dense - place.index;' update_bodies.h
plant overrun 'words[position] =' 'words[position + 1] =' copy_bodies.h

echo "Compiling"
compile grid $here/simulated_update.cc -O0 "${asan[@]}"
for source in "${library[@]}"; do
  compile release "$source" -O3
  compile asan "$source" -O0 "${asan[@]}"
  compile tsan "$source" -O1 "${tsan[@]}"
done
compile grid $here/simulated_copy.cc -O0 "${asan[@]}"
compile wrong_slot $here/simulated_update.cc -O0 -I"$out/wrong_slot"
compile overrun $here/simulated_copy.cc -O0 -I"$out/overrun" "${asan[@]}"
# The tests themselves are compiled once, without a sanitizer.
compile tests $here/dtype_test.cc -O3
for name in main geometry problem formulas reference options lookups key_map_test cpu_test region_test threads_test; do
  compile tests $here/$name.cc -O1
done
for name in simulated_device grid_test offsets_test; do compile grid_tests $here/$name.cc -O1; done
finish

# link PROGRAM INPUTS...: the inputs come first, so that their copy of an inline function wins.
link() { start "$cxx" -pthread "${@:2}" "$out"/tests/*.o -o "$out/$1/test"; }
with_grid=("$out"/asan/*.o "$out"/grid_tests/*.o "${asan[@]}")
link release "$out"/release/*.o
link tsan "$out"/tsan/*.o "${tsan[@]}"
link asan "$out"/grid/*.o "${with_grid[@]}"
link wrong_slot "$out/grid/simulated_copy.o" "$out"/wrong_slot/*.o "${with_grid[@]}"
link overrun "$out"/overrun/*.o "$out/grid/simulated_update.o" "${with_grid[@]}"
finish

# ThreadSanitizer before GCC 14 cannot start where addresses have more than 28 random bits.
launcher=(env)
if setarch "$(uname -m)" -R true 2>/dev/null; then launcher=(setarch "$(uname -m)" -R); fi

# run BUILD ISA TESTS...: a crash or a sanitizer's report counts as a failure.
run() {
  local log=$out/logs/$1.$2.${3%.}.log
  TSO_MAX_ISA=$2 "${launcher[@]}" "$out/$1/test" "${@:3}" >"$log" 2>&1 ||
    grep -q '^FAIL' "$log" || echo "FAIL ended abnormally" >>"$log"
}

# catches PLANT TEST PATTERN: the test must fail, and in the way that PATTERN describes.
catches() {
  local output log=$out/logs/planted.$1.log
  if ! output=$("${launcher[@]}" "$out/$1/test" "$2" 2>&1) && [[ $output == *"$3"* ]]; then
    echo "ok $2 catches it" >"$log"
  else
    printf 'FAIL %s missed the planted error\n%s\n' "$2" "${output//ok /}" >"$log"
  fi
}

isas=()
for isa in baseline avx2 avx512; do
  if [[ $(TSO_MAX_ISA=$isa "$out/release/test" --isa) == "$isa" ]]; then
    isas+=("$isa")
  else
    echo "This processor has no $isa, so that code is not run"
  fi
done

echo "Running on ${isas[*]}"
start run asan "${isas[-1]}" grid. offsets. region. keys.
start run release baseline exhaustive.
for isa in "${isas[@]}"; do
  start run asan "$isa" cpu. threads.
  start run tsan "$isa" threads.
  start run release "$isa" cpu. threads.
done
start catches wrong_slot grid.every_rule "FAIL grid.every_rule"
start catches overrun grid.copies "AddressSanitizer: heap-buffer-overflow"
finish

# Only the release build is vectorized, so the builds are compared as well as the sets.
digests=$(for log in "$out"/logs/*.cpu.log; do grep '^digest' "$log" | xargs || true; done | sort -u)
if [[ $digests == digest* && $digests != *$'\n'* ]]; then
  echo "ok every build and instruction set gives the same bits"
else
  printf 'FAIL builds or instruction sets give different bits\n%s\n' "$digests"
fi >"$out/logs/digests.log"

for log in "$out"/logs/*.log; do
  if grep -q '^FAIL' "$log"; then
    echo "== $(basename "$log" .log)" && cat "$log"
  else
    echo "$(basename "$log" .log): $(grep -c '^ok' "$log") ok"
  fi
done
passed=$(cat "$out"/logs/*.log | grep -c '^ok' || true)
failed=$(cat "$out"/logs/*.log | grep -c '^FAIL' || true)
echo "$passed passed, $failed failed"
((failed == 0))
