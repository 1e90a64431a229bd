#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {

Samples read_image_data(const DataRequest& request, DataSchema& /*schema*/) {
  throw Error("the data ", request.path,
              " is images, and this command was built without fulmen::images; install "
              "libjpeg-turbo and libpng, and build with FULMEN_BUILD_IMAGES=ON");
}

}  // namespace fulmen::detail
