fulmen_add_program(bench_loops loops.cpp)
target_link_libraries(bench_loops PRIVATE fashion_data)
fulmen_add_program(bench_costs costs.cpp)
