#pragma once

#include <fulmen/cli/binding.h>
#include <fulmen/fulmen.h>

namespace fulmen::detail {

/// The `optimizer` and `scheduler` sections. The `name` in each says which other options it has.
class OptimizerConfig {
 public:
  Binding bind_optimizer();
  Binding bind_scheduler();

  bool is_left_out() const { return optimizer_.empty() && scheduler_.empty(); }
  /// A section, with its defaults filled in.
  Value optimizer_options() const;
  Value scheduler_options() const;
  Optimizers make(const StateDict& parameters, const Context& ctx) const;

 private:
  /// What files and flags have given, in their order.
  Value::Dict optimizer_;
  Value::Dict scheduler_;
};

}  // namespace fulmen::detail
