#include "train/step/finite_check.h"

#include <iomanip>
#include <ranges>

#include <ATen/ATen.h>

#include "base/core/binary.h"
#include "base/core/text.h"

namespace fulmen::detail {
namespace {

constexpr std::size_t most_unread = 100;
constexpr const char* finite_remedy =
    "; look for a NaN or an infinity in the data, or lower the learning rate";

NameSet not_finite(const StateDict& weights) {
  // By device, so that each is waited for once.
  std::unordered_map<at::Device, std::pair<std::vector<std::string>, std::vector<at::Tensor>>> sums;
  for (const auto& weight : weights) {
    // LibTorch cannot add up the types of one byte.
    if (!is_fractional(*weight) || weight->element_size() == 1 || weight->layout() != at::kStrided ||
        weight->is_meta())
      continue;
    sums[weight->device()].first.push_back(weight.key());
    sums[weight->device()].second.push_back(real_view(weight->detach()).sum().to(at::kFloat));
  }
  NameSet faulty;
  for (const auto& [names, values] : sums | std::views::values) {
    const at::Tensor read = at::stack(values).cpu();
    for (const auto* sum = read.const_data_ptr<float>(); const std::string& name : names) {
      // A sum needs no memory, but it may overflow.
      if (!std::isfinite(*sum++) && !weights[name].detach().isfinite().all().item<bool>())
        faulty.insert(name);
    }
  }
  return faulty;
}

}  // namespace

std::string FiniteCheck::Loss::fault(double read) const {
  return concat("the loss is ", number_text(read), " in step ", step, ", at batch ", batch, " of epoch ",
                epoch, finite_remedy);
}

void FiniteCheck::begin(const StateDict& weights) {
  if (!options_.check_finite) return;
  exempt_ = not_finite(weights);
  for (const std::string& name : *exempt_) {
    if (!weights[name].requires_grad() || !weights[name].detach().isnan().any().item<bool>()) continue;
    throw Error("the weight ", std::quoted(name), " has a NaN before step ", progress_.global_step + 1,
                "; start from other weights");
  }
}

std::optional<std::string> FiniteCheck::fault_of(const at::Tensor& loss) {
  if (!exempt_ || !loss.defined() || loss.numel() != 1 || loss.is_complex()) return std::nullopt;
  Loss now{.value = {},
           .step = progress_.global_step + 1,
           .batch = progress_.position.batches,
           .epoch = progress_.epoch};
  if (loss.is_cpu()) {
    const auto read = loss.item<double>();
    return is_fault(read) ? std::optional(now.fault(read)) : std::nullopt;
  }
  if (unread_.size() == most_unread) read_losses();
  now.value = loss.detach().reshape({}).to(at::kFloat, false, /*copy=*/true);
  unread_.push_back(std::move(now));
  return std::nullopt;
}

bool FiniteCheck::is_fault(double loss) {
  faults_in_a_row_ = std::isfinite(loss) ? 0 : faults_in_a_row_ + 1;
  // With float16, the scaler skips a step that overflows.
  return faults_in_a_row_ >= (options_.precision == Precision::fp16_mixed ? 10 : 1);
}

void FiniteCheck::read_losses() {
  // One by one, since stacking them would be a new program for a lazy device, in the middle of a step.
  for (const Loss& loss : unread_) {
    if (const auto read = loss.value.item<double>(); is_fault(read)) throw Error(loss.fault(read));
  }
  unread_.clear();
}

void FiniteCheck::expect_finite(const StateDict& weights) {
  if (!exempt_) return;
  read_losses();
  for (const std::string& name : not_finite(weights)) {
    if (exempt_->contains(name)) continue;
    throw Error("the weight ", std::quoted(name), " is not finite after step ", progress_.global_step,
                finite_remedy);
  }
}

}  // namespace fulmen::detail
