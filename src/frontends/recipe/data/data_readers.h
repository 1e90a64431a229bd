#pragma once

#include "frontends/recipe/data/data_schema.h"
#include "frontends/recipe/model/file_model.h"

// A reader for each format of the command's data.
namespace fulmen::detail {

using ArrayBatch = c::Batch;

struct DataRequest {
  /// With nothing left out that has a default.
  const DataOptions& options;
  std::filesystem::path path;
  FileModel& model;
  bool predicts = false;
  /// Only for the training data: of that many samples, the numbers of those that are trained on.
  std::function<at::Tensor(std::int64_t)> training_rows = {};

  bool has_loss(Loss loss) const { return model.options().loss == loss; }
  std::vector<std::string> model_inputs() const;
  /// A model that returns its loss gets the target if it has one more input than the data gives.
  bool target_is_input(std::size_t given) const {
    return has_loss(Loss::output) && model.inputs().size() == given + 1;
  }
  bool needs_target(std::size_t given) const {
    if (target_is_input(given)) return !predicts || !model.predicts_from(given);
    return !has_loss(Loss::output) && !predicts;
  }
  /// Throws if a target is among the `inputs`, unless they are the same, as an autoencoder's are.
  void expect_hidden_targets(const std::vector<std::string>& inputs,
                             const std::vector<std::string>& targets) const;
  /// Throws if the model has too few `logits` for those classes.
  static void expect_logit_for_each(const std::vector<std::string>& classes,
                                    std::optional<std::int64_t> logits);
};

/// Data that has been read once.
struct Samples {
  std::function<Loader<ArrayBatch>(const LoaderOptions& options, bool training)> loader;
  /// What tells the rows of predictions apart.
  std::vector<TableColumn> labels = {};
};

inline Samples samples_in(const ArrayBatch& all) {
  return {[all](const LoaderOptions& options, bool) { return tensor_loader(all, options); }};
}

/// These fill in what `schema` leaves open.
Samples read_array_data(const DataRequest& request, DataSchema& schema);
Samples read_image_data(const DataRequest& request, DataSchema& schema);
Samples read_series_data(const DataRequest& request, DataSchema& schema);
Samples read_table_data(const DataRequest& request, DataSchema& schema);
Samples read_token_data(const DataRequest& request, DataSchema& schema);

/// Whether it is an .npz or .npy file, or a folder with any.
bool has_arrays(const std::filesystem::path& path);
/// From an .npz file, or from a folder of .npy files.
StateDict read_arrays(const std::filesystem::path& path, const std::vector<std::string>& wanted);
Series read_netcdf_series(const std::filesystem::path& path, const std::vector<std::string>& variables,
                          const DataOptions& options);

/// These two need Arrow as well.
std::vector<std::string> columns_of_table(const std::filesystem::path& path);
void write_parquet_file(const std::vector<TableColumn>& columns, const std::filesystem::path& path);

}  // namespace fulmen::detail
