fulmen_add_program(bench_loops loops.cpp)
fulmen_add_program(bench_costs costs.cpp)
fulmen_add_program(bench_products products.cpp)
fulmen_add_program(bench_transports transports.cpp)
