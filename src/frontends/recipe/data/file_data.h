#pragma once

#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {

/// The loaders that the `data` section describes.
class FileData : public DataModule<ArrayBatch> {
 public:
  /// But in a fit, a setting that is left out says nothing of which run is meant. For its `schema` alone, it
  /// reads no data.
  enum class Use : std::uint8_t { fit, evaluation, schema };

  FileData(DataOptions options, FileModel& model, Use use);

  const DataSchema& schema() const { return schema_; }
  /// Of the data that has been predicted.
  const std::vector<TableColumn>& labels() const { return evaluated_.labels; }

  /// Reads what is to be predicted, for a caller whose ranks have done that in processes of their own.
  void read_labels();

  Value run_identity() const override;
  Value save_schema() const override { return to_value(schema_); }
  void load_schema(const Value& schema) override;
  void setup(Context& ctx) override;
  Loader<ArrayBatch> train_dataloader(Context& ctx) override;
  Loaders<ArrayBatch> val_dataloader(Context& ctx) override;
  Loaders<ArrayBatch> test_dataloader(Context& ctx) override;
  Loaders<ArrayBatch> predict_dataloader(Context& ctx) override;

 private:
  /// Takes on what the fit of `model.weights`, or of an exported `model.file`, has settled.
  void inherit_schema();
  /// A checkpoint of version 1 leaves the format and its settings to the config.
  void complete_schema();
  /// Throws unless the checkpoint's weights have never been trained on what is to validate them.
  void keep_split();
  Samples read(const DataRequest& request, DataFormat format);
  /// `option` is the one that gave the path.
  Samples read_held_out(std::string_view option, const std::filesystem::path& path);
  /// `DataRequest::training_rows`.
  at::Tensor training_rows(std::int64_t samples) const;
  void read_training_data();
  /// The training part and the validation part.
  template <class Rows>
  std::array<Loader<Rows>, 2> parts_of(const Loader<Rows>& all) const;
  Loader<ArrayBatch> training_part(const LoaderOptions& options, bool augmented) const;
  LoaderOptions loader_options(bool training) const;

  DataOptions options_;
  FileModel& model_;
  Use use_;
  DataSchema schema_;
  bool has_checkpoint_ = false;
  /// Whether the weights have been trained on `data.train`, or on an earlier form of it.
  bool knows_data_ = false;
  Samples training_;
  /// The training data is read anew each further time that it is asked for.
  bool has_given_training_ = false;
  /// What an evaluation runs on.
  Samples evaluated_;
};

}  // namespace fulmen::detail
