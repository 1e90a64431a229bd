#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {

MakeLoader read_table_data(const DataRequest& request, DataSchema& /*schema*/) {
  throw Error("the data ", request.path,
              " is a table, and this command was built without fulmen::arrow; install "
              "Apache Arrow (libarrow and libparquet), and build with FULMEN_BUILD_ARROW=ON");
}

}  // namespace fulmen::detail
