#include "frontends/recipe/data/file_data.h"

#include "base/core/dicts.h"
#include "base/core/files.h"
#include "base/core/fingerprint.h"
#include "base/core/text.h"

namespace fulmen::detail {
namespace {

DataFormat format_of(const std::filesystem::path& path, const DataOptions& options) {
  if (options.format) return *options.format;
  if (options.tokens.length) return DataFormat::tokens;
  const std::vector<std::filesystem::path> files =
      std::filesystem::is_directory(path) ? files_under(path) : std::vector{path};
  const auto has = [&](const std::set<std::string>& extensions) {
    return std::ranges::any_of(
        files, [&](const std::filesystem::path& file) { return extensions.contains(extension_of(file)); });
  };
  if (has({".npy", ".npz"})) return DataFormat::arrays;
  // A folder of tables may have a plot, and one of classes may have a list.
  const bool is_flat = std::ranges::all_of(
      files, [&](const std::filesystem::path& file) { return file.parent_path() / "" == path / ""; });
  if (has({".jpeg", ".jpg", ".png"}) &&
      (!is_flat || !has({".arrow", ".csv", ".feather", ".gz", ".parquet", ".tsv"})))
    return DataFormat::images;
  return has({".bin"}) ? DataFormat::tokens : DataFormat::table;
}

}  // namespace

FileData::FileData(DataOptions options, ModelNeeds model)
    : options_(std::move(options)), model_(std::move(model)) {
  register_state("schema", schema_);
  if (!options_.val_fraction) return;
  const double share = *options_.val_fraction;
  OptionCheck("data").that(share > 0 && share < 1, "val_fraction", share, "between 0 and 1");
  if (!options_.val.empty()) throw Error("both data.val and data.val_fraction are set; leave one out");
}

Value FileData::run_identity() const {
  if (options_.train.empty()) return {};
  Value facts = without(to_value(options_), {"batch_size", "num_workers", "predict", "test", "train", "val"});
  const auto contents = [](const std::filesystem::path& path) {
    std::error_code ignored;  // A machine that only predicts need not have them.
    return std::filesystem::exists(path, ignored) ? Value(fingerprint_of_files(path)) : Value(Value::Dict());
  };
  facts["train"] = contents(options_.train);
  return Value::Dict{{"data", facts}, {"validation", Value::Dict{{"data", contents(options_.val)}}}};
}

MakeLoader FileData::read(const std::string& option, const std::filesystem::path& path) {
  if (path.empty()) throw Error("there is no data; set --data.", option, " to a file or a folder");
  const DataRequest request{
      .options = options_, .path = path, .model = model_, .predicts = option == "predict"};
  const DataFormat format = format_of(path, options_);
  if (format == DataFormat::arrays) return read_array_data(request);
  if (format == DataFormat::tokens) return read_token_data(request);

  if (!options_.classes.empty()) schema_.classes = options_.classes;
  if (!options_.inputs.empty()) schema_.columns = options_.inputs;
  const bool knew_classes = !schema_.classes.empty();
  // Other data may lack some classes, or have its columns in another order.
  const bool is_open = format == DataFormat::table && schema_.columns.empty();
  const bool lacks_classes =
      !knew_classes && !request.predicts && (format == DataFormat::images || request.model.target_is_class);
  if ((is_open || lacks_classes) && option != "train" && !options_.train.empty() && !training_data_) {
    training_data_ = read("train", options_.train);
    return read(option, path);
  }
  MakeLoader data =
      format == DataFormat::images ? read_image_data(request, schema_) : read_table_data(request, schema_);
  if ((!knew_classes || request.predicts) && !schema_.classes.empty()) {
    rank_zero_info("the classes, from number 0 on, are " + printable(join(schema_.classes, 100)));
  }
  return data;
}

LoaderOptions FileData::loader_options(bool training) const {
  return {.batch_size = options_.batch_size,
          .drop_last = options_.drop_last && training,
          .num_workers = options_.num_workers,
          .shuffle = options_.shuffle};
}

Loader<ArrayBatch> FileData::evaluation_loader(const std::string& option, const std::filesystem::path& path) {
  return read(option, path)(loader_options(false), false);
}

Loader<ArrayBatch> FileData::part_of_training_data(bool training) {
  if (!training_data_) training_data_ = read("train", options_.train);
  Loader<ArrayBatch> all = training_data_(loader_options(training), training);
  if (!options_.val_fraction) return all;
  return random_split(all, {1 - *options_.val_fraction, *options_.val_fraction})[training ? 0 : 1];
}

Loader<ArrayBatch> FileData::train_dataloader(Context& /*ctx*/) {
  training_data_ = nullptr;  // The Trainer asks again only if it is to reload.
  return part_of_training_data(true);
}

Loaders<ArrayBatch> FileData::val_dataloader(Context& ctx) {
  if (options_.val_fraction) return part_of_training_data(false);
  if (options_.val.empty() && ctx.stage() == Stage::fit) return {};
  return evaluation_loader("val", options_.val);
}

Loaders<ArrayBatch> FileData::test_dataloader(Context& /*ctx*/) {
  return evaluation_loader("test", options_.test);
}

Loaders<ArrayBatch> FileData::predict_dataloader(Context& /*ctx*/) {
  return evaluation_loader("predict", options_.predict);
}

}  // namespace fulmen::detail
