#include "frontends/recipe/data/file_data.h"

#include "base/core/dicts.h"
#include "base/core/files.h"
#include "base/core/fingerprint.h"
#include "base/core/text.h"
#include "frontends/recipe/data/description.h"
#include "frontends/recipe/model/settings.h"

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
  if (has({".npy", ".npz"})) return options.window.is_set() ? DataFormat::series : DataFormat::arrays;
  if (has({".nc", ".nc4"})) return DataFormat::series;
  // A folder of tables may have a plot, and one of classes may have a list.
  const bool is_flat = std::ranges::all_of(
      files, [&](const std::filesystem::path& file) { return file.parent_path() / "" == path / ""; });
  if (has({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}) &&
      (!is_flat || !has({".arrow", ".csv", ".feather", ".gz", ".jsonl", ".parquet", ".tsv"})))
    return DataFormat::images;
  return has({".bin"}) ? DataFormat::tokens : DataFormat::table;
}

/// A series' own future is its usual target.
void add_defaults_of_data(DataOptions& options) {
  if (options.target.names.empty() && !options.inputs.empty()) {
    for (const std::filesystem::path& path : {options.train, options.val, options.test, options.predict}) {
      if (!path.empty() && format_of(path, options) == DataFormat::series)
        options.target.names = options.inputs;
    }
  }
  add_defaults(options);
}

/// It is an empty dictionary if there is none, as a machine that only predicts need not have the training
/// data.
Value contents_at(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored) ? Value(fingerprint_of_files(path)) : Value(Value::Dict());
}

void expect_given(std::string_view option, const std::filesystem::path& path) {
  if (path.empty()) throw Error("there is no data; set --data.", option, " to a file or a folder");
}

/// Whether the folder of the training data has the held-out data within it.
bool lies_within(const std::filesystem::path& held_out, const std::filesystem::path& training) {
  if (held_out.empty() || training.empty()) return false;
  const std::filesystem::path relative = normal_path(held_out).lexically_relative(normal_path(training));
  return relative != "." && !leads_out(relative);
}

}  // namespace

FileData::FileData(DataOptions options, FileModel& model, Use use)
    : options_(std::move(options)), model_(model), use_(use) {
  if (!options_.val_fraction) return;
  const double share = *options_.val_fraction;
  OptionCheck("data").that(share > 0 && share < 1, "val_fraction", share, "between 0 and 1");
  if (!options_.val.empty()) throw Error("both data.val and data.val_fraction are set; leave one out");
}

Value FileData::run_identity() const {
  if (options_.train.empty()) return {};
  DataOptions options = options_;
  if (use_ == Use::fit) add_defaults_of_data(options);
  if (use_ != Use::fit)
    options.window.rollout = options.window.stride = std::nullopt;  // Any run can be evaluated with those.
  Value facts =
      Value::Dict{{"data.train", contents_at(options.train)}, {"validation.data", contents_at(options.val)}};
  const auto defaults = flatten(show(DataOptions()));
  for (const auto& setting : flatten(without(
           show(options), {"batch_size", "keep", "num_workers", "predict", "test", "train", "val"}))) {
    if (use_ == Use::fit || std::ranges::count(defaults, setting) == 0)
      facts["data." + setting.first] = setting.second;
  }
  return facts;
}

void FileData::load_schema(const Value& schema) {
  if (schema.is_none()) return;
  from_value(schema, schema_);
  has_checkpoint_ = knows_data_ = true;
  if (!model_.strict_loading && use_ == Use::fit && !options_.classes.empty())
    schema_.classes = options_.classes;  // For a new head.
  schema_.rule(options_);
}

void FileData::inherit_schema() {
  const Value theirs = model_.schema_of_weights(state_key());
  const Value description = model_.description();
  if (!theirs.is_none()) {
    from_value(theirs, schema_);
    knows_data_ = schema_.source == proximate_path(options_.train) ||
                  Value(schema_.fingerprint) == contents_at(options_.train);
  } else if (description.find("format") != nullptr) {
    schema_ = schema_described_by(description);
  } else {
    return;
  }
  if (!model_.strict_loading) {  // A new head may have new targets.
    fill_in(options_.target.names, std::exchange(schema_.targets, {}));
    schema_.classes.clear();
  }
  schema_.rule(options_);
}

