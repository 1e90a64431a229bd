#include "train/loop/sample_count_check.h"

#include <algorithm>
#include <ranges>

#include "base/core/text.h"
#include "distributed/comm/values.h"

namespace fulmen::detail {
namespace {

bool is_ambiguous(const std::vector<std::int64_t>& rows) {
  return std::ranges::adjacent_find(rows, std::ranges::not_equal_to()) != rows.end();
}

void expect_comparable(const std::vector<std::int64_t>& one, const std::vector<std::int64_t>& other) {
  if (one == other || (!is_ambiguous(one) && !is_ambiguous(other))) return;
  throw Error(
      "the tensors of one batch have ", join(one), " rows and those of another have ", join(other),
      ", so nothing says how much each batch counts in a mean; in the step, call "
      "ctx.set_loss_weight with the number of samples that its loss is a mean of, such as 1 for a graph");
}

}  // namespace

void SampleCountCheck::note(std::int64_t loader, const RankBatch& batch) {
  if (batch.samples == 0 || batch.rows.empty()) return;
  expect_comparable(first_.try_emplace(loader, batch.rows).first->second, batch.rows);
}

void SampleCountCheck::compare_ranks(Group& group) const {
  constexpr const char* name = "the comparison of the batches' rows";
  if (!on_any_rank(group, name, std::ranges::any_of(first_ | std::views::values, is_ambiguous))) return;
  decltype(first_) seen;
  for (const Value& theirs : gather_from_ranks(group, name, to_value(first_))) {
    for (const auto& [loader, rows] : from_value<decltype(first_)>(theirs)) {
      expect_comparable(seen.try_emplace(loader, rows).first->second, rows);
    }
  }
}

}  // namespace fulmen::detail
