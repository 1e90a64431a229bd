#pragma once

#include <chrono>
#include <map>

#include <fulmen/trainer/results.h>

#include "distributed/comm/group.h"
#include "train/progress.h"
#include "train/step/accumulation.h"

namespace fulmen::detail {

/// Says whether training should stop, and why: a limit, a request or a signal. It goes only by what the ranks
/// have agreed on, so all of them stop at the same step.
class StopRule {
 public:
  /// This rank's reasons for a stop, by who gave them.
  using Requests = std::map<std::string, std::string>;

  StopRule(const TrainerOptions& options, const Progress& progress, const Accumulation& accumulation)
      : options_(options), progress_(progress), accumulation_(accumulation) {}

  Requests& requests() { return requests_; }
  /// Counts on from `elapsed`.
  void start_clock();

  /// Between steps: a single process looks at its requests, signals and clock.
  void poll();
  /// Several ranks add up their reports in its place. They exchange more only if one of them has news.
  std::vector<double> report(int rank) const;
  void agree(Group& group, const std::vector<double>& sum_of_reports);

  std::optional<StopReason> reason();
  bool interrupted() { return reason() == StopReason::interrupted; }
  bool is_requested() const { return agreed_.request.has_value(); }
  int signal() const { return agreed_.signal; }
  double elapsed() const { return elapsed_; }

  /// Why the fit has ended, once it has.
  std::optional<StopReason> outcome() const { return outcome_; }
  void conclude(StopReason reason) { outcome_ = reason; }
  std::string message() const;

  void save(Checkpoint& state) const;
  void restore(const LoadedCheckpoint& saved);

 private:
  struct Causes {
    std::optional<std::string> request;
    int signal = 0;
    FULMEN_FIELDS(request, signal)
    bool operator==(const Causes&) const = default;
  };

  Causes own_causes() const;
  double own_elapsed() const;
  bool minimum_met() const;

  const TrainerOptions& options_;
  const Progress& progress_;
  const Accumulation& accumulation_;
  Requests requests_;
  /// What this rank last told the others.
  Causes told_;
  Causes agreed_;
  double elapsed_ = 0;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  std::optional<StopReason> outcome_;
  bool told_of_minimum_ = false;
};

}  // namespace fulmen::detail
