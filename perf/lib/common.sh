# shellcheck shell=bash
# What the shell scripts in perf/ share. Each sources it first.
set -euo pipefail

perf=$(cd "$(dirname "$0")" && pwd)
results=${RESULTS:-$perf/results}/$(basename "$0")-$(date -u +%Y%m%d-%H%M%S)

if [[ ${1:-} == --help ]]; then
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" | grep -v ^shellcheck
  echo "LEVERET names the binary (default: a release build), and RESULTS the folder for results."
  exit
fi

# Sets $leveret to LEVERET, or else to a fresh build in the target folder $1.
build() {
  leveret=${LEVERET:-$1/release/leveret}
  [[ -n ${LEVERET:-} ]] || cargo build --release --manifest-path "$perf/../Cargo.toml" --target-dir "$1"
  mkdir -p "$(dirname "$results")"
}

# Sets $workloads to the leading .toml arguments, or else to $1 in perf/; $options to the rest.
split() {
  local default=$1
  shift
  workloads=()
  while [[ ${1:-} == *.toml ]]; do
    workloads+=("$1")
    shift
  done
  options=("$@")
  ((${#workloads[@]})) || mapfile -t workloads < <(cd "$perf" && compgen -G "$default" | sort | xargs realpath)
}

# Runs `leveret perf` with these arguments first, and keeps its results.
measure() {
  build "$perf/../target"
  echo "Results go to $results.json and .html" >&2
  exec "$leveret" perf "$@" "${workloads[@]}" "${options[@]}" \
    --json "$results.json" --html "$results.html"
}
