file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)

if(TARGET torch_cuda)
  # pip keeps NCCL in a package beside torch.
  find_path(nccl_headers nccl.h HINTS ${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include)
endif()
if(nccl_headers)
  list(FILTER sources EXCLUDE REGEX "nccl_absent\\.cpp$")
else()
  list(FILTER sources EXCLUDE REGEX "nccl_present\\.cpp$")
endif()

add_library(fulmen STATIC ${sources})
add_library(fulmen::fulmen ALIAS fulmen)
fulmen_compile(fulmen)

target_compile_features(fulmen PUBLIC cxx_std_20)
target_include_directories(
  fulmen
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(fulmen SYSTEM PRIVATE distributed/stand_ins)
target_link_libraries(
  fulmen
  PUBLIC torch Threads::Threads
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> ${CMAKE_DL_LIBS})

if(nccl_headers)
  target_include_directories(fulmen SYSTEM PRIVATE ${nccl_headers})
  # It defines a macro that changes LibTorch's headers.
  set_source_files_properties(devices/nccl_present.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endif()
