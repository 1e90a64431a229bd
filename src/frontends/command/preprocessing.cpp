#include "frontends/command/preprocessing.h"

#include "compute/capture/stages.h"
#include "frontends/recipe/model/rollout.h"

namespace fulmen::detail {
namespace {

/// Whether float32 would round away more than a ten-thousandth of a deviation, as it does of a timestamp.
bool needs_float64(const Scale& scale) {
  return scale.mean.defined() && scale.mean.abs().gt(1000 * scale.deviation).any().item<bool>();
}

Scale with_type(Scale scale, at::ScalarType type) {
  if (!scale.mean.defined()) return scale;
  return {.mean = scale.mean.to(type), .deviation = scale.deviation.to(type), .repeats = scale.repeats};
}

/// What `encoded` does to some columns, for all of them at once. Text comes as its code.
class TableStage {
 public:
  explicit TableStage(std::span<const ColumnEncoding> columns) {
    for (std::int64_t source = 0; const ColumnEncoding& column : columns) {
      if (column.categories) {
        for (const double code : column.category_codes())
          add(source, std::isnan(code) ? flag : category, code);
      } else {
        add(source, number, column.mean.item<double>(), column.deviation.item<double>());
        if (column.flags_missing) add(source, flag, NAN);
      }
      ++source;
    }
  }

  /// The stage, for numbers of that type.
  TensorStage for_type(at::ScalarType type) const {
    const at::Tensor roles = torch::tensor(roles_);
    return [sources = torch::tensor(sources_), scale = with_type(this->scale(), type),
            is_number = roles == number, is_flag = roles == flag](const at::Tensor& table) {
      const at::Tensor values = table.index_select(1, sources);
      const at::Tensor is_missing = values.isnan();
      const at::Tensor marks = is_missing.logical_and(is_flag).logical_or(
          values.eq(scale.mean).logical_and(is_flag.logical_not()));
      return torch::where(is_number, scale.standardized(values).masked_fill(is_missing, 0),
                          marks.to(values.scalar_type()));
    };
  }

  /// A code counts as a mean, from which the next code must be told apart.
  Scale scale() const {
    return {torch::tensor(means_, at::kDouble), torch::tensor(deviations_, at::kDouble)};
  }

 private:
  static constexpr std::int64_t number = 0;
  static constexpr std::int64_t flag = 1;
  static constexpr std::int64_t category = 2;

  void add(std::int64_t source, std::int64_t role, double mean, double deviation = 1) {
    sources_.push_back(source);
    roles_.push_back(role);
    means_.push_back(role == flag ? 0 : mean);
    deviations_.push_back(deviation);
  }

  // For each of the model's features.
  std::vector<std::int64_t> sources_;
  std::vector<std::int64_t> roles_;
  std::vector<double> means_;
  std::vector<double> deviations_;
};

bool prepare_input(ArchivedGraph& graph, std::size_t input, const Form& taken, const DataSchema& data,
                   std::span<const ColumnEncoding> columns, const Scale& scale) {
  Scale pixels;
  if (data.format == DataFormat::images && input == 0)
    pixels = {torch::tensor(data.images.mean, at::kDouble), torch::tensor(data.images.std, at::kDouble)};
  const bool fills_gaps = data.format == DataFormat::series && input == 0;
  if (columns.empty() && !pixels.mean.defined() && !scale.mean.defined() && !fills_gaps) return false;

  const TableStage table(columns);
  Form raw = taken;
  const bool is_delicate = needs_float64(scale) || needs_float64(table.scale());
  raw.type = is_delicate ? at::kDouble : at::promote_types(taken.type, at::kFloat);
  if (!columns.empty()) raw.extents.at(1) = {.example = std::ssize(columns)};
  const TensorStage encode = columns.empty() ? TensorStage() : table.for_type(raw.type);
  const std::array scales = {with_type(pixels, raw.type), with_type(scale, raw.type)};
  add_stage_before(graph, input, raw, [&](const at::Tensor& given) {
    if (is_delicate)
      at::_assert_tensor_metadata(given, std::nullopt, std::nullopt, at::kDouble);  // For Python.
    at::Tensor values = given.to(raw.type);
    if (encode) values = encode(values);
    for (const Scale& one : scales) values = one.standardized(values);
    return (fills_gaps ? Rollout::filled(values) : values).to(taken.type);
  });
  return true;
}

}  // namespace

bool add_preprocessing(ArchivedGraph& graph, const DataSchema& data, const Standardization& scales) {
  bool has_added = false;
  const std::vector<std::optional<Form>> inputs = input_forms(graph);
  // A model takes all of a table in its first input, or else a column in each.
  std::span<const ColumnEncoding> columns = data.encodings;
  if (!columns.empty() && columns.front().is_raw()) columns = {};
  const bool has_column_each = inputs.size() > 1 && inputs.size() >= columns.size();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto own =
        columns.first(has_column_each ? std::min<std::size_t>(columns.size(), 1) : columns.size());
    columns = columns.subspan(own.size());
    if (const std::optional<Form>& taken = inputs[i])
      has_added |=
          prepare_input(graph, i, *taken, data, own, i < scales.inputs.size() ? scales.inputs[i] : Scale());
  }

  // Each target goes with an output that has rows.
  const std::vector<std::optional<Form>> outputs = output_forms(graph);
  for (std::size_t i = 0, target = 0; i < outputs.size() && target < scales.targets.size(); ++i) {
    const std::optional<Form>& given = outputs[i];
    if (!given || (given->extents.empty() && outputs.size() > 1)) continue;
    const Scale& measured = scales.targets[target++];
    if (!measured.mean.defined()) continue;
    const Scale scale = with_type(
        measured, needs_float64(measured) ? at::kDouble : at::promote_types(given->type, at::kFloat));
    add_stage_after(graph, i, [&](const at::Tensor& output) { return scale.restored(output); });
    has_added = true;
  }
  return has_added;
}

}  // namespace fulmen::detail
