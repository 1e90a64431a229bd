# The shared library holds all of Fulmen that it needs, so a program needs no C++ compiler to use it.
add_library(fulmen_c SHARED api.cpp file_solver_model.cpp optional_parts.cpp)
add_library(fulmen::c ALIAS fulmen_c)
fulmen_compile(fulmen_c)
set_target_properties(
  fulmen_c
  PROPERTIES DEFINE_SYMBOL "" # The precompiled header is made without one.
             EXPORT_NAME c
             INSTALL_RPATH_USE_LINK_PATH ON
             LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map
             SOVERSION 1
             UNITY_BUILD ON)
target_include_directories(fulmen_c PRIVATE ../.. INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(fulmen_c PRIVATE fulmen_handle fulmen fulmen_json)
target_link_options(fulmen_c PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# Not every linker follows its search path to LibTorch, as the loader will.
target_link_options(fulmen_c INTERFACE LINKER:--allow-shlib-undefined)
install(TARGETS fulmen_c EXPORT fulmenCTargets)
install(EXPORT fulmenCTargets NAMESPACE fulmen:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/fulmen)

# Each of these holds its own copy of what it takes from Fulmen. optional_parts.h says what they are for.
function(add_optional_part name library)
  add_library(fulmen_c_${name} MODULE parts/${name}.cpp)
  fulmen_compile(fulmen_c_${name})
  set_target_properties(
    fulmen_c_${name}
    PROPERTIES DEFINE_SYMBOL ""
               INSTALL_RPATH_USE_LINK_PATH ON
               LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/fulmen
               LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/parts/exports.map
               OUTPUT_NAME fulmen_${name})
  target_include_directories(fulmen_c_${name} PRIVATE ../..)
  target_link_libraries(fulmen_c_${name} PRIVATE ${library})
  target_link_options(fulmen_c_${name} PRIVATE LINKER:--as-needed,--gc-sections
                                               LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/parts/exports.map)
  add_dependencies(fulmen_c fulmen_c_${name})
  install(TARGETS fulmen_c_${name} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/fulmen)
endfunction()

add_optional_part(yaml fulmen_cli)
if(TARGET fulmen_mlflow)
  add_optional_part(mlflow fulmen_cli)
endif()
if(TARGET fulmen_arrow)
  add_optional_part(object_store fulmen_arrow)
endif()

cmake_path(RELATIVE_PATH CMAKE_INSTALL_PREFIX BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig OUTPUT_VARIABLE up)
configure_file(fulmen.pc.in fulmen.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/fulmen.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
