#include "command/array_data.h"

#include <iomanip>

#include "core/text.h"

namespace fulmen::detail {
namespace {

/// From an .npz file, or from a folder of .npy files.
StateDict read_arrays(const std::filesystem::path& path, const std::vector<std::string>& wanted) {
  if (lower_case(path.extension()) == ".npy") {
    throw Error("cannot read ", path, ": it is a single array; give an .npz file, or a folder with ",
                wanted.front(), ".npy in it");
  }
  if (!std::filesystem::is_directory(path)) return read_npz(path, wanted);
  StateDict arrays;
  for (const std::string& name : wanted) {
    if (!arrays.contains(name)) arrays.insert(name, read_npy(path / (name + ".npy")));
  }
  return arrays;
}

}  // namespace

ArrayData::ArrayData(Options options, const std::vector<std::string>& model_inputs, bool returns_loss)
    : options_(std::move(options)), returns_loss_(returns_loss) {
  if (returns_loss_ && model_inputs.size() == options_.inputs.size() + 1)
    options_.inputs.push_back(options_.target);
  if (options_.inputs.empty()) throw Error("data.inputs is empty; name the arrays that the model takes");
  if (options_.inputs.size() < model_inputs.size()) {
    throw Error("the model takes ", join(model_inputs), ", and data.inputs names only ",
                join(options_.inputs), "; name an array for each, as in --data.inputs=[a,b]");
  }
  if (options_.inputs != model_inputs && std::ranges::is_permutation(options_.inputs, model_inputs)) {
    rank_zero_warn(concat("the model takes ", join(model_inputs), " in that order, and gets ",
                          join(options_.inputs),
                          "; change the order of data.inputs, unless you mean to swap them"));
  }
}

Loader<ArrayBatch> ArrayData::load(const std::string& option, const std::filesystem::path& path) const {
  if (path.empty())
    throw Error("there is no data; set --data.", option, " to an .npz file or a folder of .npy files");
  std::vector<std::string> names = options_.inputs;
  const bool has_target = option != "predict" && !returns_loss_;
  if (has_target) names.push_back(options_.target);
  StateDict arrays;
  try {
    arrays = read_arrays(path, names);
  } catch (const Error& error) {
    throw Error("data.", option, " needs the arrays ", join(names),
                ", from data.inputs and data.target: ", error.what());
  }
  ArrayBatch all;
  const at::Tensor& first = arrays[names.front()];
  for (const std::string& name : names) {
    const at::Tensor& array = arrays[name];
    if (array.dim() == 0 || array.size(0) == 0 || array.size(0) != first.size(0)) {
      throw Error("in ", path, ", ", name, " is ", tensor_text(array),
                  array.is_same(first) ? "" : concat(" and ", names.front(), " is ", tensor_text(first)),
                  "; each array needs a row for each sample, and there must be samples");
    }
    all.inputs.push_back(array);
  }
  if (has_target) {
    all.target = all.inputs.back();
    all.inputs.pop_back();
  }
  return tensor_loader(all, {.batch_size = options_.batch_size,
                             .drop_last = options_.drop_last && option == "train",
                             .num_workers = options_.num_workers,
                             .shuffle = options_.shuffle});
}

Loader<ArrayBatch> ArrayData::train_dataloader(Context& /*ctx*/) {
  return load("train", options_.train);
}

Loaders<ArrayBatch> ArrayData::val_dataloader(Context& ctx) {
  if (options_.val.empty() && ctx.stage() == Stage::fit) return {};
  return load("val", options_.val);
}

Loaders<ArrayBatch> ArrayData::test_dataloader(Context& /*ctx*/) {
  return load("test", options_.test);
}

Loaders<ArrayBatch> ArrayData::predict_dataloader(Context& /*ctx*/) {
  return load("predict", options_.predict);
}

}  // namespace fulmen::detail
