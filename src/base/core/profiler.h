#pragma once

#include <chrono>
#include <string_view>

#include <fulmen/core/metrics.h>

namespace fulmen::detail {

/// Shares time out among named parts of the work. A part within another takes its time from the outer one.
class Profiler {
 public:
  explicit Profiler(bool enabled) : enabled_(enabled) {}

  class [[nodiscard]] Part {
   public:
    Part(Profiler& profiler, std::string_view name) : profiler_(profiler), outer_(profiler.enter(name)) {}
    Part(const Part&) = delete;
    Part& operator=(const Part&) = delete;
    ~Part() { profiler_.enter(outer_); }

   private:
    Profiler& profiler_;
    std::string_view outer_;
  };

  /// Forgets the time so far, which went into starting up.
  void restart();
  const Metrics& seconds() const { return seconds_; }
  /// A table of the parts, with advice if the loader is what holds the run up.
  std::string report(std::int64_t batches) const;

 private:
  std::string_view enter(std::string_view name) { return enabled_ ? switch_to(name) : name; }
  std::string_view switch_to(std::string_view name);

  bool enabled_;
  std::string_view current_ = "trainer";
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  Metrics seconds_;
};

}  // namespace fulmen::detail
