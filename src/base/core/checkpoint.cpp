#include "base/core/checkpoint.h"

namespace fulmen::detail {
namespace {

constexpr std::array<std::pair<const char*, Value Checkpoint::*>, 8> lightning_entries = {
    {{"state_dict", &Checkpoint::state_dict},
     {"current_model_state", &Checkpoint::training_weights},
     {"loops", &Checkpoint::loops},
     {"hyper_parameters", &Checkpoint::hyperparameters},
     {"callbacks", &Checkpoint::callbacks},
     {"optimizer_states", &Checkpoint::optimizer_states},
     {"lr_schedulers", &Checkpoint::lr_schedulers},
     {"MixedPrecision", &Checkpoint::scaler}}};

}  // namespace

void Checkpoint::drop_resume_state() {
  callbacks = optimizer_states = lr_schedulers = scaler = {};
  resume = {};
}

Value Checkpoint::to_dict() const {
  // Lightning migrates from the release that a file names.
  Value file =
      Value::Dict{{"epoch", epoch}, {"global_step", global_step}, {"pytorch-lightning_version", "2.6.6"}};
  for (const auto& [key, member] : lightning_entries) {
    if (!(this->*member).is_none()) file[key] = this->*member;
  }
  if (!hyperparameters.is_none()) file["hparams_name"] = "kwargs";
  for (const auto& [key, item] : other_entries) file[key.as_string()] = item;
  Value& own = file["fulmen"] = to_value(*this);
  own["version"] = format_version;
  if (!resume.ranks.empty()) own["resume"] = to_value(resume);
  return file;
}

Checkpoint Checkpoint::from_dict(const Value& file) {
  Checkpoint read;
  if (file.find("state_dict") == nullptr && file.find("fulmen") == nullptr) {
    read.state_dict = file;
    return read;
  }
  for (const auto& [key, item] : file.as_dict()) {
    const auto is_it = [&name = key](const auto& entry) { return name == entry.first; };
    if (const auto* known = std::ranges::find_if(lightning_entries, is_it);
        known != lightning_entries.end()) {
      read.*known->second = item;
    } else if ((key == "epoch" || key == "global_step") && item.is<std::int64_t>()) {
      (key == "epoch" ? read.epoch : read.global_step) = item.as_int();
    } else if (key == "fulmen") {
      from_value(item, read);
      if (const Value* state = item.find("resume")) from_value(*state, read.resume);
    } else if (key.is<std::string>()) {
      read.other_entries.emplace_back(key, item);
    }
  }
  return read;
}

void Checkpoint::edit(const std::function<void(Value&)>& change) {
  Value file = to_dict();
  change(file);
  *this = from_dict(file);
}

void for_each_shardable(Value& file, const std::function<void(at::Tensor&)>& visit) {
  if (file.find("optimizer_states") != nullptr) file["optimizer_states"].for_each_tensor(visit);
  if (lookup(lookup(file, "fulmen"), "resume").find("gradients") != nullptr) {
    file["fulmen"]["resume"]["gradients"].for_each_tensor(visit);
  }
}

const RankCheckpoint* LoadedCheckpoint::rank() const {
  return reader_rank < std::ssize(resume.ranks) ? &resume.ranks[static_cast<std::size_t>(reader_rank)]
                                                : nullptr;
}

std::vector<RankCheckpoint> LoadedCheckpoint::inherited_ranks() const {
  std::vector<RankCheckpoint> inherited;
  for (int number = 0; const RankCheckpoint& entry : resume.ranks) {
    if (number++ % readers == reader_rank) inherited.push_back(entry);
  }
  return inherited;
}

}  // namespace fulmen::detail
