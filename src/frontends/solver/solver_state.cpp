#include "frontends/solver/solver_state.h"

#include <iomanip>

#include "base/core/messages.h"
#include "base/core/text.h"

namespace fulmen::detail {

SolverState::SolverState() {
  register_state(
      "blocks", [this] { return save_blocks(); },
      [this](const Value& saved) { from_value(saved, unclaimed_); }, {.per_rank = true});
}

void SolverState::add(const std::string& name, const SolverArray& block) {
  const std::string called = concat("the state ", std::quoted(printable(name)));
  block.expect_writable();
  if (const auto earlier = blocks_.find(name); earlier != blocks_.end()) {
    earlier->second = block;
    return;
  }
  if (closed_) throw Error(called, " comes too late for a resume; register it before the first step");
  if (const auto saved = unclaimed_.find(name); saved != unclaimed_.end()) {
    if (tensor_text(saved->second) != tensor_text(block.view())) {
      throw Error(called, " is ", tensor_text(block.view()), ", and the checkpoint has ",
                  tensor_text(saved->second), "; resume with the same ranks and sizes, or start a new run");
    }
    block.write(saved->second);
    unclaimed_.erase(saved);
  } else if (resumed_) {
    report(MessageLevel::warning,
           concat("the checkpoint has nothing for ", called, ", which keeps its present value"));
  }
  blocks_.emplace(name, block);
}

void SolverState::close() {
  closed_ = true;
  for (const auto& entry : std::exchange(unclaimed_, {})) {
    report(MessageLevel::warning,
           concat("the checkpoint has the state ", std::quoted(printable(entry.first)),
                  ", which the solver has not registered, so later checkpoints will lack it"));
  }
}

Value SolverState::save_blocks() const {
  Value saved = to_value(unclaimed_);
  for (const auto& [name, block] : blocks_) saved[name] = block.read();
  return saved;
}

}  // namespace fulmen::detail
