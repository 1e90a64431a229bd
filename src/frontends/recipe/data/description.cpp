#include "frontends/recipe/data/description.h"

#include "base/core/dicts.h"

namespace fulmen::detail {
namespace {

Value categories_of(const DataSchema& schema) {
  Value::Dict columns;
  for (std::size_t i = 0; i < schema.encodings.size(); ++i) {
    const ColumnEncoding& encoding = schema.encodings[i];
    if (!encoding.categories) continue;
    Value::Dict codes;
    for (const double code : encoding.category_codes())
      codes.emplace_back(encoding.categories->at(codes.size()), code);
    columns.emplace_back(schema.columns[i], codes);
  }
  return columns;
}

/// `codes` is nothing for a column of numbers.
ColumnEncoding raw_encoding(const Value& codes) {
  ColumnEncoding encoding;
  if (codes.is_none()) return encoding;
  std::vector<std::string>& categories = encoding.categories.emplace();
  std::vector<double>& numbers = encoding.codes.emplace();
  for (const auto& [text, code] : codes.as_dict()) {
    categories.push_back(text.as_string());
    numbers.push_back(code.is_none() ? NAN : code.as_double());
  }
  return encoding;
}

}  // namespace

Value description_of(const DataSchema& schema) {
  if (!schema.format) return Value::Dict();
  Value description = Value::Dict{{"format", show(schema.format)},
                                  {"columns", to_value(schema.columns)},
                                  {"targets", to_value(schema.targets)},
                                  {"classes", to_value(schema.classes)}};
  if (!schema.encodings.empty()) description["categories"] = categories_of(schema);
  if (schema.format == DataFormat::table) {
    description["allow_missing"] = schema.allow_missing;
    description["table"] = Value::Dict{{"decimal_point", schema.table.decimal_point},
                                       {"missing_values", to_value(schema.table.missing_values)}};
  }
  if (schema.format == DataFormat::images)
    description["images"] = without(to_value(schema.images), {"augment", "max_pixels", "mean", "std"});
  if (schema.format == DataFormat::series) description["series"] = to_value(schema.series);
  if (schema.format == DataFormat::tokens) {
    description["tokens"] = without(to_value(schema.tokens), {"header_bytes", "stride"});
    description["tokens"]["dtype"] = show(schema.tokens.dtype);
  }
  return description;
}

DataSchema schema_described_by(const Value& description) {
  auto schema = from_value<DataSchema>(without(description, {"format", "tokens"}));
  schema.format = parse<DataFormat>(description.at("format"));
  if (const Value* tokens = description.find("tokens")) {
    from_value(without(*tokens, {"dtype"}), schema.tokens);
    schema.tokens.dtype = parse<std::optional<TokenType>>(tokens->at("dtype"));
  }
  if (const Value* categories = description.find("categories")) {
    for (const std::string& column : schema.columns)
      schema.encodings.push_back(raw_encoding(lookup(*categories, column)));
  }
  schema.images.mean.assign(schema.images.gray == true ? 1 : 3, 0);
  schema.images.std.assign(schema.images.mean.size(), 1);
  return schema;
}

}  // namespace fulmen::detail
