fulmen_add_program(fulmen-inspect inspect.cpp)
target_include_directories(fulmen-inspect PRIVATE ${PROJECT_SOURCE_DIR}/src)
install(TARGETS fulmen-inspect)
