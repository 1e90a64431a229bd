# shellcheck shell=bash

# Installs tools and libraries into a folder. Each function does nothing if its work is already done.

fail() {
  echo "error: $*" >&2
  exit 1
}

conda_tool() {
  command -v micromamba || command -v mamba || command -v conda
}

# is_current STAMP TEXT: whether the file STAMP holds TEXT.
is_current() {
  [[ -f $1 && $(<"$1") == "$2" ]]
}

# expect_ours PREFIX: fails unless PREFIX is empty, or an environment that these scripts made.
expect_ours() {
  if [[ ! -f $1/.fulmen-environment.yml && ! -f $1/.fulmen-venv && -n $(ls -A "$1" 2>/dev/null) ]]; then
    fail "$1 is not an environment that these scripts have finished making; remove it or name another folder"
  fi
}

# ensure_environment PREFIX YAML: makes PREFIX hold the conda environment that the text YAML describes.
ensure_environment() {
  local prefix=$1 wanted=$2 tool file
  local stamp="$prefix/.fulmen-environment.yml"
  is_current "$stamp" "$wanted" && return
  expect_ours "$prefix"
  tool=$(conda_tool) || fail "found none of micromamba, mamba and conda; install one (https://conda-forge.org/download/)"
  rm -rf "$prefix"
  echo "Installing a conda environment into $prefix" >&2
  file=$(mktemp --suffix .yml)
  echo "$wanted" >"$file"
  "$tool" env create --yes --quiet --prefix "$prefix" --file "$file" >&2
  mv "$file" "$stamp"
}

# ensure_venv PREFIX: makes PREFIX a Python virtual environment.
ensure_venv() {
  local prefix=$1
  [[ -f $prefix/.fulmen-venv ]] && return
  expect_ours "$prefix"
  rm -rf "$prefix"
  echo "Installing a Python virtual environment into $prefix" >&2
  python3 -m venv "$prefix" >&2 || fail "python3 cannot make a virtual environment; install python3-venv, or micromamba"
  touch "$prefix/.fulmen-venv"
}

# ensure_wheels PREFIX REQUIREMENT...: installs packages with the pip of PREFIX.
ensure_wheels() {
  local prefix=$1
  shift
  is_current "$prefix/.fulmen-wheels" "$*" && return
  echo "Installing $* into $prefix" >&2
  "$prefix/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2
  echo "$*" >"$prefix/.fulmen-wheels"
}

# ensure_libraries PREFIX: unpacks into PREFIX/usr the Debian packages of the libraries that the compiler
# does not find. It needs no root, and leaves the system as it is.
ensure_libraries() {
  local prefix=$1 pair file missing=() files=()
  local wanted=(CLI/CLI.hpp:libcli11-dev gtest/gtest.h:libgtest-dev jpeglib.h:libjpeg-dev
    nlohmann/json.hpp:nlohmann-json3-dev png.h:libpng-dev yaml-cpp/yaml.h:libyaml-cpp-dev zlib.h:zlib1g-dev)
  is_current "$prefix/.fulmen-libraries" "${wanted[*]}" && return
  for pair in "${wanted[@]}"; do
    "${CXX:-c++}" -std=c++20 -E -x c++ - <<<"#include <${pair%:*}>" >/dev/null 2>&1 || missing+=("${pair#*:}")
  done
  if ((${#missing[@]} > 0)); then
    mapfile -t files < <(apt-get install --simulate --no-install-recommends "${missing[@]}" 2>/dev/null |
      awk '/^Inst/ { print $2 }')
    if ((${#files[@]} == 0)) || ! (cd "$prefix" && apt-get -qq -o APT::Sandbox::User=root download "${files[@]}" >&2); then
      fail "the compiler lacks what Debian calls ${missing[*]}; install them (after apt-get update), or micromamba"
    fi
    for file in "$prefix"/*.deb; do
      dpkg --extract "$file" "$prefix"
      rm "$file"
    done
  fi
  echo "${wanted[*]}" >"$prefix/.fulmen-libraries"
}

# ensure_debian PACKAGE...: installs those of the system's packages that are missing, which needs root.
ensure_debian() {
  dpkg --status "$@" >/dev/null 2>&1 && return
  ((EUID == 0)) || fail "this needs Debian's packages $*; install them, or run it as root"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# package_folder PYTHON NAME: prints the folder of that interpreter's package, without importing it.
package_folder() {
  "$1" -c 'import importlib.util as u, sys; print(u.find_spec(sys.argv[1]).submodule_search_locations[0])' "$2" 2>/dev/null
}

# use_ccache ROOT: has CMake use ccache, if there is one, so that it serves every checkout and not only ROOT.
use_ccache() {
  command -v ccache >/dev/null || return 0
  export FULMEN_COMPILER_LAUNCHER=ccache
  export CCACHE_BASEDIR=$1 CCACHE_PCH_EXTSUM=1
  export CCACHE_DEPEND=1 # Otherwise, each miss would preprocess LibTorch once more.
  # Without these, it gives up on every file that uses the precompiled header.
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

# configure_checks BUILD OPTION...: sets BUILD up for the device checks, against the torch that python3 has.
configure_checks() {
  local libtorch
  libtorch=$(package_folder python3 torch) || fail "python3 has no torch; activate an environment that has pip's"
  use_ccache "$PWD"
  CMAKE_PREFIX_PATH=$libtorch:$PWD/third_party cmake --fresh --preset pip --log-level=WARNING \
    -DFULMEN_BUILD_{ARROW,EXAMPLES,IMAGES,MLFLOW,NETCDF,TESTS}=OFF -B "$@" ||
    fail "CMake has failed; if it lacks a library, bring the third_party/ that \`scripts/gpu-check gather\` makes"
}
