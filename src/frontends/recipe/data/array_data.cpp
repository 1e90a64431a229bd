#include "base/core/files.h"
#include "base/core/text.h"
#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {
namespace {

void expect_inputs(const std::vector<std::string>& given, const DataRequest& request) {
  std::vector<std::string> names = given;
  if (request.target_is_input(given.size())) names.push_back(request.options.target.names.front());
  const std::vector<std::string> wanted = request.model_inputs();
  if (names.size() < wanted.size()) {
    throw Error("the model takes ", join(wanted), ", and data.inputs names only ", join(names),
                "; name an array for each, as in --data.inputs=[a,b]");
  }
  if (names != wanted && std::ranges::is_permutation(names, wanted)) {
    rank_zero_warn(concat("the model takes ", join(wanted), " in that order, and gets ", join(names),
                          "; change the order of data.inputs, unless you mean to swap them"));
  }
}

}  // namespace

bool has_arrays(const std::filesystem::path& path) {
  const auto is_array = [](const std::filesystem::path& file) {
    return extension_of(file) == ".npy" || extension_of(file) == ".npz";
  };
  return std::filesystem::is_directory(path) ? std::ranges::any_of(visible_entries(path), is_array)
                                             : is_array(path);
}

StateDict read_arrays(const std::filesystem::path& path, const std::vector<std::string>& wanted) try {
  if (extension_of(path) == ".npy") {
    throw Error("cannot read ", path, ": it is a single array; give an .npz file, or a folder with ",
                wanted.front(), ".npy in it, or set data.tokens.length if it holds tokens");
  }
  if (!std::filesystem::is_directory(path)) return read_npz(path, wanted);
  StateDict arrays;
  for (const std::string& name : wanted) {
    if (!arrays.contains(name)) arrays.insert(name, read_npy(path / (name + ".npy")));
  }
  return arrays;
} catch (const Error& error) {
  throw Error("the data needs the arrays ", join(wanted),
              ", from data.inputs and data.target: ", error.what());
}

Samples read_array_data(const DataRequest& request, DataSchema& schema) {
  std::vector<std::string> names = request.options.inputs;
  if (names.empty()) names = {"x"};
  expect_inputs(names, request);
  const std::size_t inputs = names.size();
  const std::vector<std::string>& targets = request.options.target.names;
  request.expect_hidden_targets(names, targets);
  if (request.training_rows) std::tie(schema.columns, schema.targets) = std::tie(names, targets);
  if (request.needs_target(inputs)) std::ranges::copy(targets, std::back_inserter(names));
  const std::size_t used = names.size();
  if (request.predicts) std::ranges::copy(request.options.keep.names, std::back_inserter(names));
  const StateDict arrays = read_arrays(request.path, names);
  std::vector<at::Tensor> all;
  const at::Tensor& first = arrays[names.front()];
  for (const std::string& name : names) {
    const at::Tensor& array = arrays[name];
    if (array.dim() == 0 || array.size(0) == 0 || array.size(0) != first.size(0)) {
      throw Error("in ", request.path, ", ", name, " is ", tensor_text(array),
                  array.is_same(first) ? "" : concat(" and ", names.front(), " is ", tensor_text(first)),
                  "; each array needs a row for each sample, and there must be samples");
    }
    all.push_back(array);
  }
  const auto part = [&](std::ptrdiff_t begin, std::ptrdiff_t end) {
    return std::vector(all.begin() + begin, all.begin() + end);
  };
  const auto first_target = static_cast<std::ptrdiff_t>(inputs);
  Samples samples =
      samples_in({part(0, first_target), part(first_target, static_cast<std::ptrdiff_t>(used))});
  for (std::size_t i = used; i < all.size(); ++i)
    samples.labels.push_back({.name = names[i], .numbers = all[i]});
  return samples;
}

}  // namespace fulmen::detail
