include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fulmen)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/fulmenConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(DIRECTORY include/fulmen TYPE INCLUDE)
install(EXPORT fulmenTargets NAMESPACE fulmen:: DESTINATION ${package_dir})
file(RELATIVE_PATH fortran_source ${CMAKE_INSTALL_FULL_LIBDIR}/cmake/fulmen ${CMAKE_INSTALL_FULL_DATADIR}/fulmen/fulmen.F90)
configure_file(cmake/fulmenConfig.cmake.in fulmenConfig.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/fulmenConfig.cmake ${PROJECT_BINARY_DIR}/fulmenConfigVersion.cmake cmake/libtorch.cmake
              cmake/fortran.cmake cmake/precompile.cmake cmake/readers.cmake DESTINATION ${package_dir})
