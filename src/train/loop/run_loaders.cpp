#include "train/loop/run_loaders.h"

#include <cmath>
#include <numeric>

#include <fulmen/core/messages.h>

#include "base/formats/mapped_files.h"
#include "distributed/comm/values.h"
#include "train/loop/checked_options.h"

namespace fulmen::detail {
namespace {

std::optional<std::int64_t> lower_limit(std::optional<std::int64_t> a, std::optional<std::int64_t> b) {
  return a && b ? std::min(a, b) : std::max(a, b);
}

std::string loader_text(const SourceTraits& traits) {
  if (traits.checksum != 0) return concat("listed batches with the checksum ", traits.checksum);
  return traits.samples ? concat(*traits.samples, " samples in batches of ", traits.batch_size) : "a stream";
}

/// Ranges may differ in length, and schedules that follow from it must not.
std::optional<std::int64_t> common_length(Group& group, std::optional<std::int64_t> own, bool is_longest) {
  if (group.exchange("the comparison of lengths", {.claim = concat(to_value(own))}).unanimous) return own;
  const auto all = from_value<std::vector<std::optional<std::int64_t>>>(
      gather_from_ranks(group, "the comparison of lengths", to_value(own)));
  const auto [shortest, longest] = std::ranges::minmax(all);
  if (shortest.has_value() != longest.has_value()) {
    throw Error("Trainer: the training loader has a length on some ranks only; use one kind on all");
  }
  if (is_longest) return longest;
  if (shortest != longest) {
    rank_zero_warn(concat("the ranks have from ", shortest.value_or(0), " to ", longest.value_or(0),
                          " training batches, so each epoch ends with the shortest"));
  }
  return shortest;
}

/// A rank's samples or -1 for no batch, and its samples in each part.
using BatchReport = std::pair<std::int64_t, std::vector<std::int64_t>>;

/// The same on ranks whose batches have proportional parts.
std::string proportions(const RankBatch& batch) {
  std::string text;
  for (const std::int64_t part : batch.part_samples) {
    const std::int64_t common = std::max<std::int64_t>(std::gcd(part, batch.samples), 1);
    text += concat(part / common, '/', batch.samples / common, ' ');
  }
  return text;
}

void expect_proportional_parts(const std::vector<BatchReport>& ranks) {
  const auto& [first_samples, first_parts] = ranks.front();
  for (const auto& [samples, parts] : ranks) {
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (parts[i] * first_samples == first_parts.at(i) * samples) continue;
      throw Error(
          "combined_loader: the parts of a batch have ", to_value(first_parts), " samples on rank 0 and ",
          to_value(parts),
          " on another, so no weight is right for that rank's loss; give the ranks' streams batches of "
          "one size, and the other parts drop_last");
    }
  }
}

}  // namespace

std::optional<std::int64_t> OpenLoader::length(std::int64_t epoch, const DataPosition& from) const {
  return lower_limit(
      common_length_ ? common_length_ : source_->length(own_part({.epoch = epoch, .from = from})),
      every_pass_.limit);
}

std::optional<RankBatch> OpenLoader::next() {
  expect_mapped_files_unchanged(/*most=*/2);
  std::optional<RankBatch> batch = reader_->next();
  if (!batch) expect_mapped_files_unchanged();
  return batch;
}

Pass OpenLoader::own_part(Pass pass) const {
  pass.compare_ranges = every_pass_.compare_ranges;
  pass.device = every_pass_.device;
  pass.evaluates = every_pass_.evaluates;
  pass.limit = lower_limit(pass.limit, every_pass_.limit);
  pass.rank = every_pass_.rank;
  pass.shuffle = every_pass_.shuffle;
  pass.world_size = every_pass_.world_size;
  return pass;
}

struct RunLoaders::Limit {
  const char* option;
  BatchAmount amount;
  const char* loader;
  bool training = false;
};

void RunLoaders::open(const SourcePtr& training, const std::vector<SourcePtr>& evaluation) {
  open_evaluation(evaluation);
  if (!training) return;
  training_.reset();
  training_ = open_one(training, {"limit_train_batches", options_.limit_train_batches, "training", true});
  validation_interval_ = batches_between_validations();
}

void RunLoaders::open_evaluation(const std::vector<SourcePtr>& sources) {
  Limit limit{"limit_val_batches", options_.limit_val_batches, "validation"};
  if (stage_ == Stage::test) limit = {"limit_test_batches", options_.limit_test_batches, "test"};
  if (stage_ == Stage::predict)
    limit = {"limit_predict_batches", options_.limit_predict_batches, "prediction"};
  if (sources.empty() && stage_ != Stage::fit) {
    throw Error("Trainer: there is no ", limit.loader, " loader; pass one");
  }

  evaluation_.clear();
  if (is_zero(limit.amount)) return;
  for (const SourcePtr& source : sources) {
    if (source->traits().endless && !limit.amount.count()) {
      throw Error("Trainer: the ", limit.loader, " loader is an endless stream; set ", limit.option,
                  " to batches(n)");
    }
    evaluation_.push_back(open_one(source, limit));
  }
}

