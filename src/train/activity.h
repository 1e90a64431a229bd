#pragma once

#include <utility>

namespace fulmen::detail {

/// What the run is doing, for error messages: a hook, a step, "backward" and the like.
class Activity {
 public:
  const char* name() const { return name_; }

  /// If `work` throws, the name stays, to tell where.
  template <class Work>
  void during(const char* name, const Work& work) {
    const char* outer = std::exchange(name_, name);
    work();
    name_ = outer;
  }

 private:
  const char* name_ = "the Trainer";
};

}  // namespace fulmen::detail
