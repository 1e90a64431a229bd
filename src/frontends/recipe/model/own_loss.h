#pragma once

#include "compute/exported/program_runner.h"
#include "frontends/recipe/model/losses.h"

// `loss: output`, for a model that computes its loss itself.
namespace fulmen::detail {

enum class LossWeight : std::uint8_t { labels, samples };
inline std::vector<std::string> option_names(LossWeight /*unused*/) {
  return {"labels", "samples"};
}

/// Finds out which of a model's outputs is its loss, and what that is a mean of. It serves one mode, as the
/// other may have other outputs.
class OwnLoss {
 public:
  using Results = ProgramRunner::Results;

  struct Options {
    /// The output's key or number, if the user has given it.
    std::string output;
    std::optional<LossWeight> weight;
  };

  explicit OwnLoss(Options options) : options_(std::move(options)) {}

  /// Until it knows, `results` must come from a run with gradients.
  bool knows_output() const { return output_.has_value(); }
  /// `split` is null unless the step's gradient is averaged with those of other batches or ranks. It is
  /// collective then.
  Score score(const Results& results, const std::vector<at::Tensor>& targets, Context* split);
  /// The outputs but for the loss and other scalars, unless it has no others.
  std::vector<at::Tensor> predictions(const Results& results);

 private:
  std::size_t output_in(const Results& results);
  at::Tensor weight_of(const std::vector<LossTerm>& terms, const std::vector<at::Tensor>& targets) const;
  void expect_one_weight(const std::vector<LossTerm>& terms, Context& ctx);

  Options options_;
  std::optional<std::size_t> output_;
  std::vector<std::size_t> scalars_;
  /// The counts of the loss's terms in the first batch of all ranks.
  at::Tensor first_counts_;
};

/// Whether a language model compares each position with the next label, and so wants the window itself as its
/// labels. It is found out from what the loss reads. `loss` gets the tokens and the labels, and must leave no
/// trace.
bool probe_label_shift(const std::function<double(const at::Tensor&, const at::Tensor&)>& loss,
                       at::IntArrayRef shape);

}  // namespace fulmen::detail