OpenLoader RunLoaders::open_one(const SourcePtr& source, const Limit& limit) {
  const SourceTraits traits = source->traits();
  expect_agreement(group_, concat(limit.loader, " loaders"), {loader_text(traits)},
                   "give every rank the whole dataset, and Fulmen will shard it");
  const auto compare_ranges = [&group = group_](std::int64_t checksum) {
    if (group.exchange("the comparison of ranges", {.claim = concat(checksum)}).unanimous) return;
    throw Error(
        "range_loader: the ranks' ranges start with different batches; give all the same range, which they "
        "then take turns at, or set per_rank if each has a part of its own");
  };
  Pass pass{.compare_ranges = compare_ranges,
            .device = device_,
            .evaluates = !limit.training,
            .rank = group_.rank(),
            .shuffle = limit.training && !options_.overfit_batches,
            .world_size = group_.size()};
  std::optional<std::int64_t> length = source->length(pass);
  std::optional<std::int64_t> batches = limit.amount.count();
  if (limit.training && !traits.samples) {
    const std::optional<std::int64_t> own =
        std::exchange(length, common_length(group_, length, outlasts_streams(traits)));
    if (length < own) batches = lower_limit(batches, length);
  }
  if (const double share = limit.amount.share().value_or(1); share < 1) {
    if (!length && share > 0) {
      throw Error("Trainer: ", limit.option, " is ", limit.amount, ", but the ", limit.loader,
                  " loader has no length; use batches(n)");
    }
    batches = static_cast<std::int64_t>(std::floor(static_cast<double>(length.value_or(0)) * share));
    if (batches == 0 && share > 0 && length > 0) {
      throw Error("Trainer: ", limit.option, " is ", limit.amount, ", which leaves none of ",
                  length.value_or(0), " batches; raise it");
    }
  }
  pass.limit = batches;
  OpenLoader open(source, pass);
  if (limit.training && outlasts_streams(traits)) open.set_common_length(length);
  return open;
}

/// Whether an epoch goes on until every rank's stream has ended.
bool RunLoaders::outlasts_streams(const SourceTraits& traits) const {
  return traits.is_per_rank && group_.size() > 1 && !progress_.older_defaults;
}

void RunLoaders::keep_stand_in(const RankBatch& batch) {
  if (stand_in_ || !training_ || training_->traits().endless || !outlasts_streams(training_->traits()))
    return;
  // The stream may reuse or free its memory.
  batch.batch.for_each_tensor([](at::Tensor& tensor) { tensor = tensor.clone(); });
  stand_in_ = batch.batch;
}

void RunLoaders::forget_pass() {
  dry_since_.reset();
  stand_in_.reset();
}

std::optional<std::int64_t> RunLoaders::epoch_length() const {
  if (!training_ || progress_.due == Due::epoch_start) return training_length();
  return training_->length(progress_.epoch, progress_.position);
}

std::optional<std::int64_t> RunLoaders::batches_between_validations() const {
  const BatchInterval interval = options_.val_check_interval;
  if (evaluation_.empty() || interval.time() || interval == fraction(1)) return std::nullopt;
  const std::optional<std::int64_t> length = training_length();
  if (const auto count = interval.count()) {
    if (options_.check_val_every_n_epoch && length > 0 && count > length) {
      throw Error(
          "Trainer: val_check_interval is ", interval, ", but an epoch has ", length.value_or(0),
          " batches; lower it, or set check_val_every_n_epoch to std::nullopt to count across epochs");
    }
    return count;
  }
  if (!length) {
    throw Error("Trainer: val_check_interval is ", interval,
                ", but the training loader has no length; use batches(n)");
  }
  return std::max<std::int64_t>(
      1, static_cast<std::int64_t>(static_cast<double>(*length) * interval.share().value_or(1)));
}

bool RunLoaders::validates_in_this_epoch() const {
  return training_ && !evaluation_.empty() &&
         (progress_.epoch + 1) % options_.check_val_every_n_epoch.value_or(1) == 0;
}

bool RunLoaders::validates_once_per_epoch() const {
  return evaluation_.empty() || (!validation_interval_ && !options_.val_check_interval.time() &&
                                 options_.check_val_every_n_epoch.value_or(0) == 1);
}

bool RunLoaders::validation_is_overdue(double elapsed) const {
  const auto time = options_.val_check_interval.time();
  return time && validates_in_this_epoch() && progress_.validated_at != progress_.total_batches &&
         elapsed - progress_.validated_seconds >= time->count();
}

