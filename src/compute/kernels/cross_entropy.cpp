// `cross_entropy` as one operator and one node, for class numbers without weights or smoothing.
#include "compute/kernels/fused_node.h"

namespace fulmen::detail {
namespace {

using torch::autograd::variable_list;

std::span<const std::int64_t> classes_of(const at::Tensor& target) {
  return {target.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(target.numel())};
}

/// Whether `target` has a valid class number for each row of `scores`.
bool has_classes_for(const at::Tensor& scores, const at::Tensor& target, std::int64_t ignored) {
  const auto is_valid = [ignored, count = scores.size(1)](std::int64_t one) {
    return one == ignored || (one >= 0 && one < count);
  };
  return is_ordinary(target) && target.scalar_type() == at::kLong &&
         target.sizes().equals({scores.size(0)}) && target.is_contiguous() &&
         std::ranges::all_of(classes_of(target), is_valid);
}

/// Its forward pass has two outputs: the loss, and the log-probabilities, through which a second derivative
/// goes.
class CrossEntropyBackward final : public torch::autograd::Node {
 public:
  CrossEntropyBackward(const at::Tensor& logits, const at::Tensor& target, std::int64_t ignored,
                       double divisor)
      : Node(torch::autograd::collect_next_edges(logits)),
        target_(target, /*is_output=*/false),
        ignored_(ignored),
        divisor_(divisor) {}

  void save(const at::Tensor& log_probabilities) {
    log_probabilities_ = {log_probabilities, /*is_output=*/true};
  }

  std::string name() const override { return "fulmen::CrossEntropyBackward"; }

  void release_variables() override {
    log_probabilities_.reset_data();
    target_.reset_data();
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    const at::Tensor log_probabilities = log_probabilities_.unpack(getptr());
    const at::Tensor target = target_.unpack();
    // The target's memory may be the user's own, and have changed without autograd's knowledge.
    if (at::GradMode::is_enabled() || gradients[1].defined() || !has_ordinary_floats(gradients[0]) ||
        !has_classes_for(log_probabilities, target, ignored_)) {
      at::Tensor all = gradients[1];
      if (gradients[0].defined()) {
        const at::Tensor own = at::nll_loss_backward(gradients[0] / divisor_, log_probabilities, target, {},
                                                     at::Reduction::Sum, ignored_, at::ones({}, at::kFloat));
        all = all.defined() ? all + own : own;
      }
      return {all.defined() ? at::_log_softmax_backward_data(all, log_probabilities, 1, at::kFloat) : all};
    }

    const auto share = static_cast<float>(*floats_of(gradients[0]) / divisor_);
    const auto* classes = target.const_data_ptr<std::int64_t>();
    const Matrix from = matrix_of(log_probabilities);
    at::Tensor result = empty_floats(log_probabilities.sizes());
    const Matrix to = matrix_of(result);
    in_parallel(to.rows, to.columns * work_of_an_element, [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t i = first; i < end; ++i) {
        vectorized().scaled_exp(to.columns, to.row(i), from.row(i), classes[i] == ignored_ ? 0 : share);
        if (classes[i] != ignored_) to.row(i)[classes[i]] -= share;
      }
    });
    return {std::move(result)};
  }

 private:
  torch::autograd::SavedVariable log_probabilities_;
  torch::autograd::SavedVariable target_;
  std::int64_t ignored_;
  double divisor_;
};

std::optional<at::Tensor> fused_cross_entropy(const at::Tensor& logits, const at::Tensor& target,
                                              const std::optional<at::Tensor>& weight, std::int64_t reduction,
                                              const c10::SymInt& ignore_index, double label_smoothing) {
  const std::int64_t ignored = ignore_index.expect_int();
  if (!has_ordinary_floats(logits) || logits.dim() != 2 || !logits.is_contiguous() ||
      (weight && weight->defined()) || reduction == at::Reduction::None || label_smoothing != 0 ||
      !has_classes_for(logits, target, ignored)) {
    return {};
  }
  const std::span classes = classes_of(target);
  const auto counted = std::ssize(classes) - std::ranges::count(classes, ignored);
  if (counted == 0) return {};

  const at::Tensor log_probabilities = empty_floats(logits.sizes());
  const Matrix from = matrix_of(logits);
  const Matrix to = matrix_of(log_probabilities);
  in_parallel(to.rows, to.columns * work_of_an_element, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i) vectorized().log_softmax(to.columns, to.row(i), from.row(i));
  });
  double sum = 0;
  for (std::int64_t i = 0; const std::int64_t one : classes) {
    if (one != ignored) sum -= to.row(i)[one];
    ++i;
  }
  const double divisor = reduction == at::Reduction::Mean ? static_cast<double>(counted) : 1;
  at::Tensor loss = empty_floats({});
  *floats_of(loss) = static_cast<float>(sum / divisor);
  if (torch::autograd::compute_requires_grad(logits)) {
    const auto node = make_node<CrossEntropyBackward>(logits, target, ignored, divisor);
    torch::autograd::set_history(loss, node);
    torch::autograd::set_history(log_probabilities, node);
    node->save(log_probabilities);
  }
  return loss;
}

}  // namespace

void route_cross_entropy() {
  route<at::_ops::cross_entropy_loss, fused_cross_entropy, above_autograd>();
}

}  // namespace fulmen::detail
