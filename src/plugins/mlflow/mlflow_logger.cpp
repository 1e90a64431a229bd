#include <atomic>
#include <condition_variable>
#include <deque>
#include <iomanip>
#include <mutex>
#include <random>
#include <set>
#include <span>
#include <thread>

#include <fulmen/core/messages.h>
#include <fulmen/loggers/mlflow_logger.h>

#include "base/core/environment.h"
#include "base/core/text.h"
#include "plugins/mlflow/client.h"
#include "plugins/mlflow/keys.h"

namespace fulmen {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Json = nlohmann::json;
using detail::concat;

// The limits of runs/log-batch.
constexpr std::size_t most_metrics = 1000;
constexpr std::size_t most_params = 100;
constexpr std::size_t longest_param = 6000;

std::int64_t milliseconds_now() {
  return std::chrono::duration_cast<std::chrono::milliseconds>(
             std::chrono::system_clock::now().time_since_epoch())
      .count();
}

Json json_number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "NaN" : (value > 0 ? "Infinity" : "-Infinity");
}

}  // namespace

/// Owns the queue, the thread and the connection.
class MLFlowLogger::Uploader {
 public:
  Uploader(Options options, std::string run_key)
      : options_(std::move(options)),
        run_key_(std::move(run_key)),
        client_(options_.tracking_uri, [this] { return Clock::now() > deadline_.load(); }),
        thread_([this] { work(); }) {}

  ~Uploader() { stop("FAILED", 0s); }

  void add_metric(Json metric) {
    const std::scoped_lock lock(mutex_);
    metrics_.push_back(std::move(metric));
    trim();
  }

  void add_param(Json param) {
    const std::scoped_lock lock(mutex_);
    all_params_.push_back(param);
    params_.push_back(std::move(param));
  }

  void finish(const char* status) {
    stop(status, options_.close_timeout);
    const std::size_t missing = lost_ + metrics_.size() + params_.size();
    if (missing > 0 || !closed_) {
      rank_zero_warn(concat("MLFlowLogger: ", missing, " values", closed_ ? "" : " and the run's status",
                            " were not delivered (", problem_, ")"));
    }
  }

