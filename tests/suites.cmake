# How tests are registered. Their names are known before anything is built, and each has a label needs=TARGET for every
# program that it runs, so scripts/test can build just those. `scripts/test` without arguments leaves out the label `slow`.

find_package(GTest REQUIRED)
find_package(Python 3.10 REQUIRED)
include(GoogleTest)

add_library(test_support STATIC support/support.cpp)
fulmen_compile(test_support)
target_link_libraries(test_support PUBLIC test_subjects GTest::gtest GTest::gtest_main)
target_compile_definitions(test_support PRIVATE TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

# These tests are the CPU's. Where LibTorch sees a GPU, one backward pass rules out forking ranks.
set(no_gpu CUDA_VISIBLE_DEVICES=)

function(mark_slow)
  set_property(TEST ${ARGN} APPEND PROPERTY LABELS slow)
endfunction()

# add_suite(FOLDER [LINKS TARGET...] [ON_GLOO NAME...] [SLOW TEST...])
#
# One program, of all the C++ in a folder and below it. The tests of each NAME_test.cpp that ON_GLOO names run a second
# time, as the slow gloo.TEST, with their ranks on Gloo in place of shared memory.
function(add_suite folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LINKS;ON_GLOO;SLOW")
  cmake_path(GET folder FILENAME name)
  set(program ${name}_tests)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/device_checks/")
  fulmen_add_program(${program} ${sources})
  target_include_directories(${program} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${program} PRIVATE test_support fulmen_json ${arg_LINKS})
  set_target_properties(${program} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

  gtest_add_tests(TARGET ${program} SOURCES ${sources} TEST_LIST tests)
  set_tests_properties(${tests} PROPERTIES ENVIRONMENT ${no_gpu} LABELS needs=${program} TIMEOUT 600)
  mark_slow(${arg_SLOW})
  # These measure the process's memory, so AddressSanitizer must not hold on to what they free.
  list(FILTER tests INCLUDE REGEX "^Memory\\.|TakeNoMoreMemory")
  set_property(TEST ${tests} PROPERTY ENVIRONMENT_MODIFICATION ASAN_OPTIONS=path_list_append:quarantine_size_mb=0)

  if(arg_ON_GLOO)
    list(JOIN arg_ON_GLOO | names)
    list(FILTER sources INCLUDE REGEX "/(${names})_test\\.cpp$")
    gtest_add_tests(TARGET ${program} SOURCES ${sources} TEST_PREFIX gloo. TEST_LIST tests)
    set_tests_properties(${tests} PROPERTIES ENVIRONMENT "${no_gpu};FULMEN_TRANSPORT=gloo" LABELS "needs=${program};slow"
                                             TIMEOUT 600)
  endif()
endfunction()

# add_module(FOLDER/test_NAME.py [NEEDS TARGET...] [ON_GLOO] [SLOW])
#
# Tests in Python, which start, signal and kill whole programs. They are called processes.NAME. Those that are marked
# `slow` are processes.NAME.slow; SLOW says that all are. ON_GLOO runs them all again, as the slow gloo.NAME.
function(add_module file)
  cmake_parse_arguments(PARSE_ARGV 1 arg "ON_GLOO;SLOW" "" "NEEDS")
  string(REGEX REPLACE ".*test_(.*)\\.py$" "\\1" name ${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(STRINGS ${file} slow_marks REGEX "mark\\.slow")
  if(arg_SLOW)
    add_pytest(processes.${name} ${file} auto "" ${arg_NEEDS})
    mark_slow(processes.${name})
  else()
    add_pytest(processes.${name} ${file} auto "not slow" ${arg_NEEDS})
    if(slow_marks)
      add_pytest(processes.${name}.slow ${file} auto slow ${arg_NEEDS})
      mark_slow(processes.${name}.slow)
    endif()
  endif()
  if(arg_ON_GLOO)
    add_pytest(gloo.${name} ${file} gloo "" ${arg_NEEDS})
    mark_slow(gloo.${name})
  endif()
endfunction()

# Further arguments are the targets that it needs.
function(add_pytest name file transport marks)
  add_test(NAME ${name} COMMAND Python::Interpreter -m pytest -q "-m=${marks}" ${CMAKE_CURRENT_SOURCE_DIR}/${file})
  list(TRANSFORM ARGN PREPEND needs= OUTPUT_VARIABLE labels)
  # COST has these start before the tests in C++, so that no long one is left to run alone at the end.
  set_tests_properties(
    ${name} PROPERTIES COST 100 ENVIRONMENT "${no_gpu};FULMEN_BUILD=${PROJECT_BINARY_DIR};FULMEN_TRANSPORT=${transport}"
                       LABELS "${labels}" TIMEOUT 1800)
endfunction()
