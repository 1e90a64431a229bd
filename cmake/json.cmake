# Defines fulmen_json: the headers of nlohmann_json, which stay private to Fulmen's own targets.

add_library(fulmen_json INTERFACE IMPORTED)
if(NOT TARGET nlohmann_json::nlohmann_json)
  find_package(nlohmann_json 3.11 QUIET)
endif()
if(TARGET nlohmann_json::nlohmann_json)
  target_link_libraries(fulmen_json INTERFACE nlohmann_json::nlohmann_json)
  return()
endif()

set(fulmen_json_SOURCE_DIR ${PROJECT_SOURCE_DIR}/third_party/json)
if(NOT EXISTS ${fulmen_json_SOURCE_DIR}/include/nlohmann/json.hpp)
  set(json_url https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz)
  message(NOTICE "nlohmann_json is not installed, so CMake fetches ${json_url}. "
                 "With no network, unpack that file in ${PROJECT_SOURCE_DIR}/third_party.")
  include(FetchContent)
  # SOURCE_SUBDIR keeps its CMakeLists.txt out, whose targets could clash with a user's own copy.
  FetchContent_Declare(
    fulmen_json
    URL ${json_url}
    URL_HASH SHA256=42f6e95cad6ec532fd372391373363b62a14af6d771056dbfc86160e6dfff7aa
    SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(fulmen_json)
endif()
target_include_directories(fulmen_json INTERFACE ${fulmen_json_SOURCE_DIR}/include)
