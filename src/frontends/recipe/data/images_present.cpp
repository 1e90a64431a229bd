#include <fulmen/images/images.h>

#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {
namespace {

at::Tensor prepared(at::Tensor image, const ImageSection& section, bool training,
                    const at::Generator& generator) {
  namespace tf = image_transforms;
  if (training && section.augment) {
    image = tf::random_horizontal_flip(tf::random_resized_crop(image, section.size, generator), generator);
  } else {
    const auto shorter_side =
        static_cast<std::int64_t>(static_cast<double>(section.size) / section.crop_fraction);
    image = tf::center_crop(tf::resize(image, shorter_side), section.size);
  }
  return tf::normalize(tf::to_float(image), section.mean, section.std);
}

void expect_sound(const ImageSection& section) {
  const OptionCheck check("data.images");
  check.at_least(1, "size", section.size);
  check.that(section.crop_fraction > 0 && section.crop_fraction <= 1, "crop_fraction", section.crop_fraction,
             "above 0, and at most 1");
  if (section.gray && (section.mean.size() != 1 || section.std.size() != 1)) {
    throw Error(
        "data.images.gray gives one channel; give mean and std one value each, as in "
        "--data.images.mean=[0.5]");
  }
}

}  // namespace

MakeLoader read_image_data(const DataRequest& request, DataSchema& schema) {
  const ImageSection& section = request.options.images;
  expect_sound(section);
  std::vector<std::filesystem::path> files;
  at::Tensor targets;
  if (request.needs_target(1)) {
    ImageFolder folder(request.path, schema.classes);
    schema.classes = folder.classes;
    targets = torch::tensor(folder.targets, at::kLong);
    files = std::move(folder.files);
  } else {
    files = list_images(request.path);
  }
  const ImageOptions reading{.max_pixels = section.max_pixels,
                             .mode = section.gray ? ImageMode::gray : ImageMode::rgb};
  return [=](const LoaderOptions& options, bool training) {
    const auto get = [=](std::int64_t index, at::Generator& generator) {
      const at::Tensor image = prepared(read_image(files.at(index), reading), section, training, generator);
      return request.batch_of({image}, targets.defined() ? targets[index] : targets);
    };
    return dataset_loader(files.size(), get, options);
  };
}

}  // namespace fulmen::detail
