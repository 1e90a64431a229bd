#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include <nlohmann/json.hpp>

#include "base/core/environment.h"

namespace fulmen::detail {

/// Calls of MLflow's REST API, on one connection. It reads the environment variables of MLflow's own client.
class MlflowClient {
 public:
  /// A call gives up within a second of `cancelled` turning true.
  MlflowClient(std::string uri, std::function<bool()> cancelled);

  struct Reply {
    /// 0 if the server was not reached.
    long status = 0;  // NOLINT(google-runtime-int): libcurl's type
    nlohmann::json body;
    std::string problem;

    bool ok() const { return status == 200; }
  };

  Reply post(const std::string& endpoint, const nlohmann::json& request);
  Reply get(const std::string& endpoint, const std::string& parameter, const std::string& value);

 private:
  Reply perform(const std::string& target, const std::string* body);
  void set_credentials() const;
  void set_tls() const;

  std::string uri_;
  std::function<bool()> cancelled_;
  std::string token_ = raw_variable("MLFLOW_TRACKING_TOKEN");
  std::string username_ = raw_variable("MLFLOW_TRACKING_USERNAME");
  std::string password_ = raw_variable("MLFLOW_TRACKING_PASSWORD");
  std::optional<std::string> workspace_ = variable("MLFLOW_WORKSPACE");
  std::string server_certificate_;
  std::string client_certificate_;
  bool insecure_;
  bool follows_redirects_;
  /// What the server's latest Retry-After has asked for, and the reply that had it.
  std::chrono::steady_clock::time_point not_before_;
  Reply refusal_;
  std::shared_ptr<void> curl_;
};

}  // namespace fulmen::detail
