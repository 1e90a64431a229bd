// read_series CASES RESULTS: reads NetCDF files as the list in CASES says. A result is a dictionary, or the
// text of an error.
#include <iostream>

#include <fulmen/fulmen.h>
#include <fulmen/netcdf/netcdf.h>

namespace {

using fulmen::from_value;
using fulmen::to_value;
using fulmen::Value;

Value result_of(const Value& task) {
  const fulmen::Series series =
      fulmen::read_netcdf(from_value<std::vector<std::filesystem::path>>(task.at("files")),
                          from_value<std::vector<std::string>>(task.at("variables")),
                          {.dtype = at::kDouble, .time_dimension = task.at("time_dimension").as_string()});
  std::vector<at::Tensor> steps;
  for (const auto& batch : fulmen::window_loader(series, {.future = 0}, {.num_workers = 2}).epoch())
    steps.push_back(batch.data[0]);
  return Value::Dict{{"at_once", series.read(0, series.length)},
                     {"breaks", to_value(series.breaks)},
                     {"by_steps", torch::cat(steps)},
                     {"channels", to_value(series.channels)}};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw fulmen::Error("usage: read_series CASES RESULTS");
  Value::List results;
  const Value cases = fulmen::read_checkpoint(argv[1]);
  for (const Value& task : cases.as_list()) {
    try {
      results.push_back(result_of(task));
    } catch (const fulmen::Error& error) {
      results.emplace_back(std::string(error.what()));
    }
  }
  fulmen::write_checkpoint(results, argv[2]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
