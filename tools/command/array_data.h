#pragma once

#include <fulmen/fulmen.h>

namespace fulmen::detail {

struct ArrayBatch {
  std::vector<at::Tensor> inputs;
  /// Undefined in a prediction, and for a model that returns its loss.
  at::Tensor target;
  FULMEN_FIELDS(inputs, target)
};

/// The `data` section: NumPy's arrays, with a row for each sample.
class ArrayData : public DataModule<ArrayBatch> {
 public:
  struct Options {
    std::int64_t batch_size = 32;
    bool drop_last = false;
    std::vector<std::string> inputs = {"x"};
    std::int64_t num_workers = 0;
    std::filesystem::path predict;
    bool shuffle = true;
    std::string target = "y";
    std::filesystem::path test;
    std::filesystem::path train;
    std::filesystem::path val;
    FULMEN_FIELDS(batch_size, drop_last, inputs, num_workers, predict, shuffle, target, test, train, val)
  };

  /// A model that returns its loss gets the target too, if it has one more input.
  ArrayData(Options options, const std::vector<std::string>& model_inputs, bool returns_loss);

  Loader<ArrayBatch> train_dataloader(Context& ctx) override;
  Loaders<ArrayBatch> val_dataloader(Context& ctx) override;
  Loaders<ArrayBatch> test_dataloader(Context& ctx) override;
  Loaders<ArrayBatch> predict_dataloader(Context& ctx) override;

 private:
  Loader<ArrayBatch> load(const std::string& option, const std::filesystem::path& path) const;

  Options options_;
  bool returns_loss_;
};

}  // namespace fulmen::detail
