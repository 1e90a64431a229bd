include(CMakeFindDependencyMacro)
find_dependency(Torch)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/fulmenTargets.cmake)
