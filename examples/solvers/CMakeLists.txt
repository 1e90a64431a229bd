# A project of its own, as a solver's would be. It needs no C++ compiler.
cmake_minimum_required(VERSION 3.25)
project(solvers C Fortran)
find_package(fulmen REQUIRED)
find_package(MPI REQUIRED COMPONENTS Fortran)

add_executable(heat heat.f90)
target_link_libraries(heat PRIVATE fulmen::fortran MPI::MPI_Fortran)

add_executable(pendulum pendulum.c)
target_link_libraries(pendulum PRIVATE fulmen::c m)
