#pragma once

#include <fulmen/c/model.h>

#include "frontends/recipe/data/data_options.h"

// A reader for each format of the command's data.
namespace fulmen::detail {

using ArrayBatch = c::Batch;

/// What the first data settles for all later data. Checkpoints hold it.
struct DataSchema {
  std::vector<std::string> classes;
  std::vector<std::string> columns;
  FULMEN_FIELDS(classes, columns)
};

/// What the model asks of all data.
struct ModelNeeds {
  /// The target may be the last of them.
  std::vector<std::string> inputs;
  bool returns_loss = false;
  /// Whether a window of tokens is its own target.
  bool shifts_labels = false;
  bool target_is_class = false;
};

struct DataRequest {
  const DataOptions& options;
  std::filesystem::path path;
  ModelNeeds model;
  bool predicts = false;

  /// A model that returns its loss gets the target if it has one more input than the data gives.
  bool target_is_input(std::size_t given) const {
    return model.returns_loss && model.inputs.size() == given + 1;
  }
  bool needs_target(std::size_t given) const {
    return target_is_input(given) || (!model.returns_loss && !predicts);
  }

  ArrayBatch batch_of(std::vector<at::Tensor> inputs, const at::Tensor& target) const {
    if (!needs_target(inputs.size())) return {std::move(inputs), {}};
    return {std::move(inputs), {target}};
  }
};

/// Makes loaders of data that has been read once.
using MakeLoader = std::function<Loader<ArrayBatch>(const LoaderOptions& options, bool training)>;

inline MakeLoader loader_of_rows(const ArrayBatch& all) {
  return [all](const LoaderOptions& options, bool) { return tensor_loader(all, options); };
}

MakeLoader read_array_data(const DataRequest& request);
MakeLoader read_token_data(const DataRequest& request);
/// These fill in what `schema` leaves open.
MakeLoader read_image_data(const DataRequest& request, DataSchema& schema);
MakeLoader read_table_data(const DataRequest& request, DataSchema& schema);

}  // namespace fulmen::detail
