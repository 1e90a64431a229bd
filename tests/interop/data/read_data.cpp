// read_data CASES RESULTS: reads files and transforms images as the list in CASES says. A result is a tensor,
// a dictionary, or the text of an error.
#include <ATen/CPUGeneratorImpl.h>

#include <fulmen/arrow/table.h>
#include <fulmen/fulmen.h>
#include <fulmen/images/images.h>

#include "cases.h"

namespace {

using fulmen::from_value;
using fulmen::to_value;
using fulmen::Value;
namespace tf = fulmen::image_transforms;

at::Tensor transformed(const std::string& kind, const Value& task) {
  const at::Tensor image = task.at("image").as_tensor();
  const at::Generator generator = at::detail::createCPUGenerator(task.at("seed").as_int());
  const tf::Size size(task.at("height").as_int(), task.at("width").as_int());
  const auto interpolation = from_value<tf::Interpolation>(task.at("interpolation"));
  if (kind == "resize") return tf::resize(image, size, interpolation);
  if (kind == "resize_shorter") return tf::resize(image, size.height, interpolation);
  if (kind == "center_crop") return tf::center_crop(image, size);
  if (kind == "random_crop") return tf::random_crop(image, size, generator, 40);
  if (kind == "random_resized_crop")
    return tf::random_resized_crop(image, size, generator, {.interpolation = interpolation});
  if (kind == "flips")
    return tf::random_vertical_flip(tf::random_horizontal_flip(image, generator), generator, 0.3);
  if (kind == "normalize") return tf::normalize(tf::to_float(image), {0.4}, {0.2});
  throw fulmen::Error("there is no case called ", kind);
}

Value result_of(const Value& task) {
  const std::string kind = task.at("kind").as_string();
  if (task.find("path") == nullptr) return transformed(kind, task);
  const std::filesystem::path path = task.at("path").as_string();
  if (kind == "rgb") return fulmen::read_image(path);
  if (kind == "gray") return fulmen::read_image(path, {.mode = fulmen::ImageMode::gray});
  if (kind == "folder") {
    const fulmen::ImageFolder folder(path);
    return Value::List{to_value(folder.classes), to_value(folder.files), to_value(folder.targets)};
  }
  if (kind == "tokens") {
    const fulmen::TokenOptions options{.dtype = from_value<at::ScalarType>(task.at("dtype")), .length = 16};
    const torch::data::Example<> all =
        *fulmen::token_loader(path, options, {.batch_size = 1000}).epoch().begin();
    return Value::List{all.data, all.target};
  }
  const fulmen::Table table = fulmen::read_table(path);
  const auto columns = from_value<std::vector<std::string>>(task.at("columns"));
  if (kind == "numbers") return table.numbers(columns, {.allow_missing = true});
  const auto [numbers, names] = table.classes(columns.at(0));
  return Value::List{numbers, to_value(names)};
}

}  // namespace

int main(int argc, char** argv) {
  return fulmen::testing::run_cases(argc, argv, result_of);
}
