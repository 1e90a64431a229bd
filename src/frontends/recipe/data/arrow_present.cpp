#include <iomanip>

#include "base/core/text.h"
#include "frontends/recipe/data/data_readers.h"
#include "frontends/recipe/data/preparation.h"

namespace fulmen::detail {
namespace {

std::vector<std::string> as_spelt_in(const Table& table, std::vector<std::string> columns) {
  for (std::string& column : columns) column = table.spelling_of(column);
  return columns;
}

/// Without `data.inputs`, they are all but the targets.
std::vector<std::string> input_columns(const Table& table, const DataRequest& request) {
  if (!request.options.inputs.empty()) return as_spelt_in(table, request.options.inputs);
  std::vector<std::string> columns = table.data_columns();
  for (const std::string& target : request.options.target.names) {
    if (std::erase(columns, target) == 0)
      std::erase_if(columns, [&](const std::string& name) { return lower_case(name) == lower_case(target); });
  }
  if (columns.empty())
    throw Error("the table has no column but ", join(request.options.target.names),
                "; add those that the model takes");
  rank_zero_info("the model's inputs are the columns " + printable(join(columns)));
  return columns;
}

void fit_preparation(const Table& table, const DataRequest& request, DataSchema& schema) {
  if (!request.training_rows)
    throw Error("data.prepare needs the training data, or a checkpoint of a fit on that; set data.train");
  const at::Tensor rows = request.training_rows(table.num_rows());
  const std::vector<std::string> texts = as_spelt_in(table, request.options.categories);
  std::vector<std::string> encoded_texts;
  for (const std::string& column : schema.columns) {
    if (schema.encodings
            .emplace_back(fit_encoding(table, column, std::ranges::count(texts, column) > 0, rows))
            .categories)
      encoded_texts.push_back(column);
  }
  if (!encoded_texts.empty())
    rank_zero_info("these columns are one-hot encoded: " + printable(join(encoded_texts, 100)));
}

std::vector<at::Tensor> inputs_in(const Table& table, const DataRequest& request, const DataSchema& schema) {
  const std::vector<std::string>& columns = schema.columns;
  const std::vector<ExportedModule::Input> wanted = request.model.inputs();
  const auto numbers = [&](std::size_t first, std::size_t count, const ExportedModule::Input& input) {
    std::vector<at::Tensor> parts;
    for (std::size_t i = first; i < first + count && !schema.encodings.empty(); ++i)
      parts.push_back(
          encoded(table, columns[i], schema.encodings[i], static_cast<bool>(request.training_rows)));
    if (!parts.empty()) return torch::cat(parts, 1);
    // float64 rounds least, and the model's own type is taken from there.
    const bool takes_ids = at::isIntegralType(input.type.value_or(at::kFloat), /*includeBool=*/false);
    const auto own = std::span(columns).subspan(first, count);
    try {
      return table.numbers({own.begin(), own.end()},
                           {.allow_missing = request.options.allow_missing.value_or(false),
                            .dtype = takes_ids ? at::kLong : at::kDouble});
    } catch (const Error& error) {
      const std::string_view fault = error.what();
      if (fault.find("read the column as classes") == std::string_view::npos &&
          fault.find("set allow_missing") == std::string_view::npos)
        throw;
      throw Error(fault, "; for a table with text or gaps, fit with --data.prepare");
    }
  };
  if (wanted.size() == 1 || (request.target_is_input(1) && columns.size() != wanted.size()))
    return {numbers(0, columns.size(), wanted.front())};
  if (columns.size() != wanted.size() && !request.target_is_input(columns.size())) {
    throw Error("the model takes ", join(request.model_inputs()), ", and the data has the columns ",
                join(columns), "; name a column for each, as in --data.inputs=[a,b]");
  }
  std::vector<at::Tensor> inputs;
  inputs.reserve(columns.size());
  for (std::size_t i = 0; i < columns.size(); ++i) inputs.push_back(numbers(i, 1, wanted[i]));
  return inputs;
}

/// Labels that are the numbers of the model's logits stay those numbers, even if some never occur.
std::vector<std::string> classes_for(std::vector<std::string> labels, std::optional<std::int64_t> logits) {
  const auto number = [](const std::string& label) { return parse_number<std::int64_t>(label); };
  if (!logits || *logits <= std::ssize(labels) ||
      !std::ranges::all_of(labels, [&](const std::string& label) { return number(label).has_value(); }))
    return labels;
  if (number(labels.front()) < 0 || number(labels.back()) >= *logits) {
    throw Error("the model gives ", *logits, " logits, and nothing says which of them the labels ",
                join(labels), " are; list a label for each in data.classes");
  }
  labels.clear();
  for (std::int64_t i = 0; i < *logits; ++i) labels.push_back(concat(i));
  return labels;
}

/// Whether the target of a binary task has labels, and not probabilities.
bool has_two_labels(const Table& table, const std::string& column) {
  if (!table.has_numbers(column)) return true;
  const std::vector<std::string> values = table.categories(column).names;
  return values.size() == 2 && std::ranges::any_of(values, [](const std::string& value) {
           const double number = parse_number<double>(value).value_or(-1);
           return number < 0 || number > 1;
         });
}

at::Tensor target_in(const Table& table, const DataRequest& request, DataSchema& schema,
                     const std::vector<at::Tensor>& inputs) {
  const std::vector<std::string>& names = request.options.target.names;
  const bool is_binary = request.has_loss(Loss::bce_with_logits);
  const bool has_classes = !schema.classes.empty() || request.has_loss(Loss::cross_entropy) ||
                           (is_binary && has_two_labels(table, names.front()));
  if (names.size() > 1 || !has_classes) return table.numbers(names, {.dtype = at::kDouble});
  if (schema.classes.empty() || request.training_rows) {
    ArrayBatch first;
    for (const at::Tensor& input : inputs)
      first.inputs.push_back(input.slice(0, 0, request.options.batch_size));
    const std::optional<std::int64_t> logits = request.model.count_of_logits(first);
    if (schema.classes.empty()) schema.classes = classes_for(table.classes(names.front()).names, logits);
    DataRequest::expect_logit_for_each(schema.classes, logits);
  }
  if (is_binary && schema.classes.size() != 2) {
    throw Error("bce_with_logits needs two classes, and the column ", std::quoted(printable(names.front())),
                " has ", printable(join(schema.classes)), "; use cross_entropy");
  }
  return table.classes(names.front(), schema.classes).numbers;
}

}  // namespace

Samples read_table_data(const DataRequest& request, DataSchema& schema) {
  const DataOptions& options = request.options;
  TableOptions reading = options.table;
  reading.keep_empty_rows = reading.keep_empty_rows || request.predicts;  // Or later predictions would shift.
  const Table table = read_table(request.path, reading);
  if (schema.columns.empty()) schema.columns = input_columns(table, request);
  if (options.prepare.value_or(false) && schema.encodings.empty()) fit_preparation(table, request, schema);

  ArrayBatch all{inputs_in(table, request, schema), {}};
  if (request.needs_target(all.inputs.size())) {
    const std::vector<std::string> targets = as_spelt_in(table, options.target.names);
    if (!schema.is_from_version_1) request.expect_hidden_targets(as_spelt_in(table, schema.columns), targets);
    if (request.training_rows) schema.targets = targets;
    all.targets = {target_in(table, request, schema, all.inputs)};
  }
  Samples samples = samples_in(all);
  if (!request.predicts) return samples;
  for (const std::string& name : options.keep.names)
    samples.labels.push_back({.name = table.spelling_of(name), .text = table.text(name)});
  return samples;
}

std::vector<std::string> columns_of_table(const std::filesystem::path& path) {
  return read_table(path).column_names();
}

void write_parquet_file(const std::vector<TableColumn>& columns, const std::filesystem::path& path) {
  write_parquet(columns, path);
}

}  // namespace fulmen::detail
