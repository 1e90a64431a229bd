#include "train/loop/checked_options.h"

#include <algorithm>
#include <iomanip>
#include <set>

#include "base/core/files.h"
#include "base/core/text.h"
#include "distributed/launch/fork.h"
#include "distributed/launch/kubeflow.h"
#include "distributed/launch/launchers.h"
#include "train/runs/remote_run.h"

namespace fulmen::detail {
namespace {

constexpr std::int64_t most_devices = 1024;

void check_amount(const OptionCheck& check, std::string_view field, const BatchAmount& amount) {
  const double share = amount.share().value_or(0);
  check.that(amount.count().value_or(0) >= 0 && share >= 0 && share <= 1, field, amount,
             "0 or more batches, or a fraction from 0 to 1");
}

void check_job(const OptionCheck& check, const TrainerOptions& o) {
  const std::int64_t devices = o.devices.count().value_or(1);
  check.that(devices == -1 || (devices >= 1 && devices <= most_devices), "devices", devices,
             concat("from 1 to ", most_devices, ", or -1 for all"));
  const std::vector<int>& indices = o.devices.indices();
  check.that(std::set(indices.begin(), indices.end()).size() == indices.size() &&
                 std::ranges::none_of(indices, [](int index) { return index < 0; }),
             "devices", join(indices), "a list of different indices, none below 0");
  const std::int64_t nodes = o.num_nodes.value_or(1);
  check.that(nodes >= 1 && nodes <= 65536, "num_nodes", nodes, "from 1 to 65536");
  check.that(o.requeue_signal >= 0 && o.requeue_signal <= SIGRTMAX && o.requeue_signal != SIGKILL &&
                 o.requeue_signal != SIGSTOP,
             "requeue_signal", o.requeue_signal, "a signal that can be caught, or 0");
  check.above_zero("timeout", o.timeout.count());
}

void check_loops(const OptionCheck& check, const TrainerOptions& o) {
  check.at_least(1, "accumulate_grad_batches", o.accumulate_grad_batches);
  check.at_least(1, "check_val_every_n_epoch", o.check_val_every_n_epoch);
  check.at_least(0, "fast_dev_run", o.fast_dev_run);
  check.at_least(0, "gradient_clip_val", o.gradient_clip_val);
  check_amount(check, "limit_predict_batches", o.limit_predict_batches);
  check_amount(check, "limit_test_batches", o.limit_test_batches);
  check_amount(check, "limit_train_batches", o.limit_train_batches);
  check_amount(check, "limit_val_batches", o.limit_val_batches);
  check.at_least(0, "log_every_n_steps", o.log_every_n_steps);
  check.at_least(-1, "max_epochs", o.max_epochs);
  check.at_least(-1, "max_steps", o.max_steps);
  if (o.max_time) check.at_least(0, "max_time", o.max_time->count());
  check.at_least(0, "min_epochs", o.min_epochs);
  check.at_least(0, "min_steps", o.min_steps);
  check.at_least(-1, "num_sanity_val_steps", o.num_sanity_val_steps);
  if (o.overfit_batches) check_amount(check, "overfit_batches", *o.overfit_batches);
  check.at_least(0, "reload_dataloaders_every_n_epochs", o.reload_dataloaders_every_n_epochs);
  check.that(o.run_name.find_first_of(std::string_view("/\0", 2)) == std::string::npos && o.run_name != "." &&
                 o.run_name != "..",
             "run_name", std::quoted(o.run_name), "the name of one folder; put the rest in default_root_dir");
  const BatchInterval interval = o.val_check_interval;
  if (interval.time()) check.above_zero("val_check_interval", interval.time()->count());
  check.that(interval.count() > 0 || (interval.share() > 0 && interval.share() <= 1), "val_check_interval",
             interval, "1 or more batches, or a fraction above 0 and up to 1");
  check.that(o.check_val_every_n_epoch || interval.count() || interval.time(), "val_check_interval", interval,
             "a number of batches or a time when check_val_every_n_epoch is empty");
}

}  // namespace

TrainerOptions resolve_options(TrainerOptions options) {
  const OptionCheck check("Trainer");
  check_job(check, options);
  check_loops(check, options);
  expect_local(options.default_root_dir);
  if (!options.remote_dir.empty()) check_remote_dir(options.remote_dir);

  if (options.network_interface.empty()) {
    options.network_interface = variable("GLOO_SOCKET_IFNAME").value_or("");
  }
  std::erase(options.network_interface, ' ');
  if (options.gradient_clip_val == 0) options.gradient_clip_val.reset();
  if (options.max_steps.value_or(0) == -1) options.max_steps.reset();
  if (options.min_steps && !options.min_epochs) options.min_epochs = 1;
  if (is_zero(options.overfit_batches)) {
    options.overfit_batches.reset();
  }
  if (options.overfit_batches) {
    options.limit_train_batches = options.limit_val_batches = *options.overfit_batches;
  }
  if (options.fast_dev_run > 0) {
    options.limit_predict_batches = options.limit_test_batches = batches(options.fast_dev_run);
    options.limit_train_batches = options.limit_val_batches = batches(options.fast_dev_run);
    options.check_val_every_n_epoch = 1;
    options.max_epochs = 1;
    options.max_steps = options.fast_dev_run;
    options.max_time.reset();
    options.num_sanity_val_steps = 0;
    options.val_check_interval = fraction(1);
  }
  return options;
}

JobRequest job_request(const TrainerOptions& options) {
  const bool has_ranks = options.rendezvous || options.communicator;
  const std::optional<Pods> pods = has_ranks ? std::nullopt : detect_pods();
  JobRequest request{.devices = options.devices.count(),
                     .num_nodes = options.num_nodes,
                     .pods = pods,
                     .rendezvous = options.rendezvous,
                     .strategy = options.strategy};
  if (request.devices.value_or(pods ? -1 : 1) != -1) return request;
  const auto count = [&] { return options.accelerator.resolve()->auto_device_count(); };
  if (has_ranks || detect_launch(pods) || (pods && pods->ranks)) {
    request.devices.reset();
  } else {
    // Counting starts a GPU's driver, which would not survive the forks of ddp_spawn.
    request.devices = std::max(1, options.strategy == Strategy::ddp_spawn ? count_in_fork(count) : count());
  }
  return request;
}

JobSettings job_settings(const TrainerOptions& options) {
  const auto timeout = std::min<std::chrono::duration<double>>(
      options.timeout, std::chrono::days(20));  // c10d counts in 32 bits.
  return {.network_interface = options.network_interface,
          .timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout)};
}

}  // namespace fulmen::detail
