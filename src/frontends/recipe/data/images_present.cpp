#include <fulmen/images/images.h>

#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {
namespace {

/// Makes the model's input of an image.
class ImagePreparation {
 public:
  explicit ImagePreparation(const ImageSection& section)
      : section_(section), size_(section.size.value_or(0)) {
    const OptionCheck check("data.images");
    const double crop_fraction = section.crop_fraction.value_or(0);
    check.at_least(1, "size", size_);
    check.that(crop_fraction > 0 && crop_fraction <= 1, "crop_fraction", crop_fraction,
               "above 0, and at most 1");
    shorter_side_ = static_cast<std::int64_t>(static_cast<double>(size_) / crop_fraction);
    if (section.gray.value_or(false) && (section.mean.size() != 1 || section.std.size() != 1)) {
      throw Error(
          "data.images.gray gives one channel; give mean and std one value each, as in "
          "--data.images.mean=[0.5]");
    }
  }

  /// It is augmented if there is a `generator` for that.
  at::Tensor operator()(at::Tensor image, const at::Generator* generator) const {
    namespace tf = image_transforms;
    if (generator != nullptr && section_.augment) {
      image = tf::random_horizontal_flip(tf::random_resized_crop(image, size_, *generator), *generator);
    } else {
      // The ends of a long strip would be enlarged only to be cut off.
      const std::int64_t most = 32 * std::min(image.size(1), image.size(2));
      image = tf::center_crop(image, {std::min(image.size(1), most), std::min(image.size(2), most)});
      image = tf::center_crop(tf::resize(image, shorter_side_), size_);
    }
    return tf::normalize(tf::to_float(image), section_.mean, section_.std);
  }

 private:
  ImageSection section_;
  std::int64_t size_;
  std::int64_t shorter_side_ = 0;
};

}  // namespace

Samples read_image_data(const DataRequest& request, DataSchema& schema) {
  const ImageSection& section = request.options.images;
  const ImagePreparation prepared(section);
  if (request.predicts && !request.options.keep.names.empty())
    throw Error("data.keep names columns or arrays, which images have not; leave it out");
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
  const ImageOptions reading{.deep = !schema.is_from_version_1,
                             .max_pixels = section.max_pixels,
                             .mode = section.gray.value_or(false) ? ImageMode::gray : ImageMode::rgb,
                             .upright = !schema.is_from_version_1};
  Samples samples{[=](const LoaderOptions& options, bool training) {
    const auto get = [=](std::int64_t index, at::Generator& generator) {
      ArrayBatch sample{{prepared(read_image(files.at(index), reading), training ? &generator : nullptr)},
                        {}};
      if (targets.defined()) sample.targets = {targets[index]};
      return sample;
    };
    return dataset_loader(files.size(), get, options);
  }};
  if (request.training_rows && request.has_loss(Loss::cross_entropy)) {
    const ArrayBatch first = *samples.loader({.batch_size = 2}, false).epoch().begin();
    DataRequest::expect_logit_for_each(schema.classes, request.model.count_of_logits(first));
  }
  if (!request.predicts) return samples;
  TableColumn& names = samples.labels.emplace_back(TableColumn{.name = "file"});
  for (const std::filesystem::path& file : files) names.text.push_back(file.lexically_relative(request.path));
  return samples;
}

}  // namespace fulmen::detail
