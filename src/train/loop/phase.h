#pragma once

#include <exception>

#include <fulmen/core/metrics.h>
#include <fulmen/core/value.h>
#include <fulmen/data/source.h>

namespace fulmen::detail {

/// What `log` and `collect` may do.
enum class Scope : std::uint8_t { none, train_epoch, train_batch, eval_epoch, eval_batch };

/// What the loops are in the middle of, which decides what `Context` shows and allows.
struct Phase {
  Scope scope = Scope::none;
  const RankBatch* batch = nullptr;
  std::int64_t batch_idx = 0;
  std::int64_t dataloader_idx = 0;
  bool evaluating = false;
  bool sanity_checking = false;
  bool alone_on_rank_zero = false;
  /// Whether a rank without samples is waiting to hear if this step needs it.
  bool rank_on_standby = false;
  Value* checkpoint = nullptr;
  std::exception_ptr exception = nullptr;
  /// Where `collect` puts its rows, while a stepper runs `predict_step`.
  Outputs* prediction = nullptr;
  /// Whether those keep their graph.
  bool differentiates = false;

  bool in_batch() const { return scope == Scope::train_batch || scope == Scope::eval_batch; }
};

/// Changes the phase until the end of a block.
class [[nodiscard]] PhaseGuard {
 public:
  PhaseGuard(Phase& phase, Scope scope) : phase_(phase), outer_(phase) { phase_.scope = scope; }
  PhaseGuard(const PhaseGuard&) = delete;
  PhaseGuard& operator=(const PhaseGuard&) = delete;
  ~PhaseGuard() { phase_ = outer_; }

  Phase* operator->() const { return &phase_; }

 private:
  Phase& phase_;
  Phase outer_;
};

}  // namespace fulmen::detail
