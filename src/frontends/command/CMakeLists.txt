# Only the command reads data that a config describes, so no other program has to link those readers.
file(GLOB own_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB data_sources CONFIGURE_DEPENDS ../recipe/data/*.cpp)
list(FILTER data_sources EXCLUDE REGEX "_(absent|present)\\.cpp$")
fulmen_add_program(fulmen_command ${own_sources} ${data_sources})
set_target_properties(
  fulmen_command
  PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON # An installed program finds the libraries that it was linked with.
             OUTPUT_NAME fulmen
             RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tools
             UNITY_BUILD ON
             UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(fulmen_command PRIVATE ../.. ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(fulmen_command PRIVATE fulmen::cli fulmen_json CLI11::CLI11)
foreach(part arrow images netcdf)
  if(TARGET fulmen::${part})
    target_sources(fulmen_command PRIVATE ../recipe/data/${part}_present.cpp)
    target_link_libraries(fulmen_command PRIVATE fulmen::${part})
  else()
    target_sources(fulmen_command PRIVATE ../recipe/data/${part}_absent.cpp)
  endif()
endforeach()
if(TARGET fulmen::arrow)
  target_sources(fulmen_command PRIVATE ../recipe/data/preparation_present.cpp)
endif()
install(TARGETS fulmen_command)

# The report's page goes into the program.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report.css report.html report.js)
file(READ report.css style)
file(READ report.js script)
file(READ report.html page)
file(CONFIGURE OUTPUT report_page.inc CONTENT "R\"page(${page})page\"\n" @ONLY)
