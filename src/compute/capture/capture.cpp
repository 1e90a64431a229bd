#include "compute/capture/capture.h"

#include <c10/util/ScopeExit.h>
#include <torch/types.h>
#include <torch/utils.h>

#include "base/core/binary.h"
#include "base/core/files.h"
#include "base/core/text.h"
#include "compute/capture/archive_writer.h"
#include "compute/capture/free_batch.h"
#include "compute/capture/graph_writer.h"
#include "compute/capture/memory_watch.h"
#include "compute/capture/recorder.h"
#include "compute/exported/program_runner.h"
#include "compute/recompute/side_effects.h"

namespace fulmen::detail {
namespace {

using Tensors = std::vector<at::Tensor>;

/// The user's examples, at any batch size.
class Examples {
 public:
  Examples(Tensors given, const SaveExportedOptions& options)
      : given_(std::move(given)), dimensions_(options.batch_dimensions) {
    if (given_.empty() || !std::ranges::all_of(given_, &at::Tensor::defined))
      throw Error("an example is missing or undefined; give a tensor for each input");
    for (std::size_t i = 0; options.batch_dimensions.empty() && i < given_.size(); ++i)
      dimensions_.push_back(given_[i].dim() > 0 ? std::optional<std::int64_t>(0) : std::nullopt);
    if (dimensions_.size() != given_.size())
      throw Error("batch_dimensions has ", dimensions_.size(), " entries for ", given_.size(),
                  " inputs; give one for each");
    for (std::size_t i = 0; i < given_.size(); ++i) {
      if (const std::optional<std::int64_t> dimension = dimensions_[i]) note_batch(i, *dimension);
    }
  }

  /// Where the first batch is, if any input has one.
  struct Batch {
    std::size_t input;
    std::int64_t dimension;
    std::int64_t size;
  };
  const std::optional<Batch>& batch() const { return batch_; }

  /// Copies, with the samples repeated or cut off.
  Tensors of_size(std::int64_t size) const {
    Tensors inputs;
    for (std::size_t i = 0; i < given_.size(); ++i) {
      const at::Tensor input = given_[i].detach();
      const std::optional<std::int64_t> dimension = dimensions_[i];
      const at::Tensor rows = torch::arange(size, input.options().dtype(at::kLong));
      inputs.push_back(dimension ? input.index_select(*dimension, rows % input.size(*dimension)).contiguous()
                                 : input.clone(at::MemoryFormat::Contiguous));
    }
    return inputs;
  }

 private:
  void note_batch(std::size_t input, std::int64_t dimension) {
    const at::Tensor& example = given_[input];
    if (dimension < 0 || dimension >= example.dim() || example.size(dimension) == 0) {
      throw Error("the example ", tensor_text(example), " has no sample in its dimension ", dimension,
                  "; give it one, or mend batch_dimensions");
    }
    if (!batch_) batch_ = {.input = input, .dimension = dimension, .size = example.size(dimension)};
    if (example.size(dimension) == batch_->size) return;
    throw Error("the examples ", tensor_text(given_[batch_->input]), " and ", tensor_text(example),
                " differ in their batch size; say in batch_dimensions where each has its samples");
  }

