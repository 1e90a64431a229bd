// read_series CASES RESULTS: reads NetCDF files as the list in CASES says. A result is a dictionary, or the
// text of an error.
#include <fulmen/fulmen.h>
#include <fulmen/netcdf/netcdf.h>

#include "cases.h"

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

int main(int argc, char** argv) {
  return fulmen::testing::run_cases(argc, argv, result_of);
}
