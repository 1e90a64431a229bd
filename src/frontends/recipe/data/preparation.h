#pragma once

#include "frontends/recipe/data/data_schema.h"

// `data.prepare`.
namespace fulmen::detail {

/// It sees only the `training_rows`, but to tell numbers from text.
ColumnEncoding fit_encoding(const Table& table, const std::string& column, bool is_text,
                            const at::Tensor& training_rows);

/// A row of numbers for each of the table's. Unless that `is_training_data`, it warns of text that is new.
at::Tensor encoded(const Table& table, const std::string& column, const ColumnEncoding& encoding,
                   bool is_training_data);

}  // namespace fulmen::detail
