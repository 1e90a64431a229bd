#include "train/checkpoint/upgrade.h"

#include "train/progress.h"
#include "train/runs/identity.h"

namespace fulmen::detail {
namespace {

void set_default(Value& dict, std::string_view key, Value value) {
  if (dict.find(key) == nullptr) dict[key] = std::move(value);
}

template <class Change>
void change_items(Value& list, const Change& change) {
  if (list.is_none()) return;
  Value::List items = list.as_list();
  std::ranges::for_each(items, change);
  list = std::move(items);
}

/// Release 0.1 saved gradients scaled, and gave each batch of a group the same weight.
void weigh_gradients(Checkpoint& old, const Progress& at) {
  const Value& counts = old.resume.accumulation;
  const double scale = !old.scaler.is_none() && !at.stepped ? old.scaler.at("scale").as_double() : 1;
  const double each = static_cast<double>(at.position.samples) /
                      static_cast<double>(std::max<std::int64_t>(at.position.batches, 1));
  for (RankCheckpoint& rank : old.resume.ranks) {
    for (Value& gradient : rank.gradients)
      gradient.for_each_tensor([&](at::Tensor& tensor) { tensor = tensor / scale; });
    rank.group = Value::Dict{{"unit", each * counts.at("accumulate").as_double()},
                             {"weight", each * counts.at("pending_batches").as_double() /
                                            static_cast<double>(old.resume.world_size)}};
  }
}

/// Version 1 is that of releases 0.1 and 0.2.
Checkpoint from_version_1(Value file) {
  set_default(file["fulmen"], "older_defaults", true);
  if (const Value* sweep = file.at("fulmen").find("sweep")) file["sweep"] = Value(*sweep);
  if (file.at("fulmen").at("best").is_none()) file["fulmen"]["best"] = "";
  Checkpoint old = Checkpoint::from_dict(file);
  add_facts(old.identity, "hyperparameters", old.hyperparameters);
  if (old.left_out.is_none() && !old.resized)
    old.identity.emplace("model.weights", layout_of_weights(old.state_dict));
  if (const Value* state = old.callbacks.find("FileData")) {  // The command's data module.
    Value& schema = old.schemas["FileData"] = state->at("schema");
    schema["training_samples"] = to_value(old.resume.samples);
    schema["is_from_version_1"] = true;
    old.callbacks = without(old.callbacks, {"FileData"});
  }
  if (!old.resumes_exactly()) return old;

  ResumeState& resume = old.resume;
  set_default(resume.progress, "shuffles_in_memory", true);
  const auto at = from_value<Progress>(resume.progress);
  old.identity.insert({{"seed", concat(at.seed)}, {"data.samples", concat(to_value(resume.samples))}});
  resume.accumulation = resume.progress;
  from_value(resume.progress.at("elapsed"), resume.elapsed);
  from_value(resume.progress.at("evaluation_steps"), resume.evaluation_steps);
  for (const auto& metric : resume.metrics.as_dict()) {
    set_default(resume.measured_at, metric.first.as_string(), std::max<std::int64_t>(at.validated_at, 0));
  }
  for (RankCheckpoint& rank : resume.ranks) rank.all_stop_requests.merge(std::map(rank.stop_requests));
  if (resume.ranks.at(0).group.is_none()) weigh_gradients(old, at);

  // The command saved its optimizer's options as it had given them.
  if (const Value& given = lookup(old.hyperparameters, "optimizer");
      given.find("name") != nullptr && old.hyperparameters.find("file") != nullptr) {
    resume.configured_groups = Value::List{Value(Value::List{given})};
  }
  const auto keep_warmup_as_it_was = [](Value& scheduler) {
    if (scheduler.find("then") != nullptr)
      set_default(scheduler, "clock", Value::Dict{{"counts_own_steps", true}});
  };
  change_items(old.lr_schedulers, keep_warmup_as_it_was);
  change_items(resume.lr_schedulers, keep_warmup_as_it_was);
  for (const auto& [key, state] : old.callbacks.as_dict()) {
    if (key.as_string().starts_with("ModelCheckpoint{") && state.find("run_dir") != nullptr)
      from_value(state.at("run_dir"), old.folder);
  }
  return old;
}

}  // namespace

Checkpoint upgrade(Value file) {
  const Value& version = lookup(lookup(file, "fulmen"), "version");
  if (!version.is_none() && version.as_int() > format_version) {
    throw Error("it has format version ", version, ", and this Fulmen reads up to ", format_version,
                "; upgrade Fulmen");
  }
  return version == 1 ? from_version_1(std::move(file)) : Checkpoint::from_dict(file);
}

}  // namespace fulmen::detail
