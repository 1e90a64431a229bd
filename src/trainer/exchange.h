#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "trainer/run.h"

// What ranks tell each other, beyond gradients.
namespace fulmen::detail {

enum class Receivers : std::uint8_t { all, rank_zero };

/// Every rank's value, by rank, with its tensors on the CPU. This rank's own comes back as it was given.
std::vector<Value> share_values(Group& group, std::string_view name, const Value& mine,
                                Receivers receivers = Receivers::all,
                                WaitPolicy policy = WaitPolicy::until_timeout);

/// Runs `work` on rank 0, however long it takes. Every rank then returns its result or throws its exception.
Value from_rank_zero(Group& group, std::string_view name, const std::function<Value()>& work);

/// Throws on every rank, naming the first difference, unless all have the same `lines`.
void expect_agreement(Group& group, std::string_view what, const std::vector<std::string>& lines,
                      std::string_view remedy);

void broadcast_tensors(Group& group, std::string_view name, const std::vector<at::Tensor>& tensors);

double sum_of_ranks(Group& group, std::string_view name, double own);
/// The sum of the ranks' `weighted` values over that of their weights, unless that is 0.
std::optional<double> mean_of_ranks(Group& group, double weighted, double weight);

/// The group, for a collective that the user's code asks for. Throws where ranks might not all get there.
Group& user_collective(Run& run, std::string_view name);

/// Tells a rank that has no samples whether the step needs it. Returns whether any rank says so.
bool call_standby(Run& run, bool needed);

/// The one small exchange between steps: it reduces the step's metrics, and settles stop requests, signals
/// and the time.
void settle(Run& run);

}  // namespace fulmen::detail
