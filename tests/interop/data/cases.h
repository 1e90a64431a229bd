#pragma once

#include <functional>
#include <iostream>

#include <fulmen/fulmen.h>

namespace fulmen::testing {

/// The `main` of "PROGRAM CASES RESULTS". A case that is refused has the error's text as its result.
inline int run_cases(int argc, char** argv, const std::function<Value(const Value&)>& result_of) try {
  if (argc != 3) throw Error("usage: ", argv[0], " CASES RESULTS");
  Value::List results;
  const Value cases = read_checkpoint(argv[1]);
  for (const Value& task : cases.as_list()) {
    try {
      results.push_back(result_of(task));
    } catch (const Error& error) {
      results.emplace_back(std::string(error.what()));
    }
  }
  write_checkpoint(results, argv[2]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

}  // namespace fulmen::testing
