# Each innermost folder is compiled as one unit, as each file would otherwise instantiate the same parts of LibTorch.
function(add_part target alias)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${patterns})
  list(FILTER sources EXCLUDE REGEX "_(absent|present)\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
  add_library(${target} STATIC ${sources})
  add_library(fulmen::${alias} ALIAS ${target})
  fulmen_compile(${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${alias} UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  install(TARGETS ${target} EXPORT fulmenTargets)
endfunction()

add_part(fulmen fulmen plugins plugins/callbacks plugins/loggers plugins/tuner train/* data/loaders compute/* distributed/* base/*)
set_source_files_properties(base/core/version.cpp PROPERTIES COMPILE_DEFINITIONS FULMEN_VERSION="${PROJECT_VERSION}"
                                                             SKIP_PRECOMPILE_HEADERS ON)
target_compile_features(fulmen PUBLIC cxx_std_20)
target_include_directories(fulmen PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(fulmen SYSTEM PRIVATE distributed/transport/stand_ins)
target_link_libraries(fulmen PUBLIC fulmen::libtorch Threads::Threads PRIVATE ${CMAKE_DL_LIBS} $<BUILD_INTERFACE:fulmen_json>)

# It is called only on a processor that has these instructions. Without optimization, it would export code that uses them.
set(vector_flags -O2)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  list(APPEND vector_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -DCPU_CAPABILITY=AVX512 -DCPU_CAPABILITY_AVX512)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  list(APPEND vector_flags -Wno-maybe-uninitialized -Wno-uninitialized) # Its own AVX-512 header sets these off.
endif()
set_source_files_properties(compute/kernels/vector_kernels.cpp PROPERTIES COMPILE_OPTIONS "${vector_flags}" SKIP_PRECOMPILE_HEADERS ON
                                                                SKIP_UNITY_BUILD_INCLUSION ON)

# TorchTPU is linked to libtorch_python.so. A stand-in for that travels within the library, so nothing has to find it.
add_library(torch_python_stand_in MODULE compute/runtimes/stand_ins/torch_python.cpp)
target_compile_options(torch_python_stand_in PRIVATE -fno-sanitize=all -fvisibility=default)
target_link_options(torch_python_stand_in PRIVATE -fno-sanitize=all -nostdlib -s LINKER:-soname,libtorch_python.so)
set(embed ${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
add_custom_command(OUTPUT embedded/torch_python.inc DEPENDS torch_python_stand_in ${embed}
                   COMMAND ${CMAKE_COMMAND} -DFILE=$<TARGET_FILE:torch_python_stand_in> -DOUTPUT=embedded/torch_python.inc -P ${embed})
add_custom_target(embedded_files DEPENDS embedded/torch_python.inc)
add_dependencies(fulmen embedded_files)
target_include_directories(fulmen PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)

fulmen_find_nccl_headers(nccl_headers)
if(nccl_headers)
  target_sources(fulmen PRIVATE compute/devices/nccl_present.cpp)
  target_include_directories(fulmen SYSTEM PRIVATE ${nccl_headers})
else()
  target_sources(fulmen PRIVATE compute/devices/nccl_absent.cpp)
endif()

if(FULMEN_BUILD_MLFLOW)
  find_package(CURL 7.66 REQUIRED)
  add_part(fulmen_mlflow mlflow plugins/mlflow)
  target_compile_definitions(fulmen_mlflow PRIVATE CURL_DISABLE_DEPRECATION) # Older releases lack what takes an option's place.
  target_link_libraries(fulmen_mlflow PUBLIC fulmen PRIVATE CURL::libcurl $<BUILD_INTERFACE:fulmen_json>)
endif()

if(FULMEN_BUILD_ARROW)
  if(NOT TARGET fulmen::libarrow)
    message(FATAL_ERROR "fulmen::arrow needs Apache Arrow; install conda-forge's libarrow and libparquet, or pip's pyarrow")
  endif()
  add_part(fulmen_arrow arrow data/tables plugins/object_store)
  target_link_libraries(fulmen_arrow PUBLIC fulmen PRIVATE fulmen::libarrow $<BUILD_INTERFACE:fulmen_json>)
  target_link_options(fulmen_arrow INTERFACE LINKER:--undefined=offer_arrow_to_fulmen) # For remote_dir.
endif()

if(FULMEN_BUILD_IMAGES)
  if(NOT TARGET fulmen::libcodecs)
    message(FATAL_ERROR "fulmen::images needs libjpeg-turbo and libpng; install them with their headers")
  endif()
  add_part(fulmen_images images data/images)
  target_link_libraries(fulmen_images PUBLIC fulmen PRIVATE fulmen::libcodecs)
endif()

if(FULMEN_BUILD_CLI)
  find_package(CLI11 2.1 REQUIRED)
  find_package(yaml-cpp 0.7 REQUIRED)
  if(NOT TARGET yaml-cpp::yaml-cpp) # 0.7 has no namespace.
    add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
  endif()
  add_part(fulmen_cli cli frontends/cli frontends/config frontends/recipe/model frontends/solver frontends/sweep)
  target_link_libraries(fulmen_cli PUBLIC fulmen PRIVATE yaml-cpp::yaml-cpp $<BUILD_INTERFACE:CLI11::CLI11>
                                                         $<BUILD_INTERFACE:fulmen_json>)
  if(FULMEN_BUILD_MLFLOW)
    target_sources(fulmen_cli PRIVATE frontends/config/mlflow_present.cpp)
    target_link_libraries(fulmen_cli PRIVATE fulmen_mlflow)
  else()
    target_sources(fulmen_cli PRIVATE frontends/config/mlflow_absent.cpp)
  endif()
  add_subdirectory(frontends/c)
  add_subdirectory(frontends/fortran)
  if(FULMEN_BUILD_TOOLS)
    add_subdirectory(frontends/command)
  endif()
endif()

if(FULMEN_BUILD_PYTHON)
  add_subdirectory(frontends/python)
endif()
