#pragma once

#include "compute/exported/archive.h"
#include "frontends/recipe/data/data_schema.h"
#include "frontends/recipe/model/standardization.h"

namespace fulmen::detail {

/// Makes part of the graph all that the command does to numbers before the model and after it. The graph then
/// takes and gives the user's units. Returns false if there is nothing to do.
bool add_preprocessing(ArchivedGraph& graph, const DataSchema& data, const Standardization& scales);

}  // namespace fulmen::detail