void FileData::complete_schema() {
  if (!schema_.is_from_version_1) return;
  if (std::error_code ignored; !options_.format && !std::filesystem::exists(options_.train, ignored))
    throw Error("the checkpoint does not say what kind of data it was trained on; set --data.format");
  add_defaults_of_data(options_);
  schema_.format = format_of(options_.train, options_);
  schema_.allow_missing = options_.allow_missing.value_or(false);
  std::tie(schema_.images, schema_.table, schema_.tokens) =
      std::tie(options_.images, options_.table, options_.tokens);
}

void FileData::keep_split() {
  if (!knows_data_ || schema_.is_from_version_1 || !options_.val.empty()) return;
  if (!schema_.split) {
    if (!options_.val_fraction) return;
    throw Error(
        "data.val_fraction is set, but the checkpoint's weights were trained on all their data; validate on "
        "other data, with data.val");
  }
  take_settled("data.val_fraction", options_.val_fraction, std::optional(schema_.split->fraction));
  take_settled("data.window.rollout", options_.window.rollout, schema_.series.window.rollout);
  take_settled("data.window.stride", options_.window.stride, schema_.series.window.stride);
  take_settled("data.split", options_.split, std::optional(schema_.split->order));
}

void FileData::setup(Context& ctx) {
  if (use_ == Use::schema) {
    complete_schema();
    return;
  }
  const Stage stage = ctx.stage();
  if (!has_checkpoint_) inherit_schema();
  if (stage == Stage::fit || stage == Stage::validate) keep_split();
  add_defaults_of_data(options_);
  if (!options_.classes.empty()) schema_.classes = options_.classes;

  // Other data may lack some classes, or have its columns in another order.
  const auto needs_training_data = [&](const std::filesystem::path& path) {
    if (path.empty() || options_.train.empty()) return false;
    const DataFormat format = format_of(path, options_);
    const bool lacks_classes = schema_.classes.empty() &&
                               (format == DataFormat::images || model_.options().loss == Loss::cross_entropy);
    const bool is_open = format == DataFormat::table &&
                         (schema_.columns.empty() || (options_.prepare == true && schema_.encodings.empty()));
    return is_open || (lacks_classes && (format == DataFormat::images || format == DataFormat::table));
  };
  const auto [option, path] =
      stage == Stage::predict
          ? std::pair("predict", options_.predict)
          : (stage == Stage::test ? std::pair("test", options_.test) : std::pair("val", options_.val));
  const bool is_split = stage == Stage::validate && options_.val_fraction;
  if (stage == Stage::fit || is_split || model_.awaits_data() || needs_training_data(path))
    read_training_data();
  if (model_.awaits_data()) {
    model_.fit_to(
        training_part({.batch_size = std::max<std::int64_t>(options_.batch_size, 64)}, /*augmented=*/false),
        std::ssize(schema_.classes), !schema_.encodings.empty());
  }
  if (stage != Stage::fit && !is_split) evaluated_ = read_held_out(option, path);
  model_.name_classes(schema_.classes);
}

void FileData::read_labels() {
  if (evaluated_.loader) return;
  add_defaults_of_data(options_);
  evaluated_ = read_held_out("predict", options_.predict);
}

Samples FileData::read(const DataRequest& request, DataFormat format) {
  if (format != DataFormat::table && options_.prepare == true) {
    throw Error("data.prepare is for tables, and ", request.path,
                " is none; give a table, or fit with model.standardize in its place");
  }
  if (format == DataFormat::series) return read_series_data(request, schema_);
  if (options_.window.is_set())
    throw Error("data.window is for NetCDF files and arrays, and ", request.path,
                " is neither; convert it, or leave that out");
  if (format == DataFormat::arrays) return read_array_data(request, schema_);
  if (format == DataFormat::tokens) return read_token_data(request, schema_);
  const bool knew_classes = !schema_.classes.empty();
  Samples data =
      format == DataFormat::images ? read_image_data(request, schema_) : read_table_data(request, schema_);
  if ((!knew_classes || request.predicts) && !schema_.classes.empty()) {
    rank_zero_info("the classes, from number 0 on, are " + printable(join(schema_.classes, 100)));
  }
  return data;
}

