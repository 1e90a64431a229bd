# Build it with `rattler-build build --recipe packaging/conda`.
context:
  torch_version: "2.14.1"

package:
  name: fulmen
  version: 0.3.0

source:
  path: ../..

build:
  script:
    - cmake -B build -G Ninja $CMAKE_ARGS -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX=$PREFIX
      -DCMAKE_INSTALL_LIBDIR=lib -DFULMEN_BUILD_CHECKS=OFF -DFULMEN_BUILD_EXAMPLES=OFF -DFULMEN_BUILD_MLFLOW=ON
      -DFULMEN_BUILD_ARROW=ON -DFULMEN_BUILD_IMAGES=ON -DFULMEN_BUILD_TESTS=OFF
    - cmake --build build --parallel $CPU_COUNT
    - cmake --install build

requirements:
  build:
    - ${{ compiler('c') }}
    - ${{ compiler('cxx') }}
    - ${{ stdlib('c') }}
    - cmake
    - ninja
  host:
    - cli11
    - libarrow >=25
    - libcurl
    - libjpeg-turbo
    - libparquet
    - libpng
    - libtorch ==${{ torch_version }} cpu*
    - nlohmann_json
    - yaml-cpp
  run:
    # LibTorch promises no ABI from one release to the next.
    - libtorch ==${{ torch_version }}

tests:
  - package_contents:
      bin: [fulmen]
      include: [fulmen/fulmen.h]
      files: [lib/libfulmen.a, lib/libfulmen_arrow.a, lib/libfulmen_images.a, lib/cmake/fulmen/fulmenConfig.cmake]

about:
  license: MIT
  license_file: LICENSE
  summary: A trainer for LibTorch
