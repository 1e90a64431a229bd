# A project of its own, as a solver's would be. It needs no C++ compiler.
cmake_minimum_required(VERSION 3.25)
project(solvers C Fortran)
find_package(fulmen REQUIRED)
find_package(MPI REQUIRED COMPONENTS Fortran)

foreach(name adjoint heat)
  add_executable(${name} ${name}.f90)
  target_link_libraries(${name} PRIVATE fulmen::fortran MPI::MPI_Fortran)
endforeach()

add_executable(pendulum pendulum.c)
target_link_libraries(pendulum PRIVATE fulmen::c m)
