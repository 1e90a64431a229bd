# Sets `result` to the folders that LibTorch's NCCL header needs, or to nothing if there is no such header to use.
function(fulmen_find_nccl_headers result)
  set(${result} "" PARENT_SCOPE)
  if(NOT EXISTS ${fulmen_libtorch_root}/lib/libtorch_cuda.so)
    return()
  endif()
  # pip keeps them in packages beside torch, conda in its targets folder, and the rest come with the toolkit.
  file(GLOB places ${fulmen_libtorch_root}/../nvidia/*/include ${fulmen_libtorch_root}/targets/*/include)
  list(APPEND places ${CUDAToolkit_ROOT}/include $ENV{CUDA_HOME}/include /usr/local/cuda/include)
  fulmen_find_fitting_nccl(folders ${places})
  if(NOT folders)
    return()
  endif()
  foreach(header cuda_runtime.h crt/host_defines.h cublas_v2.h cusparse.h nv/target)
    unset(folder)
    find_path(folder ${header} HINTS ${places} NO_CACHE)
    if(NOT folder)
      message(WARNING "Found no ${header}, so gradients will travel between GPUs by way of the CPU; "
                      "to use NCCL, add the folder that has it to CMAKE_INCLUDE_PATH")
      return()
    endif()
    list(APPEND folders ${folder})
  endforeach()
  set(${result} ${folders} PARENT_SCOPE)
endfunction()

# LibTorch's classes hold a struct of nccl.h, which grows from one release to the next. With an older header, LibTorch would
# write past their end.
function(fulmen_find_fitting_nccl result)
  set(${result} "" PARENT_SCOPE)
  try_run(
    status built SOURCE_FROM_CONTENT nccl_version.cpp [[
      #include <cstdint>
      #include <iostream>
      namespace torch::cuda::nccl { std::uint64_t version(); }
      int main() {
        const std::uint64_t version = torch::cuda::nccl::version();
        std::cout << (version >> 32) << '.' << (version >> 16 & 0xffff);
      }]]
    NO_CACHE LINK_LIBRARIES fulmen::libtorch RUN_OUTPUT_STDOUT_VARIABLE wanted)
  if(NOT built OR NOT status EQUAL 0)
    message(WARNING "Cannot ask LibTorch for its version of NCCL, so gradients will travel between GPUs by way of the CPU")
    return()
  endif()
  find_path(fitting nccl.h HINTS ${ARGN} NO_CACHE VALIDATOR fulmen_nccl_fits)
  if(NOT fitting)
    message(WARNING "Found no nccl.h of version ${wanted} or later, as LibTorch has, so gradients will travel between GPUs by way "
                    "of the CPU; to use NCCL, add the folder that has it to CMAKE_INCLUDE_PATH")
    return()
  endif()
  set(${result} ${fitting} PARENT_SCOPE)
endfunction()

function(fulmen_nccl_fits verdict folder)
  file(STRINGS ${folder}/nccl.h lines REGEX "^#define NCCL_(MAJOR|MINOR) ")
  string(REGEX REPLACE "[^0-9]*([0-9]+)[^0-9]+([0-9]+).*" "\\1.\\2" version "${lines}")
  if(NOT version VERSION_GREATER_EQUAL wanted)
    message(STATUS "Passing over ${folder}/nccl.h, whose version ${version} is older than LibTorch's ${wanted}")
    set(${verdict} FALSE PARENT_SCOPE)
  endif()
endfunction()