Samples FileData::read_held_out(std::string_view option, const std::filesystem::path& path) {
  expect_given(option, path);
  return read({.options = options_, .path = path, .model = model_, .predicts = option == "predict"},
              format_of(path, options_));
}

at::Tensor FileData::training_rows(std::int64_t samples) const {
  const auto all = tensor_loader(torch::arange(samples, at::kLong), {.batch_size = samples});
  return *(options_.val_fraction ? parts_of(all)[0] : all).epoch().begin();
}

void FileData::read_training_data() {
  expect_given("train", options_.train);
  for (const std::filesystem::path& held_out : {options_.val, options_.test}) {
    if (lies_within(held_out, options_.train))
      throw Error("data.train is the folder ", options_.train, ", which has ", held_out,
                  " within it; move that out");
  }
  const std::string fingerprint = fingerprint_of_files(options_.train);
  DataOptions options = options_;
  if (knows_data_ && schema_.fingerprint == fingerprint) {  // The fit's own file is read as it was.
    options.table = schema_.table;
    options.table.missing_values = options_.table.missing_values;
  }
  schema_.table = options.table;
  const DataFormat format = format_of(options_.train, options_);
  schema_.format = format;
  training_ = read({.options = options,
                    .path = options_.train,
                    .model = model_,
                    .training_rows = std::bind_front(&FileData::training_rows, this)},
                   format);
  schema_.allow_missing = options_.allow_missing.value_or(false);
  schema_.images = options_.images;
  schema_.tokens = options_.tokens;
  const std::int64_t samples = training_part({}, /*augmented=*/false).size().value_or(0);
  const bool has_changed = (!schema_.fingerprint.empty() && schema_.fingerprint != fingerprint) ||
                           schema_.training_samples.value_or(samples) != samples;
  if (options_.val_fraction && knows_data_ && has_changed) {
    throw Error("the data ", options_.train,
                " has changed since the checkpoint, so data.val_fraction would validate on samples that have "
                "been trained on; put the data back, give data.val in place of data.val_fraction, or "
                "start a new run");
  }
  knows_data_ = true;
  schema_.source = proximate_path(options_.train);
  schema_.fingerprint = fingerprint;
  schema_.training_samples = samples;
  schema_.split.reset();
  if (options_.val_fraction)
    schema_.split = {*options_.val_fraction, options_.split.value_or(SplitOrder::random)};
}

template <class Rows>
std::array<Loader<Rows>, 2> FileData::parts_of(const Loader<Rows>& all) const {
  const double share = options_.val_fraction.value_or(0);
  return options_.split == SplitOrder::ordered ? ordered_split(all, {1 - share, share})
                                               : random_split(all, {1 - share, share});
}

Loader<ArrayBatch> FileData::training_part(const LoaderOptions& options, bool augmented) const {
  const Loader<ArrayBatch> all = training_.loader(options, augmented);
  return options_.val_fraction ? parts_of(all)[0] : all;
}

LoaderOptions FileData::loader_options(bool training) const {
  return {.batch_size = options_.batch_size,
          .drop_last = options_.drop_last && training,
          .num_workers = options_.num_workers,
          .shuffle = options_.shuffle};
}

Loader<ArrayBatch> FileData::train_dataloader(Context& /*ctx*/) {
  if (std::exchange(has_given_training_, true)) read_training_data();
  return training_part(loader_options(true), /*augmented=*/true);
}

Loaders<ArrayBatch> FileData::val_dataloader(Context& ctx) {
  if (options_.val_fraction) return parts_of(training_.loader(loader_options(false), false))[1];
  if (ctx.stage() != Stage::fit) return test_dataloader(ctx);
  if (options_.val.empty()) return {};
  return read_held_out("val", options_.val).loader(loader_options(false), false);
}

Loaders<ArrayBatch> FileData::test_dataloader(Context& /*ctx*/) {
  return evaluated_.loader(loader_options(false), false);
}

Loaders<ArrayBatch> FileData::predict_dataloader(Context& ctx) {
  if (use_ == Use::schema) return stream_loader([] { return ArrayBatch(); });
  return test_dataloader(ctx);
}

}  // namespace fulmen::detail
