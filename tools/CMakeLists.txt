fulmen_add_program(fulmen-inspect inspect.cpp)
install(TARGETS fulmen-inspect)
