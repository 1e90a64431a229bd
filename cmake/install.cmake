include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fulmen)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/fulmenConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS fulmen EXPORT fulmenTargets)
install(DIRECTORY include/fulmen TYPE INCLUDE)
install(EXPORT fulmenTargets NAMESPACE fulmen:: DESTINATION ${package_dir})
install(FILES cmake/fulmenConfig.cmake ${PROJECT_BINARY_DIR}/fulmenConfigVersion.cmake DESTINATION ${package_dir})
