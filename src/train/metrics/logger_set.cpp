#include "train/metrics/logger_set.h"

namespace fulmen::detail {

LoggerSet::LoggerSet(const std::vector<Logger*>& loggers) {
  UniqueKeys keys;
  for (Logger* logger : loggers) all_.emplace_back(logger, keys.next(logger->state_key()));
}

void LoggerSet::open(const LogTarget& target, const LoadedCheckpoint& saved) {
  for (const auto& [logger, key] : all_) {
    // A logger that the checkpoint does not know cannot tell which of the earlier logs came before it.
    LogTarget own = target;
    if (saved.resume.loggers.find(key) == nullptr) own.previous_dir.clear();
    logger->open(own);
    opened_.push_back(logger);
  }
}

void LoggerSet::write_row(const Accumulators& row, std::int64_t epoch, std::int64_t step) const {
  Metrics values = {{"epoch", static_cast<double>(epoch)}};
  for (const auto& [name, accumulator] : row) {
    // The row has an epoch and a step of its own. "step" becomes "step_", so "step_" must become "step__".
    const std::string_view stem = std::string_view(name).substr(0, name.find_last_not_of('_') + 1);
    values[stem == "epoch" || stem == "step" ? name + '_' : name] = accumulator.value();
  }
  for (Logger* logger : opened_) logger->log_metrics(values, step);
}

void LoggerSet::flush(const std::optional<CheckpointInfo>& best) const {
  for (Logger* logger : opened_) {
    if (best) logger->log_best(*best);
    logger->flush();
  }
}

void LoggerSet::close(RunStatus status) {
  while (!opened_.empty()) {
    Logger* logger = opened_.back();
    opened_.pop_back();
    logger->close(status);
  }
}

void LoggerSet::save(Checkpoint& state) const {
  Value& states = state.resume.loggers = Value::Dict();
  for (std::size_t i = 0; i < opened_.size(); ++i) states[all_[i].second] = opened_[i]->save_state();
}

void LoggerSet::restore(const LoadedCheckpoint& saved) const {
  for (const auto& [logger, key] : all_) {
    if (const Value* state = saved.resume.loggers.find(key)) logger->load_state(*state);
  }
}

}  // namespace fulmen::detail
