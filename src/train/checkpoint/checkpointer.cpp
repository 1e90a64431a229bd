#include "train/checkpoint/checkpointer.h"

#include <algorithm>

#include "base/formats/pickler.h"
#include "distributed/comm/values.h"

namespace fulmen::detail {
namespace {

/// The weights and all registered state.
Value for_evaluation(const Value& checkpoint) {
  if (checkpoint.find("state_dict") == nullptr) return checkpoint;
  Value lean = without_resume_state(checkpoint);
  if (const Value* states = checkpoint.find("callbacks")) lean["callbacks"] = *states;
  if (const Value* resume = lookup(checkpoint, "fulmen").find("resume")) {
    Value::List ranks;
    for (const Value& rank : resume->at("ranks").as_list()) {
      ranks.emplace_back(Value::Dict{{"state", rank.at("state")}});
    }
    lean["fulmen"]["resume"]["ranks"] = std::move(ranks);
  }
  return lean;
}

/// Adds what only the run's index knows of the time after the checkpoint: the files that were saved, for the
/// callbacks that keep track of them. Returns whether no stop request has ended the run since.
bool consult_index(const RunChoice& choice, Value& checkpoint) {
  if (checkpoint.find("global_step") == nullptr) return false;
  const std::int64_t step = checkpoint.at("global_step").as_int();
  if (checkpoint.find("fulmen") != nullptr) {
    const bool branches = choice.logs.previous_dir != choice.logs.log_dir;
    std::vector<IndexEntry> files = choice.saved;
    std::erase_if(
        files, [&](const IndexEntry& file) { return file.note.empty() || (branches && file.step > step); });
    checkpoint["fulmen"]["saved_files"] = to_value(files);
  }
  return RunFolder::has_index(choice.logs.previous_dir) &&
         std::ranges::none_of(choice.saved, [&](const IndexEntry& entry) {
           return entry.kind == IndexEntry::Kind::stopped && entry.step >= step;
         });
}

}  // namespace

LoadedCheckpoint Checkpointer::open(const std::filesystem::path& ckpt_path, bool needs_folder,
                                    const FitResult& last_fit) {
  const bool sharded = stage_ == Stage::fit && options_.shard != Shard::none && group_.size() > 1;
  RankZeroTensors on_rank_zero;
  Value chosen = from_rank_zero(group_, "the start of a Trainer call", [&] {
    choice_ = stage_ == Stage::fit ? choose_for_fit(options_, ckpt_path, needs_folder, sharded)
                                   : choose_for_evaluation(options_, ckpt_path, needs_folder, last_fit);
    // Any other evaluation may run beside a fit on another machine, and must not write to its copy.
    if (stage_ != Stage::fit && folder() == last_fit.log_dir && !options_.remote_dir.empty()) {
      uploader_.emplace(options_.remote_dir, last_fit.log_dir);
    }
    Value checkpoint = std::exchange(choice_.checkpoint, {});
    if (stage_ != Stage::fit) checkpoint = for_evaluation(checkpoint);
    if (sharded) on_rank_zero.take(checkpoint, for_each_shardable);
    const bool stop_is_pending = consult_index(choice_, checkpoint);
    return Value::Dict{{"log_dir", to_value(choice_.logs.log_dir)},
                       {"file", to_value(choice_.file)},
                       {"stop_is_pending", stop_is_pending},
                       {"checkpoint", std::move(checkpoint)}};
  });
  from_value(chosen.at("log_dir"), choice_.logs.log_dir);
  if (sharded) on_rank_zero.put_back(chosen["checkpoint"], for_each_shardable);
  return {.file = std::move(chosen["checkpoint"]),
          .path = chosen.at("file").as_string(),
          .stop_is_pending = chosen.at("stop_is_pending").as_bool(),
          .reader_rank = group_.rank(),
          .readers = group_.size()};
}

void Checkpointer::reopen(const std::filesystem::path& log_dir, bool listed) {
  choice_.logs.log_dir = log_dir;
  on_rank_zero([&] {
    if (!listed || !RunFolder::has_index(log_dir)) return Value();
    choice_.folder.emplace(log_dir);
    if (!options_.remote_dir.empty()) uploader_.emplace(options_.remote_dir, log_dir);
    return Value();
  });
}

void Checkpointer::record_start(const LoadedCheckpoint& saved, std::int64_t step) {
  if (!choice_.folder) return;
  if (saved) {
    if (choice_.logs.previous_dir != choice_.folder->path()) choice_.saved.clear();
    choice_.folder->resume_run(std::move(choice_.saved),
                               {.kind = IndexEntry::Kind::checkpoint, .step = step, .path = saved.path});
  } else {
    choice_.folder->begin_run();
  }
  // A fit without remote_dir counts too, or a later one would take the older copy for as good.
  const std::filesystem::path& folder = choice_.folder->path();
  if (!options_.remote_dir.empty() || std::filesystem::exists(folder / history_name)) enter_history(folder);
  if (!options_.remote_dir.empty()) uploader_.emplace(options_.remote_dir, folder);
}

std::optional<std::filesystem::path> Checkpointer::folder() const {
  return choice_.folder ? std::optional(choice_.folder->path()) : std::nullopt;
}

void Checkpointer::close() {
  if (uploader_) uploader_->finish();
  uploader_.reset();
  choice_.folder.reset();
}

void Checkpointer::record_stop(std::int64_t step) const {
  if (choice_.folder) choice_.folder->record_stop(step);
}

std::filesystem::path Checkpointer::request(const std::filesystem::path& path, const SaveOptions& options) {
  const Value name = on_rank_zero([&] {
    if (path.empty()) throw Error("save_checkpoint: the path is empty");
    wait_alone();  // One copy of the state at a time.
    return to_value(request_.files.add(path, options));
  });
  request_.timing = std::min(request_.timing.value_or(options.timing), options.timing);
  saved_in_ = std::filesystem::path(name.as_string()).parent_path();
  return name.as_string();
}

Value Checkpointer::assemble(Snapshot state) {
  state.own["version"] = format_version;
  if (stage_ == Stage::fit) {
    state.resume["world_size"] = group_.size();
    state.resume["ranks"] =
        group_.healthy() ? gather_from_ranks(group_, "save_checkpoint", state.rank, Receivers::rank_zero)
                         : Value::List{state.rank};
    state.own["resume"] = std::move(state.resume);
  }
  state.file["fulmen"] = std::move(state.own);
  return std::move(state.file);
}

void Checkpointer::set_resume_point(Snapshot state, const std::vector<std::string>& savers) {
  drop_resume_point();
  const Value checkpoint = assemble(std::move(state));
  const auto keep = [&](Value whole, const FetchTensor& fetch) {
    for_each_shardable(whole, [&](at::Tensor& tensor) { tensor = fetch(tensor); });
    resume_point_.emplace(whole, savers, savers.empty() ? saved_in_ : choice_.logs.log_dir);
  };
  if (const std::exception_ptr failure =
          ShardedTensors(group_, checkpoint).gather_on_demand(checkpoint, keep)) {
    std::rethrow_exception(failure);
  }
}

void Checkpointer::write(Request request, Value checkpoint, const ShardedTensors& sharded,
                         std::int64_t step) {
  RunFolder* folder = choice_.folder && stage_ == Stage::fit ? &*choice_.folder : nullptr;
  if (request.timing != SaveTiming::background || !sharded.empty()) {
    const std::exception_ptr failure =
        sharded.gather_on_demand(std::move(checkpoint), [&](const Value& with_stand_ins, const auto& fetch) {
          request.files.write(with_stand_ins, step, folder, fetch);
        });
    on_rank_zero([&] {
      if (failure) std::rethrow_exception(failure);
      return Value();
    });
  } else if (group_.rank() == 0) {
    if (request.files.weights_only()) checkpoint = without_resume_state(std::move(checkpoint));
    // The copy and the files are freed as soon as they are written, not when the result is fetched.
    writing_ = std::async(
        std::launch::async,
        [files = std::move(request.files), copy = deep_copy(std::move(checkpoint)), step, folder]() mutable {
          std::exchange(files, {}).write(std::exchange(copy, {}), step, folder);
        });
  }
}

void Checkpointer::check() {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    writing_.get();
}

void Checkpointer::wait() {
  from_rank_zero(group_, "the wait for checkpoints", [&] {
    wait_alone();
    return Value();
  });
}

void Checkpointer::wait_alone() {
  if (writing_.valid()) writing_.get();
}

void Checkpointer::note_failure() {
  request_ = {};
  failed_ = true;
}

Value Checkpointer::on_rank_zero(const std::function<Value()>& work) {
  if (group_.healthy() || !failed_) return from_rank_zero(group_, "save_checkpoint", work);
  return group_.rank() == 0 ? work() : Value("");
}

}  // namespace fulmen::detail
