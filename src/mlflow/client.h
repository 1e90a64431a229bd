#pragma once

#include <functional>
#include <memory>
#include <string>

#include <nlohmann/json.hpp>

namespace fulmen::detail {

/// Calls of MLflow's REST API, on one connection.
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

  std::string uri_;
  std::function<bool()> cancelled_;
  std::string token_;
  std::string username_;
  std::string password_;
  std::shared_ptr<void> curl_;
};

}  // namespace fulmen::detail
