# How the project's own targets are compiled. Nothing here reaches a user's targets.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_UNITY_BUILD_RELOCATABLE ${PROJECT_IS_TOP_LEVEL}) # So that ccache serves another checkout too.
# CMake's own variable would apply to its probe of the compiler too, and ccache would answer with another checkout's paths.
if(DEFINED ENV{FULMEN_COMPILER_LAUNCHER})
  set(CMAKE_CXX_COMPILER_LAUNCHER $ENV{FULMEN_COMPILER_LAUNCHER})
endif()

function(fulmen_set_flags target)
  # -fPIC by hand: CMake would give programs -fPIE, and they could not share the library's header.
  target_compile_options(${target} PRIVATE -fPIC -Wall -Wextra -Wpedantic -Wshadow)
endfunction()

# LibTorch's headers are parsed once for all targets that have the same optimization. The flags that follow the name
# go to each target that uses the header.
function(fulmen_add_precompiled_header name)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/precompiled.cpp CONTENT "")
  add_library(${name} OBJECT ${PROJECT_BINARY_DIR}/precompiled.cpp)
  fulmen_set_flags(${name})
  target_compile_options(${name} PUBLIC ${ARGN})
  target_link_libraries(${name} PRIVATE fulmen::libtorch Threads::Threads)
  target_precompile_headers(${name} PRIVATE <torch/torch.h> <filesystem> <ranges> <span> <thread>)
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    # Clang's holds absolute paths, so each checkout makes its own. For the units that use it, ccache hashes this file
    # in its place. That is enough, as Clang lists the headers within it among each unit's dependencies.
    set_target_properties(${name} PROPERTIES CXX_COMPILER_LAUNCHER "")
    file(CONFIGURE OUTPUT CMakeFiles/${name}.dir/cmake_pch.hxx.pch.sum CONTENT "${name}\n")
  endif()
endfunction()

fulmen_add_precompiled_header(fulmen_precompiled)
# The header that `fulmen_compile` uses. The tests' folder sets another.
set(fulmen_precompiled_header fulmen_precompiled)

function(fulmen_compile target)
  fulmen_set_flags(${target})
  get_target_property(flags ${fulmen_precompiled_header} INTERFACE_COMPILE_OPTIONS)
  if(flags)
    target_compile_options(${target} PRIVATE ${flags})
  endif()
  target_precompile_headers(${target} REUSE_FROM ${fulmen_precompiled_header})
endfunction()

function(fulmen_add_program target)
  add_executable(${target} ${ARGN})
  fulmen_compile(${target})
  target_link_libraries(${target} PRIVATE fulmen::fulmen)
endfunction()
