cmake_minimum_required(VERSION 3.25)
project(
  fulmen
  VERSION 0.1.0
  DESCRIPTION "A trainer for LibTorch"
  LANGUAGES C CXX)

option(FULMEN_BUILD_CLI "Build fulmen::cli, which needs CLI11 and yaml-cpp" ${PROJECT_IS_TOP_LEVEL})
option(FULMEN_BUILD_MLFLOW "Build fulmen::mlflow, which needs libcurl" ${PROJECT_IS_TOP_LEVEL})
option(FULMEN_BUILD_EXAMPLES "Build the examples and the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(FULMEN_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FULMEN_BUILD_TOOLS "Build fulmen-inspect" ${PROJECT_IS_TOP_LEVEL})

find_package(Torch 2.11 REQUIRED GLOBAL)
find_package(Threads REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

include(GNUInstallDirs)
include(cmake/compile.cmake)

add_subdirectory(src)
if(FULMEN_BUILD_TOOLS)
  add_subdirectory(tools)
endif()
if(FULMEN_BUILD_EXAMPLES)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
if(FULMEN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
include(cmake/install.cmake)
