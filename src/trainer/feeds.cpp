#include "trainer/feeds.h"

#include <cmath>

#include <fulmen/core/messages.h>

#include "trainer/exchange.h"

namespace fulmen::detail {
namespace {

struct Limit {
  const char* option;
  BatchAmount amount;
  const char* loader;
  bool training = false;
};

/// Ranges may differ in length, and schedules that follow from it must not.
std::optional<std::int64_t> shortest_length(Run& run, std::optional<std::int64_t> own) {
  const auto all = from_value<std::vector<std::optional<std::int64_t>>>(
      share_values(run.group, "the comparison of lengths", to_value(own)));
  const auto [shortest, longest] = std::ranges::minmax(all);
  if (shortest.has_value() != longest.has_value()) {
    throw Error("Trainer: the training loader has a length on some ranks only; use one kind on all");
  }
  if (shortest != longest) {
    rank_zero_warn(concat("the ranks have from ", shortest.value_or(0), " to ", longest.value_or(0),
                          " training batches, so each epoch ends with the shortest"));
  }
  return shortest;
}

Feed open_feed(Run& run, const SourcePtr& source, const Limit& limit) {
  const SourceTraits traits = source->traits();
  expect_agreement(
      run.group, concat(limit.loader, " loaders"),
      {traits.samples ? concat(*traits.samples, " samples in batches of ", traits.batch_size) : "a stream"},
      "give every rank the whole dataset, and Fulmen will shard it");
  if (traits.opaque && run.group.size() > 1) {
    rank_zero_warn(concat("the ", limit.loader,
                          " loader is a range_loader, which cannot be sharded: each rank goes through "
                          "all of its own range; use dataset_loader, or give each rank its own part"));
  }
  std::optional<std::int64_t> length = source->length(run.group.size(), {});
  std::optional<std::int64_t> batches = limit.amount.count();
  if (limit.training && !traits.samples) {
    const std::optional<std::int64_t> own = std::exchange(length, shortest_length(run, length));
    if (length < own) batches = std::min(batches.value_or(*length), *length);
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
  return {.source = source, .limit = batches, .reader = source->open()};
}

std::optional<std::int64_t> validation_interval(const Run& run, const Feed& train) {
  const BatchAmount interval = run.options.val_check_interval;
  if (run.eval_feeds.empty() || interval == fraction(1)) return std::nullopt;
  const std::optional<std::int64_t> length = length_of(run, train);
  if (const auto count = interval.count()) {
    if (run.options.check_val_every_n_epoch && length > 0 && count > length) {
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

}  // namespace

std::vector<Feed> evaluation_feeds(Run& run, const std::vector<SourcePtr>& sources) {
  Limit limit{"limit_val_batches", run.options.limit_val_batches, "validation"};
  if (run.stage == Stage::test) limit = {"limit_test_batches", run.options.limit_test_batches, "test"};
  if (run.stage == Stage::predict) {
    limit = {"limit_predict_batches", run.options.limit_predict_batches, "prediction"};
  }
  if (sources.empty() && run.stage != Stage::fit) {
    throw Error("Trainer: there is no ", limit.loader, " loader; pass one");
  }

  std::vector<Feed> feeds;
  if (limit.amount == batches(0) || limit.amount == fraction(0)) return feeds;
  for (const SourcePtr& source : sources) {
    if (source->traits().endless && !limit.amount.count()) {
      throw Error("Trainer: the ", limit.loader, " loader is an endless stream; set ", limit.option,
                  " to batches(n)");
    }
    feeds.push_back(open_feed(run, source, limit));
  }
  return feeds;
}

void open_feeds(Run& run) {
  // After a resume, the data module is asked as it last was before the checkpoint.
  const std::int64_t every = run.options.reload_dataloaders_every_n_epochs;
  const std::int64_t epoch = run.progress.epoch;
  if (run.stage == Stage::fit) run.progress.epoch = every > 0 ? epoch / every * every : 0;
  const SourcePtr training =
      run.stage == Stage::fit && run.data.training ? run.data.training(run.context) : nullptr;
  const auto evaluation = run.data.evaluation ? run.data.evaluation(run.context) : std::vector<SourcePtr>();
  run.progress.epoch = run.feeds_epoch = epoch;

  run.eval_feeds = evaluation_feeds(run, evaluation);
  if (!training) return;
  run.train_feed.reset();
  run.train_feed =
      open_feed(run, training, {"limit_train_batches", run.options.limit_train_batches, "training", true});
  run.validation_interval = validation_interval(run, *run.train_feed);
}

std::optional<std::int64_t> length_of(const Run& run, const Feed& feed, const DataPosition& from) {
  const std::optional<std::int64_t> length = feed.source->length(run.group.size(), from);
  return length && feed.limit ? std::min(length, feed.limit) : std::max(length, feed.limit);
}

void bring_to_device(const Run& run, const AnyBatch& batch) {
  batch.for_each_tensor([&](at::Tensor& tensor) { run.residence.move_input(tensor); });
}

std::optional<Share> next_share(Run& run, const Feed& feed) {
  const Profiler::Part part(run.profiler, run.now.evaluating ? "evaluation" : "data");
  const char* outer = std::exchange(run.where, "its loader");
  std::optional<Share> share = feed.reader->next();
  if (share) bring_to_device(run, share->batch);
  run.where = outer;
  return share;
}

}  // namespace fulmen::detail
