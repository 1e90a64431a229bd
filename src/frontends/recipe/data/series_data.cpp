#include <iomanip>

#include "base/core/text.h"
#include "data/loaders/windows.h"
#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {
namespace {

/// Each array is a variable, with time in its first dimension.
Series series_of_arrays(const std::filesystem::path& path, const std::vector<std::string>& names) {
  const std::vector<at::Tensor> arrays = [&] {
    const StateDict all = read_arrays(path, names);
    std::vector<at::Tensor> own;
    std::ranges::transform(names, std::back_inserter(own),
                           [&](const std::string& name) { return all[name]; });
    return own;
  }();
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (arrays[i].dim() > 0 && !arrays[i].is_complex() && arrays[i].sizes() == arrays.front().sizes())
      continue;
    throw Error("in ", path, ", ", names[i], " is ", tensor_text(arrays[i]), " and ", names.front(), " is ",
                tensor_text(arrays.front()), "; a series needs real arrays of one shape, with time first");
  }
  const auto read = [arrays](std::int64_t first, std::int64_t count) {
    std::vector<at::Tensor> channels;
    channels.reserve(arrays.size());
    for (const at::Tensor& array : arrays) channels.push_back(array.narrow(0, first, count).to(at::kDouble));
    return torch::stack(channels, 1);
  };
  return {.channels = names, .length = arrays.front().size(0), .read = read};
}

std::vector<std::int64_t> channels_of(const std::vector<std::string>& variables, const Series& series) {
  std::vector<std::int64_t> channels;
  for (const std::string& name : variables) {
    for (std::int64_t i = 0; i < std::ssize(series.channels); ++i) {
      if (series.channels[i] == name) channels.push_back(i);
    }
  }
  return channels;
}

std::vector<std::string> names_of(const std::vector<std::int64_t>& channels, const Series& series) {
  std::vector<std::string> names;
  names.reserve(channels.size());
  for (const std::int64_t channel : channels) names.push_back(series.channels[channel]);
  return names;
}

/// `inputs` and `targets` have the variable of each channel.
Rollout rollout_of(const WindowSection& window, const std::vector<std::string>& inputs,
                   const std::vector<std::string>& targets) {
  const OptionCheck check("data.window");
  for (const auto& [name, steps] :
       {std::pair("future", window.future), {"past", window.past}, {"rollout", window.rollout}})
    check.that(steps.value_or(1) >= 1 && steps.value_or(1) <= 1'000'000, name, steps.value_or(1),
               "from 1 to a million");
  Rollout rollout{.future = window.future.value_or(1),
                  .past = window.past.value_or(1),
                  .steps = window.rollout.value_or(1),
                  .sources = {},
                  .target_channels = std::ssize(targets)};
  for (auto input = inputs.begin(); input != inputs.end(); ++input) {
    const auto same = std::ranges::find(targets, *input);
    const auto level = std::count(inputs.begin(), input, *input) %
                       std::max<std::ptrdiff_t>(std::ranges::count(targets, *input), 1);
    rollout.sources.push_back(same != targets.end() ? same - targets.begin() + level : -1);
  }
  return rollout;
}

void expect_like_training_data(const Series& series, const SeriesSchema& trained,
                               const std::filesystem::path& path) {
  for (const auto& [name, description] : series.descriptions) {
    const auto known = trained.descriptions.find(name);
    if (known == trained.descriptions.end() || known->second == description) continue;
    throw Error("in ", path, ", ", std::quoted(printable(name)), " is ", description,
                ", and in the training data it is ", printable(known->second), "; convert it to that");
  }
  if (!series.interval || !trained.interval ||
      std::abs(*series.interval - *trained.interval) <= *trained.interval / 8)
    return;
  throw Error("the steps of ", path, " are ", *series.interval, " s apart, and those of the training data ",
              *trained.interval, " s; resample it to that");
}

}  // namespace

Samples read_series_data(const DataRequest& request, DataSchema& schema) {
  const DataOptions& options = request.options;
  if (options.inputs.empty())
    throw Error("the data ", request.path, " is a series; name its variables, as in --data.inputs=[u,v]");
  if (!options.keep.names.empty())
    throw Error("data.keep names columns or arrays, which windows have not; leave it out");
  const bool has_target = request.needs_target(1);
  // Data to predict need not have a variable that is only a target.
  const bool knows_targets = !has_target && !request.training_rows &&
                             options.target.names == schema.targets && !schema.series.target_channels.empty();
  std::vector<std::string> variables;
  for (const auto* names : {&options.inputs, knows_targets ? &options.inputs : &options.target.names}) {
    std::ranges::copy_if(*names, std::back_inserter(variables),
                         [&](const std::string& name) { return std::ranges::count(variables, name) == 0; });
  }
  DataOptions reading = options;
  if (!request.training_rows && !reading.grid_dimensions)
    reading.grid_dimensions = schema.series.grid_dimensions;
  const Series series = has_arrays(request.path) ? series_of_arrays(request.path, variables)
                                                 : read_netcdf_series(request.path, variables, reading);
  const std::vector<std::int64_t> inputs = channels_of(options.inputs, series);
  const std::vector<std::int64_t> targets = channels_of(options.target.names, series);
  const std::vector<std::string> target_channels =
      knows_targets ? schema.series.target_channels : names_of(targets, series);
  const Rollout rollout = rollout_of(options.window, names_of(inputs, series), target_channels);
  request.model.take_windows(rollout);
  if (request.training_rows) {
    std::tie(schema.columns, schema.targets) = std::tie(options.inputs, options.target.names);
    schema.series = {
        .window = {rollout.future, rollout.past, rollout.steps, options.window.stride.value_or(1)},
        .grid_dimensions = series.length > 0 ? series.read(0, 1).dim() - 2 : 0,
        .time_dimension = options.time_dimension,
        .target_channels = target_channels,
        .descriptions = series.descriptions,
        .interval = series.interval};
  }
  expect_like_training_data(series, schema.series, request.path);

  const std::int64_t forced = rollout.needs_forcing() ? (rollout.steps - 1) * rollout.future : 0;
  const SeriesWindows windows(series, {.future = has_target ? rollout.steps * rollout.future : forced,
                                       .past = rollout.past,
                                       .stride = options.window.stride.value_or(1)});
  const auto get = [=, of_inputs = torch::tensor(inputs),
                    of_targets = torch::tensor(targets, at::kLong)](std::int64_t index) {
    const torch::data::Example<> window = windows(index);
    ArrayBatch sample{{window.data.index_select(1, of_inputs).flatten(0, 1)}, {}};
    if (forced > 0)
      sample.inputs.push_back(window.target.narrow(0, 0, forced).index_select(1, of_inputs).flatten(0, 1));
    if (has_target) sample.targets = {window.target.index_select(1, of_targets).flatten(0, 1)};
    return sample;
  };
  Samples samples{
      [get, size = windows.size(), overlap = windows.overlap()](const LoaderOptions& loading, bool) {
        return with_overlap(dataset_loader(size, get, loading), overlap);
      }};
  if (!request.predicts) return samples;
  std::vector<std::int64_t> steps(static_cast<std::size_t>(windows.size()));
  for (std::int64_t i = 0; i < windows.size(); ++i) steps[i] = windows.first_step_of(i) + rollout.past;
  samples.labels.push_back({.name = "step", .numbers = torch::tensor(steps)});
  return samples;
}

}  // namespace fulmen::detail
