# The C++ in the docs: the tutorial is run, and all the rest is compiled.
file(GLOB_RECURSE pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/*.md)
list(PREPEND pages ${PROJECT_SOURCE_DIR}/README.md)
add_custom_command(
  OUTPUT snippets.cpp tutorial.cpp
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/extract.py ${pages}
  DEPENDS extract.py ${pages})

add_library(doc_snippets OBJECT snippets.cpp)
fulmen_compile(doc_snippets)
target_compile_options(doc_snippets PRIVATE -Wno-return-type -Wno-shadow -Wno-unused -Wno-unused-parameter)
target_include_directories(doc_snippets PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(doc_snippets PRIVATE fulmen::fulmen)

fulmen_add_program(tutorial tutorial.cpp)
set_target_properties(doc_snippets tutorial PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
