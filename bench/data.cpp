// bench_data csv FILE | images FOLDER WORKERS | tokens FILE WORKERS: reads the data once, and prints the
// samples, the seconds and the peak of memory in kB. data.py does the same in Python.
#include <chrono>
#include <fstream>
#include <iostream>

#include <fulmen/arrow/table.h>
#include <fulmen/fulmen.h>
#include <fulmen/images/images.h>

namespace {

using Example = torch::data::Example<>;
namespace tf = fulmen::image_transforms;

std::int64_t read_rows(const std::filesystem::path& file) {
  const fulmen::Table table = fulmen::read_table(file);
  std::vector<std::string> columns = table.column_names();
  std::erase(columns, "label");
  return std::min(table.numbers(columns).size(0), table.classes("label").numbers.size(0));
}

std::int64_t count_samples(const fulmen::Loader<Example>& loader) {
  std::int64_t samples = 0;
  for (const Example& batch : loader.epoch()) samples += batch.data.size(0);
  return samples;
}

Example augment(const Example& sample, const at::Generator& generator) {
  const at::Tensor image =
      tf::random_horizontal_flip(tf::random_resized_crop(sample.data, 224, generator), generator);
  return {tf::normalize(tf::to_float(image), {0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}), sample.target};
}

std::int64_t peak_kb() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  return *std::istream_iterator<std::int64_t>(status);
}

std::int64_t read_all(const std::vector<std::string>& words) {
  if (words.at(0) == "csv") return read_rows(words.at(1));
  const fulmen::LoaderOptions options{
      .batch_size = 32, .num_workers = std::stoi(words.at(2)), .shuffle = true};
  if (words.at(0) == "tokens")
    return count_samples(
        fulmen::token_loader(words.at(1), {.dtype = torch::kUInt16, .length = 256}, options));
  return count_samples(fulmen::transform_loader(fulmen::image_folder_loader(words.at(1), options), augment));
}

}  // namespace

int main(int argc, char** argv) try {
  const auto start = std::chrono::steady_clock::now();
  const std::int64_t samples = read_all({argv + 1, argv + argc});
  std::cout << samples << ' '
            << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() << ' '
            << peak_kb() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