 private:
  void stop(const char* status, std::chrono::duration<double> timeout) {
    if (!thread_.joinable()) return;
    {
      const std::scoped_lock lock(mutex_);
      deadline_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout);
      status_ = status;
    }
    wake_.notify_all();
    thread_.join();
  }

  void trim() {
    for (; std::ssize(metrics_) > options_.max_queue; ++lost_) metrics_.pop_front();
  }

  void work() {
    for (auto pause = 250ms; Clock::now() < deadline_.load();) {
      std::unique_lock lock(mutex_);
      const char* status = status_;
      lock.unlock();
      const bool delivered =
          find_run() && deliver("params", params_, most_params) && deliver("metrics", metrics_, most_metrics);
      if (delivered && status != nullptr &&
          update_run({{"status", status}, {"end_time", milliseconds_now()}})) {
        closed_ = true;
        return;
      }
      if (!std::exchange(run_is_gone_, false) && !delivered && status == nullptr &&
          !std::exchange(warned_, true)) {
        rank_zero_warn(concat("MLFlowLogger: cannot deliver (", problem_,
                              "); training goes on, and so do the attempts"));
      }
      pause = delivered || status != nullptr ? 250ms : std::min<std::chrono::milliseconds>(pause * 2, 4s);
      lock.lock();
      wake_.wait_for(lock, pause, [&] { return status_ != status; });
    }
  }

  bool succeeded(const detail::MlflowClient::Reply& reply) {
    if (!reply.ok()) problem_ = reply.problem;
    return reply.ok();
  }

  std::string id_in(const detail::MlflowClient::Reply& reply, const char* place) {
    const Json::json_pointer pointer(place);
    return succeeded(reply) && reply.body.contains(pointer) && reply.body[pointer].is_string()
               ? reply.body[pointer].get<std::string>()
               : "";
  }

  bool update_run(Json fields) {
    fields["run_id"] = run_id_;
    return succeeded(client_.post("runs/update", fields));
  }

  // It looks before it creates, so a resume and an answer that got lost both lead to the same run.
  bool find_run() {
    if (!run_id_.empty()) return true;
    const auto named = client_.get("experiments/get-by-name", "experiment_name", options_.experiment_name);
    const std::string experiment =
        named.status == 404 ? id_in(client_.post("experiments/create", {{"name", options_.experiment_name}}),
                                    "/experiment_id")
                            : id_in(named, "/experiment/experiment_id");
    if (experiment.empty()) return false;
    if (named.ok() && id_in(named, "/experiment/lifecycle_stage") == "deleted") {
      problem_ = concat("the experiment ", std::quoted(options_.experiment_name),
                        " is deleted; restore it, or choose another experiment_name");
      return false;
    }
    const auto search = [&](const char* among) {
      return client_.post("runs/search", {{"experiment_ids", Json::array({experiment})},
                                          {"filter", concat("tags.fulmen_key = '", run_key_, "'")},
                                          {"run_view_type", among}});
    };
    const auto found = search("ACTIVE_ONLY");
    run_id_ = id_in(found, "/runs/0/info/run_id");
    if (!run_id_.empty()) {
      update_run({{"status", "RUNNING"}});
    } else if (found.ok()) {
      if (!id_in(search("DELETED_ONLY"), "/runs/0/info/run_id").empty()) warn_of_deletion();
      const Json run = {{"experiment_id", experiment},
                        {"run_name", options_.run_name},
                        {"start_time", milliseconds_now()},
                        {"tags", Json::array({{{"key", "fulmen_key"}, {"value", run_key_}}})}};
      run_id_ = id_in(client_.post("runs/create", run), "/run/info/run_id");
    }
    return !run_id_.empty();
  }

  void warn_of_deletion() {
    if (std::exchange(warned_of_deletion_, true)) return;
    rank_zero_warn(
        "MLFlowLogger: the run was deleted on the server, so the values from here on go to a new one");
  }

  /// If someone has deleted the run, makes `find_run` start another.
  bool notice_deletion() {
    const auto run = client_.get("runs/get", "run_id", run_id_);
    const bool is_purged =
        run.body.is_object() && run.body.value("error_code", Json()) == "RESOURCE_DOES_NOT_EXIST";
    if (!is_purged && (!run.ok() || id_in(run, "/run/info/lifecycle_stage") != "deleted")) return false;
    warn_of_deletion();
    run_id_.clear();
    const std::scoped_lock lock(mutex_);
    params_ = all_params_;
    return run_is_gone_ = true;
  }

  detail::MlflowClient::Reply post_batch(const char* kind, std::span<const Json> items) {
    std::vector<Json> batch(items.begin(), items.end());
    for (Json& item : batch) {
      if (const std::string key = item.at("key"); refused_keys_.contains(key))
        item["key"] = detail::plainest_key(key);
    }
    return client_.post("runs/log-batch", {{"run_id", run_id_}, {kind, batch}});
  }

  /// Returns false if it is worth trying again. What the server refuses is narrowed down, and then spelt anew
  /// or dropped.
  bool send(const char* kind, std::span<const Json> items) {
    const auto reply = post_batch(kind, items);
    if (succeeded(reply) || (reply.status != 400 && reply.status != 404)) return reply.ok();
    if (notice_deletion() || reply.status == 404) return false;
    if (items.size() > 1) {
      return send(kind, items.first(items.size() / 2)) && send(kind, items.subspan(items.size() / 2));
    }
    if (const std::string key = items.front().at("key");
        detail::plainest_key(key) != key && refused_keys_.insert(key).second) {
      return send(kind, items);
    }
    ++lost_;
    return true;
  }

  bool deliver(const char* kind, std::deque<Json>& queue, std::size_t most) {
    std::unique_lock lock(mutex_);
    while (!queue.empty()) {
      const auto end = queue.begin() + static_cast<std::ptrdiff_t>(std::min(most, queue.size()));
      const std::vector<Json> batch(std::make_move_iterator(queue.begin()), std::make_move_iterator(end));
      queue.erase(queue.begin(), end);
      lock.unlock();
      const bool sent = send(kind, batch);
      lock.lock();
      if (sent && batch.size() < most && status_ == nullptr) break;  // Let the next batch fill up.
      if (sent) continue;
      queue.insert(queue.begin(), batch.begin(), batch.end());
      trim();
      return false;
    }
    return true;
  }

  const Options options_;
  const std::string run_key_;
  std::atomic<Clock::time_point> deadline_ = Clock::time_point::max();
  std::atomic<std::size_t> lost_ = 0;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Json> metrics_;
  std::deque<Json> params_;
  std::deque<Json> all_params_;
  const char* status_ = nullptr;

  // The thread's own, until it has ended.
  detail::MlflowClient client_;
  std::string run_id_;
  std::string problem_ = "the queue was full, or time ran out";
  std::set<std::string> refused_keys_;
  bool run_is_gone_ = false;
  bool warned_ = false;
  bool warned_of_deletion_ = false;
  bool closed_ = false;
  std::jthread thread_;
};

