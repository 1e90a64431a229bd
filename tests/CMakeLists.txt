find_package(GTest REQUIRED)
find_package(Python 3.11 REQUIRED)
include(GoogleTest)

# Tests within one process, or within the ranks that it forks.
function(add_suite name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  fulmen_add_program(${name}_tests ${sources})
  set_target_properties(${name}_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 4)
  target_link_libraries(${name}_tests PRIVATE test_support GTest::gtest_main nlohmann_json::nlohmann_json)
  gtest_discover_tests(${name}_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 300)
endfunction()

add_library(test_support STATIC support/support.cpp)
fulmen_compile(test_support)
target_link_libraries(test_support PUBLIC fulmen::fulmen GTest::gtest)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_support PRIVATE TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
add_suite(reference)
add_suite(unit)
add_test(NAME Ranks.OverGloo COMMAND unit_tests --gtest_filter=Ranks.*:Resume.AnyStep*)
set_tests_properties(Ranks.OverGloo PROPERTIES ENVIRONMENT FULMEN_TRANSPORT=gloo TIMEOUT 600)

# Tests that start, signal and kill whole programs.
fulmen_add_program(scenario processes/scenario.cpp)
target_link_libraries(scenario PRIVATE fulmen::cli)
file(GLOB modules CONFIGURE_DEPENDS processes/test_*.py)
foreach(module IN LISTS modules)
  cmake_path(GET module STEM name)
  add_test(NAME processes.${name} COMMAND Python::Interpreter -m pytest -q ${module})
  set_tests_properties(processes.${name} PROPERTIES ENVIRONMENT FULMEN_BUILD=${PROJECT_BINARY_DIR} TIMEOUT 1800)
endforeach()

# For scripts/test-interop.
fulmen_add_program(convert interop/convert.cpp)

# For scripts/fuzz. The readers are compiled again with instrumentation, which rules the precompiled header out.
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  file(GLOB readers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/checkpoint/*.cpp ${PROJECT_SOURCE_DIR}/src/core/*.cpp)
  add_library(instrumented_readers OBJECT EXCLUDE_FROM_ALL ${readers})
  set_target_properties(instrumented_readers PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF)
  target_include_directories(instrumented_readers PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(instrumented_readers PUBLIC torch PRIVATE nlohmann_json::nlohmann_json)
  target_compile_options(instrumented_readers PUBLIC -O1 -gline-tables-only -fsanitize=address,fuzzer-no-link)
  add_executable(fuzz_readers EXCLUDE_FROM_ALL fuzz/readers.cpp)
  target_link_libraries(fuzz_readers PRIVATE instrumented_readers)
  target_link_options(fuzz_readers PRIVATE -fsanitize=address,fuzzer)
endif()
