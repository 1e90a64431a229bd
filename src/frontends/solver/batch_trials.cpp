#include "frontends/solver/batch_trials.h"

#include "base/core/messages.h"

namespace fulmen::detail {

c::Batch BatchTrials::tried(c::Batch batch) {
  if (!is_empty(batch)) try_first(scored_, batch, [&](const AnyBatch& copy) { try_loss(copy); });
  return batch;
}

c::Batch BatchTrials::checked(c::Batch batch) {
  if (!all_moderate(batch)) try_loss(model_.batch_of(copy_of(batch)));
  return batch;
}

void BatchTrials::with_model_batch(const c::Batch& batch, const Use& use) {
  const std::int64_t version = version_of(batch);
  AnyBatch any = model_.batch_of(writes_to_batch_ ? copy_of(batch) : batch);
  if (is_empty(batch)) any.samples = 0;
  use(any);
  if (version_of(batch) == version) return;
  writes_to_batch_ = true;
  report(MessageLevel::warning,
         "the model has written to its batch, which may be the solver's own memory; from now on it gets a "
         "copy, but do not change an input in place");
}

void BatchTrials::with_predicted_batch(const c::Batch& batch, const Use& use) {
  if (!try_first(predicted_, batch, use)) with_model_batch(batch, use);
}

bool BatchTrials::try_first(Signatures& known, const c::Batch& batch, const Use& use) {
  Signature signature = signature_of(batch);
  if (known.contains(signature)) return false;
  const c::Batch copy = copy_of(batch);
  const std::int64_t version = version_of(copy);
  use(model_.batch_of(copy));
  writes_to_batch_ = writes_to_batch_ || version_of(copy) != version;
  if (known.size() >= 4096) known.clear();
  known.insert(std::move(signature));
  return true;
}

void BatchTrials::try_loss(const AnyBatch& batch) {
  model_.try_loss([&] { predict_(batch); });
}

}  // namespace fulmen::detail