MLFlowLogger::MLFlowLogger(Options options) : options_(std::move(options)) {
  if (options_.tracking_uri.empty()) options_.tracking_uri = detail::raw_variable("MLFLOW_TRACKING_URI");
  const detail::OptionCheck check("MLFlowLogger");
  check.that(options_.close_timeout >= 0s && options_.close_timeout <= 24h, "close_timeout",
             options_.close_timeout.count(), "from 0 to a day");
  check.that(!options_.experiment_name.empty(), "experiment_name", "\"\"", "a name");
  check.at_least(1, "max_queue", options_.max_queue);
  check.that(options_.tracking_uri.starts_with("http://") || options_.tracking_uri.starts_with("https://"),
             "tracking_uri", std::quoted(options_.tracking_uri),
             "a server's http:// or https:// address, here or in MLFLOW_TRACKING_URI");
  register_state("run_key", run_key_);
}

MLFlowLogger::~MLFlowLogger() = default;

void MLFlowLogger::open(const LogTarget& target) {
  const bool valid = !run_key_.empty() && run_key_.find_first_not_of("0123456789abcdef") == std::string::npos;
  if (target.mode == LogMode::start || !valid) {
    std::random_device random;
    run_key_ = concat(std::hex, random(), random(), random(), random());
  }
  Options named = options_;
  if (named.run_name.empty()) named.run_name = target.log_dir.filename();
  uploader_ = std::make_unique<Uploader>(std::move(named), run_key_);
}

void MLFlowLogger::log_hyperparams(const Value& hyperparameters) {
  for (const auto& [name, value] : detail::flatten(hyperparameters)) {
    uploader_->add_param(
        {{"key", detail::mlflow_key(name)}, {"value", detail::plain_text(value).substr(0, longest_param)}});
  }
}

void MLFlowLogger::log_metrics(const Metrics& metrics, std::int64_t step) {
  for (const auto& [name, value] : metrics) {
    uploader_->add_metric({{"key", detail::mlflow_key(name)},
                           {"value", json_number(value)},
                           {"timestamp", milliseconds_now()},
                           {"step", step}});
  }
}

void MLFlowLogger::close(RunStatus status) {
  constexpr std::array<const char*, 3> names = {"FINISHED", "KILLED", "FAILED"};
  std::exchange(uploader_, nullptr)->finish(names.at(static_cast<std::size_t>(status)));
}

}  // namespace fulmen
