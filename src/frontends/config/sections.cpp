#include "frontends/config/sections.h"

#include <algorithm>

#include <fulmen/fulmen.h>

namespace fulmen {

using Names = std::vector<std::string>;

// NOLINTBEGIN(misc-use-anonymous-namespace): `parse` finds these by the namespace of their argument.
static Names option_names(ClipAlgorithm /*unused*/) {
  return {"norm", "value"};
}
static Names option_names(Precision /*unused*/) {
  return {"fp32", "fp64", "bf16_true", "bf16_mixed", "fp16_mixed"};
}
static Names option_names(PruningFn /*unused*/) {
  return {"l1_unstructured", "random_unstructured", "ln_structured", "random_structured"};
}
static Names option_names(Shard /*unused*/) {
  return {"none", "optimizer"};
}
static Names option_names(Strategy /*unused*/) {
  return {"ddp", "ddp_spawn"};
}
// NOLINTEND(misc-use-anonymous-namespace)

namespace detail {
namespace {

#define O FULMEN_OPTION

template <class T>
ComponentKind plain_kind(const char* name) {
  return {name, [] { return Component{"", {}, [] { return Plugin(std::make_shared<T>()); }}; }};
}

Binding bind_amount(PruneAmount& amount) {
  const auto given = std::make_shared<BatchAmount>(fraction(0.5));
  return {.name = "amount",
          .get = [given] { return show(*given); },
          .set =
              [given, &amount](const Value& value) {
                *given = parse_amount(value);
                amount = given->count() ? PruneAmount(given->count().value_or(0))
                                        : PruneAmount(given->share().value_or(0));
              }};
}

Binding bind_fast_dev_run(int& count) {
  Binding binding = bind_option("fast_dev_run", count);
  binding.set = [&count](const Value& value) {
    const std::string text = parse_text(value);
    count = text.find_first_of("0123456789") == std::string::npos ? static_cast<int>(parse_bool(value))
                                                                  : parse<int>(value);
  };
  return binding;
}

}  // namespace

Binding bind_trainer(TrainerOptions& o) {
  return {.name = "trainer",
          .members = {O(accelerator),
                      O(accumulate_grad_batches),
                      O(allow_tf32),
                      O(benchmark),
                      O(broadcast_buffers),
                      O(channels_last),
                      O(check_finite),
                      O(check_val_every_n_epoch),
                      O(compile),
                      O(default_root_dir),
                      O(detect_anomaly),
                      O(deterministic),
                      O(devices),
                      O(enable_checkpointing),
                      O(enable_model_summary),
                      O(enable_progress_bar),
                      bind_fast_dev_run(o.fast_dev_run),
                      O(find_unused_parameters),
                      O(fused_optimizers),
                      O(gradient_clip_algorithm),
                      O(gradient_clip_val),
                      O(gradients_in_evaluation),
                      O(handle_signals),
                      O(limit_predict_batches),
                      O(limit_test_batches),
                      O(limit_train_batches),
                      O(limit_val_batches),
                      O(log_every_n_steps),
                      O(logger),
                      O(manage_threads),
                      O(max_epochs),
                      O(max_steps),
                      O(max_time),
                      O(min_epochs),
                      O(min_steps),
                      O(network_interface),
                      O(num_nodes),
                      O(num_sanity_val_steps),
                      O(overfit_batches),
                      O(precision),
                      O(profiler),
                      O(reload_dataloaders_every_n_epochs),
                      O(remote_dir),
                      O(requeue_signal),
                      O(run_name),
                      O(save_frozen_weights),
                      O(shard),
                      O(strategy),
                      O(sync_batchnorm),
                      O(timeout),
                      O(tuned_kernels),
                      O(val_check_interval)}};
}

std::vector<ComponentKind> callback_kinds() {
  return {
      FULMEN_KIND(BackboneFinetuning, O(backbone), O(backbone_initial_ratio_lr), O(growth), O(should_align),
                  O(train_bn), O(unfreeze_backbone_at_epoch)),
      FULMEN_KIND(ChromeTrace, O(skip_batches), O(trace_batches)),
      plain_kind<DeviceStatsMonitor>("DeviceStatsMonitor"),
      FULMEN_KIND(EarlyStopping, O(check_finite), O(check_on_train_epoch_end), O(divergence_threshold),
                  O(min_delta), O(monitor), O(patience), O(stopping_threshold), O(strict)),
      FULMEN_KIND(EMAWeightAveraging, O(decay), O(update_every_n_steps), O(update_starting_at_epoch),
                  O(update_starting_at_step), O(use_buffers)),
      FULMEN_KIND(GradientAccumulationScheduler, O(scheduling)),
      FULMEN_KIND(LearningRateMonitor, O(logging_interval)),
      FULMEN_KIND(ModelCheckpoint, O(auto_insert_metric_name), O(background), O(dirpath),
                  O(enable_version_counter), O(every_n_epochs), O(every_n_train_steps), O(filename),
                  O(monitor), O(save_last), O(save_on_train_epoch_end), O(save_top_k), O(save_weights_only),
                  O(train_time_interval)),
      FULMEN_KIND(ModelPruning, bind_amount(o.amount), O(make_pruning_permanent), O(parameter_names),
                  O(prune_on_train_epoch_end), O(pruning_dim), O(pruning_fn), O(pruning_norm),
                  O(resample_parameters), O(use_global_unstructured), O(use_lottery_ticket_hypothesis),
                  O(verbose)),
      FULMEN_KIND(ModelSummary, O(max_depth)),
      FULMEN_KIND(OnExceptionCheckpoint, O(dirpath), O(filename)),
      FULMEN_KIND(PredictionWriter, O(dirpath)),
      FULMEN_KIND(ProgressBar, O(refresh_rate)),
      FULMEN_KIND(SpikeDetection, O(atol), O(rtol), O(warmup), O(window)),
      FULMEN_KIND(StochasticWeightAveraging, O(annealing_epochs), O(swa_epoch_start), O(swa_lr)),
      plain_kind<ThroughputMonitor>("ThroughputMonitor"),
      FULMEN_KIND(WeightAveraging, O(decay), O(update_every_n_steps), O(update_starting_at_epoch),
                  O(update_starting_at_step), O(use_buffers)),
  };
}

std::vector<ComponentKind> logger_kinds() {
  std::vector<ComponentKind> kinds = {plain_kind<CSVLogger>("CSVLogger"), plain_kind<SVGLogger>("SVGLogger"),
                                      plain_kind<TensorBoardLogger>("TensorBoardLogger")};
  std::ranges::copy(mlflow_kinds(), std::back_inserter(kinds));
  return kinds;
}

Binding bind_components(const std::string& name, std::vector<ComponentKind> kinds,
                        std::vector<Component>& chosen) {
  const auto get = [&chosen] {
    Value::Dict shown;
    for (const Component& component : chosen) {
      shown.emplace_back(component.key, show_members(component.options));
    }
    return Value(shown);
  };
  const auto set = [&chosen, name, kinds = std::move(kinds)](const Value& given) {
    Names names;
    for (const ComponentKind& one : kinds) names.push_back(one.name);
    for (const auto& entry : parse_map(given)) {
      const auto [written, value] = split_key(entry.first.as_string(), entry.second);
      const std::size_t mark = std::min(written.find('#'), written.size());
      const ComponentKind& wanted = kinds[find_name(written.substr(0, mark), names, name + ".")];
      const std::string key = wanted.name + written.substr(mark);
      const bool is_switch = value.is<std::string>() && !value.as_string().starts_with('{');
      if (is_switch && !parse_bool(value)) {
        std::erase_if(chosen, [&](const Component& component) { return component.key == key; });
        continue;
      }
      if (std::ranges::count(chosen, key, &Component::key) == 0) chosen.emplace_back(wanted.make()).key = key;
      if (!is_switch) {
        apply_options(std::ranges::find(chosen, key, &Component::key)->options, parse_map(value),
                      concat(name, '.', key, '.'));
      }
    }
  };
  return {.name = name, .get = get, .set = set};
}

}  // namespace detail
}  // namespace fulmen
