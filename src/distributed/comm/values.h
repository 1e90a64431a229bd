#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include <fulmen/core/convert.h>

#include "distributed/comm/group.h"

// Collectives on values and on lists of tensors.
namespace fulmen::detail {

/// Every rank's value, by rank, with its tensors on the CPU. This rank's own comes back as it was given. Its
/// cost grows with the job, so a step in steady state does without it.
std::vector<Value> gather_from_ranks(Group& group, std::string_view name, const Value& mine,
                                     Receivers receivers = Receivers::all);

/// The same for dictionaries. If all are empty, it gives none, at a fixed cost.
std::vector<Value> gather_entries(Group& group, std::string_view name, const Value& mine);

/// The value of `root`, with its tensors on the CPU. There it comes back as it was given.
Value broadcast_value(Group& group, std::string_view name, const Value& value, int root = 0,
                      WaitPolicy policy = WaitPolicy::until_timeout);

/// Runs `work` on rank 0, however long it takes. Every rank then returns its result or throws its exception.
Value from_rank_zero(Group& group, std::string_view name, const std::function<Value()>& work);

/// Throws on every rank, naming the first difference, unless all have the same `lines`.
void expect_agreement(Group& group, std::string_view what, const std::vector<std::string>& lines,
                      std::string_view remedy);

void broadcast_tensors(Group& group, std::string_view name, const std::vector<at::Tensor>& tensors);

bool on_any_rank(Group& group, std::string_view name, bool holds);
double sum_of_ranks(Group& group, std::string_view name, double own);
/// The sum of the ranks' `weighted` values over that of their weights, unless that is 0.
std::optional<double> mean_of_ranks(Group& group, double weighted, double weight);
/// The same for each rank's `loss`, which is left out if it is undefined or has the weight 0.
std::optional<double> mean_loss(Group& group, const at::Tensor& loss, double weight);

}  // namespace fulmen::detail
