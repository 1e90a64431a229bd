#include "plugins/callbacks/retention.h"

#include <algorithm>
#include <cmath>

namespace fulmen::detail {

bool Retention::is_better(double score, double other) const {
  return monitor && !std::isnan(score) && (std::isnan(other) || monitor->better(score, other));
}

const CheckpointInfo& Retention::best_of(const std::vector<CheckpointInfo>& kept) const {
  const CheckpointInfo& best =
      *std::ranges::min_element(kept, std::bind_front(&Retention::is_better, this), &CheckpointInfo::score);
  return std::isnan(best.score) ? kept.back() : best;
}

const CheckpointInfo& Retention::worst_of(const std::vector<CheckpointInfo>& kept) const {
  return *std::ranges::max_element(kept, std::bind_front(&Retention::is_better, this),
                                   &CheckpointInfo::score);
}

std::optional<std::vector<std::filesystem::path>> Retention::decide(std::vector<CheckpointInfo> kept,
                                                                    const CheckpointInfo& fresh) const {
  std::vector<std::filesystem::path> replaced;
  const auto drop = [&](const CheckpointInfo& file) {
    replaced.push_back(file.path);
    kept.erase(kept.begin() + (&file - kept.data()));
  };
  const auto is_full = [&] { return top_k > 0 && std::ssize(kept) >= top_k; };
  // After a resume, there may be a file of this step already, which then is the one to beat or to replace.
  if (const auto redone = std::ranges::find(kept, fresh.step, &CheckpointInfo::step); redone != kept.end()) {
    if (!keeps_latest && is_better(redone->score, fresh.score)) return std::nullopt;
    drop(*redone);
  } else if (!keeps_latest && is_full() && !is_better(fresh.score, worst_of(kept).score)) {
    return std::nullopt;
  }
  if (keeps_latest && !kept.empty()) {
    const CheckpointInfo& best = best_of(kept);
    if (!std::isnan(best.score) && !is_better(fresh.score, best.score))
      kept.erase(kept.begin() + (&best - kept.data()));
  }
  while (is_full()) drop(worst_of(kept));
  return replaced;
}

}  // namespace fulmen::detail
