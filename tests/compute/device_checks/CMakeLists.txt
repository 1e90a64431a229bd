set(FULMEN_CHECK_ACCELERATOR pretend CACHE STRING "The device that the device checks run on, such as cuda")

file(GLOB sources CONFIGURE_DEPENDS pretend/*.cpp)
add_library(pretend_backend MODULE ${sources})
fulmen_set_flags(pretend_backend)
# LibTorch's registration macros use __COUNTER__.
target_compile_options(pretend_backend PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-unknown-warning-option -Wno-c2y-extensions>)
target_link_libraries(pretend_backend PRIVATE fulmen::libtorch)

add_library(device_rigs STATIC rigs.cpp)
fulmen_compile(device_rigs)
target_link_libraries(device_rigs PUBLIC test_subjects PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(device_rigs PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(device_rigs PRIVATE PRETEND_BACKEND="$<TARGET_FILE:pretend_backend>")
add_dependencies(device_rigs pretend_backend)

fulmen_add_program(device_checks checks.cpp frontend_checks.cpp one_device_checks.cpp pretend_checks.cpp rank_checks.cpp
                   tpu_checks.cpp)
target_include_directories(device_checks PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(device_checks PRIVATE device_rigs fulmen::c fulmen::cli fulmen_json ${CMAKE_DL_LIBS})
target_compile_definitions(device_checks PRIVATE FULMEN_COMMAND="$<TARGET_FILE:fulmen_command>"
                                                 TEST_DATA="${PROJECT_SOURCE_DIR}/tests/fixtures")
add_dependencies(device_checks fulmen_command)
set_target_properties(pretend_backend device_checks PROPERTIES UNITY_BUILD ON)

set(checks backend_alone batches choice command copies exact_resume exported exported_recurrent fine_tuning generators launches
           module_overrides moving_checkpoints no_waits no_waits_in_the_command norms not_finite optimizers own_optimizer precision
           ranks_on_one_device recompute recurrent resident_data seeding solver_on_device toolbox)
set(on_two_devices early_failure large_shards loader_threads no_waits_on_two_devices two_devices uneven_backward)
if(FULMEN_CHECK_ACCELERATOR STREQUAL pretend)
  list(APPEND checks failure_ahead_of_the_device hardness network_settings stuck)
endif()
if(FULMEN_CHECK_ACCELERATOR STREQUAL cuda)
  execute_process(COMMAND nvidia-smi --list-gpus OUTPUT_VARIABLE gpus)
  if(NOT gpus MATCHES "GPU 1")
    message(NOTICE "This machine lacks a second GPU, so NCCL between two goes unchecked.")
    set(on_two_devices "")
  endif()
else()
  set(environment CUDA_VISIBLE_DEVICES=)
endif()
foreach(check IN LISTS checks on_two_devices)
  add_test(NAME ${FULMEN_CHECK_ACCELERATOR}.${check} COMMAND device_checks ${FULMEN_CHECK_ACCELERATOR} ${check})
  set_tests_properties(${FULMEN_CHECK_ACCELERATOR}.${check} PROPERTIES ENVIRONMENT "${environment}" LABELS "accelerator;needs=device_checks"
                                                                       TIMEOUT 120)
endforeach()

# These run only with `ctest -C tpu`, as scripts/tpu-check and scripts/test-tpu have it. A TPU's process has one chip, which no
# other rank can share, and it has no float16. `programs` takes the place of the counts of waits and launches.
set(on_a_chip batches changing_shapes command copies exact_resume exported exported_recurrent fine_tuning generators indices
              late_start module_overrides moving_checkpoints norms not_finite optimizers own_optimizer precision programs reads recompute
              recurrent resident_data seeding toolbox)
set(on_a_slice all_chips solver) # By itself, XLA's CPU runtime shows a process four devices, where libtpu shows one.
set(on_two_chips early_failure large_shards mlp programs_of_two_chips two_devices uneven_backward)
set(on_the_pretend_slice choice_of_chips)
foreach(place IN ITEMS on_a_chip on_a_slice on_two_chips on_the_pretend_slice)
  foreach(check IN LISTS ${place})
    add_test(NAME tpu.${check} COMMAND device_checks tpu ${check} CONFIGURATIONS tpu)
    set_tests_properties(tpu.${check} PROPERTIES LABELS ${place} TIMEOUT 600)
  endforeach()
endforeach()
