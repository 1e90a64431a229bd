// The callbacks and loggers that a Trainer has unless it is told otherwise.
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/model_summary.h>
#include <fulmen/callbacks/progress_bar.h>
#include <fulmen/loggers/csv_logger.h>
#include <fulmen/loggers/svg_logger.h>
#include <fulmen/loggers/tensorboard_logger.h>

#include "train/loop/trainer_state.h"

namespace fulmen::detail {
namespace {

template <class T, class Base>
void add_if(bool wanted, std::vector<Default<Base>>& defaults) {
  if (!wanted) return;
  defaults.push_back({.made = std::make_shared<T>(),
                      .stands_in = [](const Base& own) { return dynamic_cast<const T*>(&own) != nullptr; }});
}

}  // namespace

std::vector<Default<Callback>> default_callbacks(const TrainerOptions& options) {
  std::vector<Default<Callback>> defaults;
  add_if<ModelSummary>(options.enable_model_summary, defaults);
  add_if<ProgressBar>(options.enable_progress_bar, defaults);
  add_if<ModelCheckpoint>(options.enable_checkpointing, defaults);
  return defaults;
}

std::vector<Default<Logger>> default_loggers(const TrainerOptions& options) {
  std::vector<Default<Logger>> defaults;
  add_if<CSVLogger>(options.logger, defaults);
  add_if<TensorBoardLogger>(options.logger, defaults);
  add_if<SVGLogger>(options.logger, defaults);
  return defaults;
}

}  // namespace fulmen::detail
