# For scripts/test-tpu, which has fetched the plugin's header with the wheels.
find_path(FULMEN_PJRT_HEADERS pjrt_c_api.h NO_DEFAULT_PATH PATHS ENV FULMEN_TPU_WHEELS ${PROJECT_SOURCE_DIR}/.toolchain-tpu
          PATH_SUFFIXES xla_plugins/xla_cpu_pjrt/include)
if(NOT FULMEN_PJRT_HEADERS)
  return()
endif()

add_library(pretend_slice MODULE pretend_slice.cpp)
fulmen_set_flags(pretend_slice)
target_compile_options(pretend_slice PRIVATE -Wno-missing-field-initializers) # PJRT's arguments hold its results too.
target_compile_options(pretend_slice PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fpermissive>) # Its header names members as their types.
target_include_directories(pretend_slice PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(pretend_slice SYSTEM PRIVATE ${FULMEN_PJRT_HEADERS})
target_link_libraries(pretend_slice PRIVATE fulmen::fulmen ${CMAKE_DL_LIBS})
target_link_options(pretend_slice PRIVATE LINKER:--exclude-libs,ALL)

add_test(NAME tpu.combinations COMMAND combinations_tests CONFIGURATIONS tpu)
set_tests_properties(tpu.combinations PROPERTIES ENVIRONMENT "FULMEN_ACCELERATOR=tpu;FULMEN_SEEDS=2" LABELS on_the_pretend_slice
                                                 TIMEOUT 600)
