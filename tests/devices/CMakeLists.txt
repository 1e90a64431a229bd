set(FULMEN_CHECK_ACCELERATOR pretend CACHE STRING "The device that the device checks run on, such as cuda")

add_library(pretend_backend MODULE pretend_backend.cpp)
fulmen_set_flags(pretend_backend)
# LibTorch's registration macros use __COUNTER__.
target_compile_options(pretend_backend PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-unknown-warning-option -Wno-c2y-extensions>)
target_link_libraries(pretend_backend PRIVATE fulmen::libtorch)

fulmen_add_program(device_checks checks.cpp rigs.cpp)
target_link_libraries(device_checks PRIVATE test_subjects)
target_compile_definitions(device_checks PRIVATE PRETEND_BACKEND="$<TARGET_FILE:pretend_backend>")
add_dependencies(device_checks pretend_backend)

set(checks backend_alone choice exact_resume moving_checkpoints no_waits optimizers own_optimizer precision
           ranks_on_one_device recompute resident_data toolbox two_devices)
if(FULMEN_CHECK_ACCELERATOR STREQUAL cuda)
  execute_process(COMMAND nvidia-smi --list-gpus OUTPUT_VARIABLE gpus)
  if(NOT gpus MATCHES "GPU 1")
    message(NOTICE "This machine lacks a second GPU, so NCCL between two goes unchecked.")
    list(REMOVE_ITEM checks two_devices)
  endif()
else()
  set(environment CUDA_VISIBLE_DEVICES=)
endif()
foreach(check IN LISTS checks)
  add_test(NAME ${FULMEN_CHECK_ACCELERATOR}.${check} COMMAND device_checks ${FULMEN_CHECK_ACCELERATOR} ${check})
  set_tests_properties(${FULMEN_CHECK_ACCELERATOR}.${check} PROPERTIES ENVIRONMENT "${environment}" LABELS accelerator
                                                                       TIMEOUT 120)
endforeach()
