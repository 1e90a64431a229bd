// What `fulmen export` takes from a `FileModel`.
#include "base/core/files.h"
#include "compute/capture/capture.h"
#include "compute/capture/edits.h"
#include "frontends/recipe/model/file_model.h"

namespace fulmen::detail {

Archive FileModel::evaluation_program(std::size_t data_inputs) {
  eval();
  if (program_ == nullptr && !schema_.mlp)
    throw Error("the model ", options_.file,
                " is TorchScript, which has no graph to export; write a .safetensors file");
  if (program_ == nullptr) {
    std::vector<at::Tensor> examples;
    for (std::vector<std::int64_t> shape : schema_.mlp->input_shapes) {
      shape.insert(shape.begin(), 2);
      examples.push_back(torch::zeros(shape, leader_.options()));
    }
    const auto run = [this](const std::vector<at::Tensor>& inputs) { return net_->run(inputs).front(); };
    return capture(*net_, exported_function(run), examples, {});
  }

  expect_no_pitfalls(/*trains=*/false);
  program_->runner();  // It throws if the file cannot give evaluation.
  const std::filesystem::path& second = options_.evaluation_file;
  const std::filesystem::path& file = second.empty() ? options_.file : second;
  Archive archive = reading(file, [&] { return read_archive(file); });
  keep_evaluation(archive, /*is_of_evaluation=*/!second.empty());
  take_weights(archive, *net_);
  for (std::size_t count = data_inputs; options_.loss == Loss::output && count <= inputs().size(); ++count) {
    if (needs_only(count) && keep_predictions(archive, count)) break;
  }
  return archive;
}

}  // namespace fulmen::detail