bool RunLoaders::validation_follows() const {
  if (!validates_in_this_epoch() || options_.val_check_interval.time()) return false;
  if (!validation_interval_) return progress_.exhausted;
  const std::int64_t done =
      options_.check_val_every_n_epoch ? progress_.position.batches : progress_.total_batches;
  // An epoch of a batch_loader may be shorter than the first, and than the interval.
  const bool ends_before =
      options_.check_val_every_n_epoch && progress_.exhausted && done < *validation_interval_;
  return ends_before || (done + 1) % *validation_interval_ == 0;
}

bool RunLoaders::agree_on_batch(std::optional<RankBatch>& batch, bool& last) {
  if (training_ && training_->traits().samples) return batch.has_value();
  const Profiler::Part part(profiler_, group_.size() > 1 ? "communication" : "trainer");
  constexpr const char* name = "the start of a step";
  if (training_ && outlasts_streams(training_->traits())) {
    if (!batch && !dry_since_) dry_since_ = progress_.position.batches;
    const auto own = static_cast<double>(batch ? batch->samples : 0);
    const std::vector<double> sums =
        group_.exchange(name, {.numbers = {own, own == 0 ? 1. : 0., batch ? 1. : 0.}}).sums;
    if (sums[2] == 0) return false;
    if (batch) keep_stand_in(*batch);
    if (!batch) batch = {.batch = stand_in_.value_or(AnyBatch())};
    batch->total_samples = static_cast<std::int64_t>(sums[0]);
    batch->some_rank_is_empty = sums[1] > 0;
    return true;
  }
  const std::int64_t samples = batch ? batch->samples : -1;
  const auto [sums, alike] = group_.exchange(
      name, {.claim = batch ? proportions(*batch) : "ended",
             .numbers = {static_cast<double>(samples), samples == 0 ? 1. : 0., last ? 1. : 0.}});
  last = sums[2] > 0;
  if (batch) {
    batch->total_samples = static_cast<std::int64_t>(sums[0]);
    batch->some_rank_is_empty = batch->some_rank_is_empty || sums[1] > 0;
  }
  if (alike) return batch.has_value();

  const BatchReport own(samples, batch ? batch->part_samples : std::vector<std::int64_t>());
  const auto all = from_value<std::vector<BatchReport>>(gather_from_ranks(group_, name, to_value(own)));
  std::vector<int> ended;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (all[static_cast<std::size_t>(rank)].first < 0) ended.push_back(rank);
  }
  if (ended.empty()) {
    expect_proportional_parts(all);
  } else {
    rank_zero_warn(concat("epoch ", progress_.epoch, " ends with the shortest stream: that of ",
                          ranks_text(ended), " ran out after ", progress_.position.batches, " batches"));
  }
  return ended.empty();
}

void RunLoaders::save(Checkpoint& state) const {
  if (!training_) return;
  state.resume.samples = training_->traits().samples;
  state.resume.batch_checksum = training_->traits().checksum;
  state.own_rank().has_run_dry = has_run_dry();
}

void RunLoaders::restore(const LoadedCheckpoint& saved) {
  if (saved.resume.world_size == group_.size() && saved.rank() != nullptr && saved.rank()->has_run_dry)
    dry_since_ = progress_.position.batches;
}

DataPosition RunLoaders::resumed_position(const LoadedCheckpoint& saved) const {
  DataPosition position = progress_.position;
  if (saved.resumes_exactly() && saved.resume.world_size != group_.size()) {
    rank_zero_warn(concat("the checkpoint is from ", saved.resume.world_size, " ranks and this run has ",
                          group_.size(), ": it goes on from sample ", position.samples, " of epoch ",
                          progress_.epoch, ", but not bit for bit"));
  }
  if (!training_) return position;
  const SourceTraits traits = training_->traits();
  const std::int64_t whole_batch = traits.batch_size * group_.size();
  if (!saved.resumes_exactly()) {  // Lightning counts batches, and not samples.
    position.samples = position.batches * whole_batch;
    position.rank_batches = position.batches * group_.size();
    return position;
  }
  // A fraction of an epoch is counted in batches, whose size may have changed.
  if (whole_batch > 0 && options_.limit_train_batches.share().value_or(1) < 1) {
    position.batches = (position.samples + whole_batch - 1) / whole_batch;
  }
  if (progress_.exhausted || position.batches == 0) return position;
  if (traits.opaque) {
    rank_zero_warn(
        concat("a range_loader cannot resume exactly: its first ", position.batches,
               " batches are skipped, whatever they now hold; use dataset_loader or stream_loader"));
  } else if (saved.resume.samples != traits.samples) {
    rank_zero_warn(concat("the training set had ", to_value(saved.resume.samples), " samples and now has ",
                          to_value(traits.samples), ", so the rest of this epoch may repeat or miss some"));
  } else if (saved.resume.batch_checksum != traits.checksum) {
    rank_zero_warn(
        "the training set is now grouped into other batches, so the rest of this epoch may repeat or miss "
        "samples");
  }
  return position;
}

}  // namespace fulmen::detail
