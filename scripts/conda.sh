# shellcheck shell=bash

# ensure_environment PREFIX FILE: makes PREFIX hold the conda environment that FILE describes.
ensure_environment() {
  local prefix=$1 file=$2 tool
  local stamp="$prefix/.fulmen-environment.yml"
  if cmp -s "$file" "$stamp"; then
    return
  fi
  if ! tool=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "error: found none of micromamba, mamba and conda; install one (https://conda-forge.org/download/)" >&2
    return 1
  fi
  if [[ -d $prefix/conda-meta ]]; then
    rm -rf "$prefix"
  elif [[ -n $(ls -A "$prefix" 2>/dev/null) ]]; then
    echo "error: $prefix is not a conda environment; remove it or name another folder" >&2
    return 1
  fi
  echo "Installing $(basename "$file") into $prefix" >&2
  "$tool" env create --yes --quiet --prefix "$prefix" --file "$file" >&2
  cp "$file" "$stamp"
}
