# Build it with `rattler-build build --recipe packaging/conda`.
context:
  torch_version: "2.14.1"

recipe:
  name: fulmen
  version: 0.3.0

source:
  path: ../..

outputs:
  - package:
      name: fulmen

    build:
      script:
        - cmake -B build -G Ninja $CMAKE_ARGS -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX=$PREFIX
          -DCMAKE_INSTALL_LIBDIR=lib -DFULMEN_BUILD_CHECKS=OFF -DFULMEN_BUILD_EXAMPLES=OFF -DFULMEN_BUILD_MLFLOW=ON
          -DFULMEN_BUILD_ARROW=ON -DFULMEN_BUILD_IMAGES=ON -DFULMEN_BUILD_NETCDF=ON -DFULMEN_BUILD_TESTS=OFF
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
        - libnetcdf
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
          files: [lib/libfulmen.a, lib/libfulmen_arrow.a, lib/libfulmen_images.a, lib/libfulmen_netcdf.a,
                  lib/fulmen/libfulmen_yaml.so, lib/cmake/fulmen/fulmenConfig.cmake]

  - package:
      name: fulmen-python

    build:
      script:
        - CMAKE_BUILD_PARALLEL_LEVEL=$CPU_COUNT $PYTHON -m pip install --no-build-isolation --no-deps --verbose
          --config-settings cmake.define.FULMEN_BUILD_MLFLOW=ON .

    requirements:
      build:
        - ${{ compiler('c') }}
        - ${{ compiler('cxx') }}
        - ${{ stdlib('c') }}
        - cmake
        - ninja
      host:
        - libarrow >=25
        - libcurl
        - libparquet
        - nlohmann_json
        - pip
        - python
        - pytorch ==${{ torch_version }} cpu*
        - scikit-build-core >=1.1
      run:
        - python
        - pytorch ==${{ torch_version }} cpu*

    tests:
      - package_contents:
          site_packages: [fulmen/_engine.pyi, fulmen/libfulmen_object_store.so, fulmen/py.typed]
      - script: python packaging/python/train_a_step.py
        files:
          source: [packaging/python/train_a_step.py]

about:
  license: MIT
  license_file: LICENSE
  summary: A trainer for LibTorch
