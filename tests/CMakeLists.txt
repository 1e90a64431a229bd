add_library(test_subjects STATIC support/subjects.cpp)
fulmen_compile(test_subjects)
target_link_libraries(test_subjects PUBLIC fulmen::fulmen)
target_include_directories(test_subjects PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})

if(FULMEN_BUILD_CHECKS OR FULMEN_BUILD_TESTS)
  add_subdirectory(devices)
endif()
if(NOT FULMEN_BUILD_TESTS)
  return()
endif()

find_package(GTest REQUIRED)
find_package(Python 3.10 REQUIRED)
include(GoogleTest)

# The tests below are the CPU's. Where LibTorch sees a GPU, one backward pass rules out forking ranks.
set(no_gpu CUDA_VISIBLE_DEVICES=)

# Further arguments are properties of the tests.
function(discover_tests suite filter)
  gtest_discover_tests(${suite}_tests TEST_FILTER ${filter} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       PROPERTIES ENVIRONMENT ${no_gpu} TIMEOUT 600 ${ARGN})
endfunction()
set(memory_tests Memory.*:*TakeNoMoreMemory*)

# Tests within one process, or within the ranks that it forks. support/main.cpp repeats the latter on Gloo.
function(add_suite name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  fulmen_add_program(${name}_tests ${sources})
  target_link_libraries(${name}_tests PRIVATE test_support fulmen_json)
  discover_tests(${name} -${memory_tests})
endfunction()

add_library(test_support STATIC support/main.cpp support/support.cpp)
fulmen_compile(test_support)
target_link_libraries(test_support PUBLIC test_subjects GTest::gtest)
target_compile_definitions(test_support PRIVATE TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
add_suite(reference)
add_suite(unit)
# These measure the process's memory, so AddressSanitizer must not hold on to what they free.
discover_tests(unit ${memory_tests} ENVIRONMENT_MODIFICATION ASAN_OPTIONS=path_list_append:quarantine_size_mb=0)
target_include_directories(unit_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
add_suite(combinations)
target_link_libraries(combinations_tests PRIVATE $<TARGET_NAME_IF_EXISTS:fulmen_arrow>)
add_suite(c_api)
target_link_libraries(c_api_tests PRIVATE fulmen::c fulmen::cli)
# A file's unit follows from its folder and its first letter, so a new file never brings two others together.
set_target_properties(c_api_tests combinations_tests reference_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_target_properties(unit_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(letters a-l m-q r s-z)
  file(GLOB sources unit/[${letters}]*.cpp)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${letters})
endforeach()

if(TARGET fulmen::arrow AND TARGET fulmen::images)
  add_suite(readers)
  target_link_libraries(readers_tests PRIVATE fulmen::arrow fulmen::images fulmen::libcodecs)
  set_target_properties(readers_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  # For scripts/test-interop.
  fulmen_add_program(read_data data_interop/read_data.cpp)
  target_link_libraries(read_data PRIVATE fulmen::arrow fulmen::images)
else()
  message(FATAL_ERROR "The tests need fulmen::arrow and fulmen::images; install their libraries, or set FULMEN_BUILD_TESTS=OFF")
endif()

# Tests that start, signal and kill whole programs.
fulmen_add_program(scenario processes/scenario.cpp)
target_link_libraries(scenario PRIVATE fulmen::arrow fulmen::cli device_rigs)
function(add_module prefix name transport)
  add_test(NAME ${prefix}.${name} COMMAND Python::Interpreter -m pytest -q
                                          ${CMAKE_CURRENT_SOURCE_DIR}/processes/test_${name}.py)
  set_tests_properties(
    ${prefix}.${name} PROPERTIES ENVIRONMENT "${no_gpu};FULMEN_BUILD=${PROJECT_BINARY_DIR};FULMEN_TRANSPORT=${transport}"
                                 TIMEOUT 1800)
endfunction()
foreach(name faults interruptions ranks surroundings)
  add_module(processes ${name} auto)
  add_module(gloo ${name} gloo)
endforeach()
set_tests_properties(gloo.ranks PROPERTIES COST 1000) # The longest starts first.
add_module(processes command auto)
add_module(processes launchers auto)
add_module(processes mistakes auto)
add_module(processes nccl_header auto)
add_module(processes examples auto)
add_module(processes programs auto)
add_module(processes runs auto)
add_module(processes sweeps auto)

add_subdirectory(docs)

# For scripts/test-interop.
fulmen_add_program(convert interop/convert.cpp)
fulmen_add_program(exported_steps exported/steps.cpp)

# For scripts/test-solvers, whose programs have the system's compilers and MPI.
add_library(solver_helpers SHARED solvers/helpers.cpp)
fulmen_compile(solver_helpers)
set_target_properties(solver_helpers PROPERTIES DEFINE_SYMBOL "")
target_link_libraries(solver_helpers PRIVATE fulmen::cli)

# For scripts/lint: each public header by itself, without the precompiled one.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/include/*.h)
list(FILTER headers EXCLUDE REGEX "/mpi\\.h$") # scripts/test-solvers compiles these, with MPI.
add_library(headers_alone OBJECT EXCLUDE_FROM_ALL)
foreach(header IN LISTS headers)
  file(CONFIGURE OUTPUT alone/${header}.cpp CONTENT "#include <${header}>\n")
  target_sources(headers_alone PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/alone/${header}.cpp)
endforeach()
set_target_properties(headers_alone PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
fulmen_set_flags(headers_alone)
target_compile_options(headers_alone PRIVATE -O0)
target_include_directories(headers_alone PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(headers_alone PRIVATE fulmen::libtorch)

# For scripts/fuzz. The readers are compiled again with instrumentation, which rules the precompiled header out.
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  set(src ${PROJECT_SOURCE_DIR}/src)
  file(GLOB readers CONFIGURE_DEPENDS ${src}/core/*.cpp ${src}/exported/*.cpp ${src}/formats/*.cpp
       ${src}/recompute/*.cpp)
  list(APPEND readers ${src}/checkpoint/base_weights.cpp ${src}/checkpoint/module_state.cpp ${src}/checkpoint/weights.cpp ${src}/data/arrays.cpp)
  foreach(source IN LISTS readers)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  add_library(instrumented_readers OBJECT EXCLUDE_FROM_ALL ${readers})
  set_target_properties(instrumented_readers PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP EXPORT_COMPILE_COMMANDS OFF)
  target_include_directories(instrumented_readers PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE ${src})
  target_link_libraries(instrumented_readers PUBLIC fulmen::libtorch PRIVATE fulmen_json)
  target_compile_options(instrumented_readers PUBLIC -O1 -gline-tables-only -fsanitize=address,fuzzer-no-link)
  add_executable(fuzz_readers EXCLUDE_FROM_ALL fuzz/readers.cpp)
  target_link_libraries(fuzz_readers PRIVATE instrumented_readers)
  target_link_options(fuzz_readers PRIVATE -fsanitize=address,fuzzer)
endif()
