# How the project's own targets are compiled. Nothing here reaches a user's targets.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

function(fulmen_set_flags target)
  # -fPIC by hand: CMake would give programs -fPIE, and they could not share the library's header.
  target_compile_options(${target} PRIVATE -fPIC -Wall -Wextra -Wpedantic -Wshadow)
  # ccache can only reuse a precompiled header that has no timestamp.
  target_compile_options(${target} PRIVATE "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endfunction()

# LibTorch's headers are parsed once, for the library, the tools, the examples and the tests.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/precompiled.cpp CONTENT "")
add_library(fulmen_precompiled OBJECT ${PROJECT_BINARY_DIR}/precompiled.cpp)
fulmen_set_flags(fulmen_precompiled)
target_link_libraries(fulmen_precompiled PRIVATE fulmen::libtorch Threads::Threads)
target_precompile_headers(fulmen_precompiled PRIVATE <torch/torch.h> <filesystem> <ranges> <span> <thread>)

function(fulmen_compile target)
  fulmen_set_flags(${target})
  target_precompile_headers(${target} REUSE_FROM fulmen_precompiled)
endfunction()

function(fulmen_add_program target)
  add_executable(${target} ${ARGN})
  fulmen_compile(${target})
  target_link_libraries(${target} PRIVATE fulmen::fulmen)
endfunction()
