# shellcheck shell=bash
# Sourced by the other scripts: where things live, and how to set up and build.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${GRADPARITY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gradparity}
prefix=$cache/env
build=${GRADPARITY_BUILD:-$root/build}

say() { printf 'gradparity: %s\n' "$*" >&2; }

# Runs a command while holding a lock, since every rank of an mpirun may start these scripts at once.
locked() {
  local file=$1
  shift
  mkdir -p "$(dirname "$file")"
  if command -v flock >/dev/null; then (flock 9 && "$@" 9>&-) 9>"$file"; else "$@"; fi
}

# Puts the installed tools first on the PATH.
use_tools() {
  export PATH=$prefix/bin:$PATH
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache}
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

configure_and_build() {
  use_tools
  if [ ! -f "$build/build.ninja" ]; then
    say "configuring in $build"
    if ! cmake -S "$root" -B "$build" -G Ninja -DCMAKE_PREFIX_PATH="$prefix" \
      -DCMAKE_CXX_COMPILER="${GRADPARITY_CXX:-$prefix/bin/clang++}" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache \
      -DPython_EXECUTABLE="$prefix/bin/python" >"$build/configure.log" 2>&1; then
      cat "$build/configure.log" >&2
      return 1
    fi
    grep -- '^-- gradparity:' "$build/configure.log" >&2 || true
  fi
  if ! ninja -C "$build" -n "$@" 2>/dev/null | grep -q 'no work to do'; then
    ninja -C "$build" -j "${GRADPARITY_JOBS:-$(getconf _NPROCESSORS_ONLN)}" "$@" >&2
  fi
}

# Installs what is missing, then builds the given targets. Progress goes to standard error.
prepare() {
  "$root/scripts/setup" && locked "$build/.lock" configure_and_build "$@"
}
