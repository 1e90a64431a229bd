#pragma once

#include "frontends/recipe/data/data_schema.h"

// What a file of `fulmen export` says of the data that it takes. docs/deploying.md lists the entries.
namespace fulmen::detail {

/// It has nothing of the training data's place, and none of the numbers that have become part of the graph.
Value description_of(const DataSchema& schema);

/// With which the command gives such a file what it takes.
DataSchema schema_described_by(const Value& description);

}  // namespace fulmen::detail
