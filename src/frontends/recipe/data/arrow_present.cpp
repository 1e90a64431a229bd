#include "base/core/text.h"
#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {
namespace {

/// All but the target, and the index that pandas saves with a frame.
std::vector<std::string> input_columns(const Table& table, const std::string& target) {
  std::vector<std::string> columns = table.column_names();
  std::erase_if(columns, [&](const std::string& name) {
    return name.empty() || name.starts_with("__index_level_") || name.starts_with("Unnamed: ") ||
           lower_case(name) == lower_case(target);
  });
  if (columns.empty())
    throw Error("the table has no column but ", target, "; add those that the model takes");
  rank_zero_info("the model's inputs are the columns " + printable(join(columns)));
  return columns;
}

void warn_if_renumbered(const std::vector<std::string>& classes) {
  const auto number = [](const std::string& name) { return parse_number<std::int64_t>(name); };
  if (!std::ranges::all_of(classes, [&](const std::string& name) { return number(name).has_value(); }))
    return;
  if (number(classes.front()) == 0 && number(classes.back()) == std::ssize(classes) - 1) return;
  rank_zero_warn(concat("the labels ", join(classes), " become the classes 0 to ", classes.size() - 1,
                        "; set data.classes to number them otherwise, and remove rows that have no label"));
}

}  // namespace

MakeLoader read_table_data(const DataRequest& request, DataSchema& schema) {
  const DataOptions& options = request.options;
  const Table table = read_table(request.path, options.table);
  if (schema.columns.empty()) schema.columns = input_columns(table, options.target);

  // float64 keeps large whole numbers, and the model's own type is taken from there.
  const auto numbers = [&](const std::vector<std::string>& columns) {
    return table.numbers(columns, {.allow_missing = options.allow_missing, .dtype = at::kDouble});
  };
  const std::size_t wanted = request.model.inputs.size();
  std::vector<at::Tensor> inputs;
  if (wanted == 1 || (request.target_is_input(1) && schema.columns.size() != wanted)) {
    inputs.push_back(numbers(schema.columns));
  } else if (schema.columns.size() == wanted || request.target_is_input(schema.columns.size())) {
    for (const std::string& column : schema.columns) inputs.push_back(numbers({column}));
  } else {
    throw Error("the model takes ", join(request.model.inputs), ", and the data has the columns ",
                join(schema.columns), "; name a column for each, as in --data.inputs=[a,b]");
  }

  at::Tensor target;
  if (request.needs_target(inputs.size()) && (request.model.target_is_class || !schema.classes.empty())) {
    Classes classes = table.classes(options.target, schema.classes);
    if (schema.classes.empty()) warn_if_renumbered(classes.names);
    target = classes.numbers;
    schema.classes = std::move(classes.names);
  } else if (request.needs_target(inputs.size())) {
    target = table.numbers({options.target}, {.dtype = at::kDouble});
  }
  return loader_of_rows(request.batch_of(inputs, target));
}

}  // namespace fulmen::detail
