#pragma once

#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {

/// The loaders that the `data` section describes.
class FileData : public DataModule<ArrayBatch> {
 public:
  FileData(DataOptions options, ModelNeeds model);

  Value run_identity() const override;
  Loader<ArrayBatch> train_dataloader(Context& ctx) override;
  Loaders<ArrayBatch> val_dataloader(Context& ctx) override;
  Loaders<ArrayBatch> test_dataloader(Context& ctx) override;
  Loaders<ArrayBatch> predict_dataloader(Context& ctx) override;

 private:
  /// `option` is the one that gave the path.
  MakeLoader read(const std::string& option, const std::filesystem::path& path);
  Loader<ArrayBatch> evaluation_loader(const std::string& option, const std::filesystem::path& path);
  /// From `data.train`, less the other's part if `data.val_fraction` is set.
  Loader<ArrayBatch> part_of_training_data(bool training);
  LoaderOptions loader_options(bool training) const;

  DataOptions options_;
  ModelNeeds model_;
  DataSchema schema_;
  MakeLoader training_data_;
};

}  // namespace fulmen::detail
