# The toolchain and libraries that scripts/env installs. Keep clangxx and clang-tools on one major version.
name: fulmen
channels:
  - conda-forge
dependencies:
  - libtorch=2.14.1=cpu*
  - clangxx=22
  - clang-tools=22
  - lld
  - cmake
  - ninja
  - ccache
  - zlib
  - libcurl
  - libarrow>=25
  - libparquet
  - libjpeg-turbo
  - libpng
  - libnetcdf
  - gtest
  - nlohmann_json
  - cli11
  - yaml-cpp
  - ruff
  - mypy
  - pytest
  - pytest-timeout
  - shellcheck