  Tensors given_;
  std::vector<std::optional<std::int64_t>> dimensions_;
  std::optional<Batch> batch_;
};

/// Puts all modules into evaluation mode, until the result is destroyed.
auto evaluating(torch::nn::Module& model) {
  std::vector<std::pair<torch::nn::Module*, bool>> modes = {{&model, model.is_training()}};
  for (const auto& module : model.modules(/*include_self=*/false))
    modes.emplace_back(module.get(), module->is_training());
  model.eval();
  return c10::make_scope_exit([modes] {
    for (const auto& [module, training] : modes) module->train(training);  // Parents come first.
  });
}

std::vector<ExportedProgram::Input> state_of(const torch::nn::Module& model) {
  using enum ExportedProgram::Input::Kind;
  std::vector<ExportedProgram::Input> state;
  for (const auto& item : model.named_parameters()) state.push_back({parameter, item.key(), *item});
  for (const auto& item : model.named_buffers()) state.push_back({buffer, item.key(), *item});
  return state;
}

Recording record_batch(const ExportedFunction& function, const Examples& examples, std::int64_t size,
                       const torch::nn::Module& model, bool guards_memory = false) try {
  return record_function(function, examples.of_size(size), state_of(model), guards_memory);
} catch (const c10::Error& error) {
  if (error.msg().starts_with(MemoryWatch::complaint)) throw Error(error.msg());
  throw Error("the function fails for a batch of ", size, ": ", error.msg(),
              "; let it take any batch size, or say in batch_dimensions where each input has its samples, if "
              "anywhere");
}

Recording record_any_batch(const ExportedFunction& function, const Examples& examples,
                           const torch::nn::Module& model) {
  const std::optional<Examples::Batch>& batch = examples.batch();
  if (!batch) return record_batch(function, examples, 1, model);
  std::array<Recording, recorded_batch_sizes.size()> recordings;
  std::ranges::transform(recorded_batch_sizes, recordings.begin(),
                         [&](std::int64_t size) { return record_batch(function, examples, size, model); });
  return with_free_batch(recordings, batch->input, batch->dimension);
}

/// The graph calls the same kernels, but it need not do so with the same strides.
bool is_close(const at::Tensor& got, const at::Tensor& wanted) {
  if (got.sizes() != wanted.sizes() || got.scalar_type() != wanted.scalar_type()) return false;
  if (wanted.numel() == 0 || !is_fractional(wanted)) return got.cpu().equal(wanted.cpu());
  const double tolerance = wanted.element_size() < 4 ? 1e-2 : 1e-5;
  const auto largest = wanted.abs().nan_to_num(0, 0, 0).max().item<double>();
  return got.cpu().allclose(wanted.cpu(), tolerance, tolerance * largest, /*equal_nan=*/true);
}

/// `effects` gives the function and the graph the same random numbers.
void expect_same_results(ProgramRunner& graph, const ExportedFunction& function, const Examples& examples,
                         std::int64_t size, const SideEffects& effects) {
  Tensors wanted;
  try {
    effects.rewound([&] { wanted = function.call(examples.of_size(size)); });
  } catch (const c10::Error&) {
    return;  // As with a norm over one sample. The graph's operators refuse that size as well.
  }
  const auto refusal = [&](const auto&... fault) {
    return Error("for a batch of ", size, ", the graph ", fault...,
                 "; the function must call the same operators for each batch size, on this thread, with no "
                 "autocast and no state of its own");
  };
  Tensors got;
  try {
    effects.rewound([&] { got = graph.run(examples.of_size(size)).outputs; });
  } catch (const c10::Error& error) {
    throw refusal("fails with \"", error.msg(), "\" ",
                  error.context().empty() ? "" : error.context().front());
  }
  for (std::size_t i = 0; i < std::max(got.size(), wanted.size()); ++i) {
    if (i >= std::min(got.size(), wanted.size()) || !is_close(got[i], wanted[i]))
      throw refusal("differs from the function in its output ", i);
  }
}

/// The largest of some batch sizes at which a check stays quick. It shows a limit that the function has, as
/// in `std::min(samples, 256)`.
std::int64_t large_batch_size(const Recording& recording) {
  constexpr double most_values = 1U << 26U;
  const auto values_at = [&](std::int64_t size) {
    double total = 0;
    for (const Form& form : recording.forms) {
      if (std::ranges::all_of(form.extents, &std::string::empty, &Extent::formula)) continue;
      double values = 1;
      for (const Extent& extent : form.extents) {
        values *= extent.formula.empty() ? static_cast<double>(extent.example)
                                         : Formula::parse(extent.formula)
                                               .value([size](const std::string&) { return size; })
                                               .toScalar()
                                               .toDouble();
      }
      total += values;
    }
    return total;
  };
  for (const std::int64_t size : {4099, 1031, 263, 67, 19}) {
    if (values_at(size) <= most_values) return size;
  }
  return 9;
}

std::vector<std::string> namespaces_in(const Graph& graph) {
  std::set<std::string> namespaces;
  for (const Node& node : graph.nodes) namespaces.insert(node.name.substr(0, node.name.find(':')));
  return {namespaces.begin(), namespaces.end()};
}

}  // namespace

Archive capture(torch::nn::Module& model, const ExportedFunction& function, const Tensors& given,
                const SaveExportedOptions& options) {
  const Examples examples(given, options);
  const std::int64_t own_size = examples.batch() ? examples.batch()->size : 1;
  const torch::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto restore_modes = evaluating(model);
  SideEffects effects;
  const auto undo = c10::make_scope_exit([&] { effects.undo(); });
  // This run also lets the function make what it makes only once.
  effects.record([&] {
    if (function.call(examples.of_size(own_size)).empty())
      throw Error("the function gives no tensor; return one");
  });

  Recording recording = record_any_batch(function, examples, model);
  // It comes second, as it would throw on any other thread that the function uses, and so end the program.
  record_batch(function, examples, recorded_batch_sizes.front(), model, /*guards_memory=*/true);
  const std::set<std::int64_t> checked_sizes = {1, own_size, large_batch_size(recording)};
  const std::vector<std::string> namespaces = namespaces_in(recording.graph);
  Archive archive = archive_of(std::move(recording), function.gives_tuple);
  ExportedProgram program = program_of(archive, namespaces);
  expect_usable(program);
  const torch::nn::Module unchanging;
  ProgramRunner graph(std::move(program), "the graph", leading_tensor(model),
                      [&](const std::string&) -> const torch::nn::Module& { return unchanging; }, {});
  for (const std::int64_t size : checked_sizes) expect_same_results(graph, function, examples, size, effects);
  return archive;
}

void save_function(torch::nn::Module& model, const ExportedFunction& function, const Tensors& examples,
                   const std::filesystem::path& path, const SaveExportedOptions& options) try {
  if (extension_of(path) != ".pt2")
    throw Error("the file ", path, " does not end in .pt2, as torch.export.load wants; rename it");
  write_archive(capture(model, function, examples, options), path);
} catch (const Error& error) {
  throw Error("save_exported: ", error.what());
}

}  // namespace fulmen::detail
