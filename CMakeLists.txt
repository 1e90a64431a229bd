cmake_minimum_required(VERSION 3.25)
project(
  fulmen
  VERSION 0.1.0
  DESCRIPTION "A trainer for LibTorch"
  LANGUAGES C CXX)

include(cmake/libtorch.cmake)
find_package(Threads REQUIRED)
if(PROJECT_IS_TOP_LEVEL)
  find_package(CURL 7.61 QUIET)
endif()

option(FULMEN_BUILD_CHECKS "Build the device checks and the benchmarks, which need no more than the library" ${PROJECT_IS_TOP_LEVEL})
option(FULMEN_BUILD_CLI "Build fulmen::cli, which needs CLI11 and yaml-cpp" ${PROJECT_IS_TOP_LEVEL})
option(FULMEN_BUILD_EXAMPLES "Build the examples, which need zlib" ${PROJECT_IS_TOP_LEVEL})
option(FULMEN_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FULMEN_BUILD_TOOLS "Build fulmen-inspect and, with the CLI, the fulmen command" ${PROJECT_IS_TOP_LEVEL})
if(PROJECT_IS_TOP_LEVEL AND CURL_FOUND)
  set(mlflow_by_default ON)
endif()
option(FULMEN_BUILD_MLFLOW "Build fulmen::mlflow, which needs libcurl" ${mlflow_by_default})

include(GNUInstallDirs)
include(cmake/compile.cmake)
include(cmake/json.cmake)
include(cmake/nccl.cmake)
include(cmake/precompile.cmake)

add_subdirectory(src)
if(FULMEN_BUILD_TOOLS)
  add_subdirectory(tools)
endif()
if(FULMEN_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(FULMEN_BUILD_CHECKS)
  add_subdirectory(bench)
endif()
if(FULMEN_BUILD_CHECKS OR FULMEN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
include(cmake/install.cmake)
