"""The build's choice of nccl.h, beside a stand-in for a LibTorch that has NCCL 2.27."""

import re
from pathlib import Path

import pytest
from jobs import ROOT, Job

PROJECT = f"""cmake_minimum_required(VERSION 3.25)
project(choice CXX)
add_library(fulmen::libtorch INTERFACE IMPORTED)
target_sources(fulmen::libtorch INTERFACE ${{CMAKE_CURRENT_SOURCE_DIR}}/version.cpp)
include("{ROOT}/cmake/nccl.cmake")
set(CMAKE_FIND_USE_CMAKE_ENVIRONMENT_PATH OFF)
set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)
file(GLOB places nccl-*)
fulmen_find_fitting_nccl(folder ${{places}})
message("chosen: [${{folder}}]")
"""
VERSION = """#include <cstdint>
namespace torch::cuda::nccl { std::uint64_t version() { return 2ULL << 32 | 27 << 16 | 5; } }
"""


@pytest.mark.parametrize(("minors", "chosen"), [((26, 27), "nccl-27"), ((9, 26), "")])
def test_an_older_header_is_passed_over(minors, chosen):
    Path("CMakeLists.txt").write_text(PROJECT)
    Path("version.cpp").write_text(VERSION)
    for minor in minors:
        Path(f"nccl-{minor}").mkdir()
        Path(f"nccl-{minor}/nccl.h").write_text(f"#define NCCL_MAJOR 2\n#define NCCL_MINOR {minor}\n")
    job = Job("cmake", "-B", "build", "-G", "Ninja").succeed()
    assert Path(re.search(r"chosen: \[(.*)\]", job.err)[1]).name == chosen
    assert ("Found no nccl.h of version 2.27" in job.err) == (not chosen)
