#include "mlflow/client.h"

#include <curl/curl.h>

#include <fulmen/core/error.h>

#include "core/environment.h"
#include "core/text.h"

namespace fulmen::detail {
namespace {

constexpr std::size_t longest_reply = 4U << 20U;

std::size_t keep_reply(char* bytes, std::size_t /*one*/, std::size_t size, void* reply) {
  return static_cast<std::string*>(reply)->append(bytes, size).size() > longest_reply ? 0 : size;
}

int check_cancelled(void* cancelled, curl_off_t /*unused*/, curl_off_t /*unused*/, curl_off_t /*unused*/,
                    curl_off_t /*unused*/) {
  return (*static_cast<std::function<bool()>*>(cancelled))() ? 1 : 0;
}

}  // namespace

MlflowClient::MlflowClient(std::string uri, std::function<bool()> cancelled)
    : uri_(std::move(uri)),
      cancelled_(std::move(cancelled)),
      token_(raw_variable("MLFLOW_TRACKING_TOKEN")),
      username_(raw_variable("MLFLOW_TRACKING_USERNAME")),
      password_(raw_variable("MLFLOW_TRACKING_PASSWORD")),
      curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) throw Error("MLFlowLogger: libcurl could not start");
  while (uri_.ends_with('/')) uri_.pop_back();
}

MlflowClient::Reply MlflowClient::post(const std::string& endpoint, const nlohmann::json& request) {
  const std::string body = request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  return perform(endpoint, &body);
}

MlflowClient::Reply MlflowClient::get(const std::string& endpoint, const std::string& parameter,
                                      const std::string& value) {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(curl_easy_escape(curl_.get(), value.c_str(), 0),
                                                            curl_free);
  return perform(concat(endpoint, '?', parameter, '=', escaped.get()), nullptr);
}

MlflowClient::Reply MlflowClient::perform(const std::string& target, const std::string* body) {
  CURL* curl = curl_.get();
  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(
      curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all);
  std::string text;
  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_URL, (uri_ + "/api/2.0/mlflow/" + target).c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 5L);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, 60L);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, keep_reply);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &text);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, check_cancelled);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &cancelled_);
  if (body != nullptr) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body->c_str());
  if (!username_.empty()) {
    curl_easy_setopt(curl, CURLOPT_USERNAME, username_.c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, password_.c_str());
  } else if (!token_.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token_.c_str());
  }

  Reply reply;
  if (const CURLcode code = curl_easy_perform(curl); code != CURLE_OK) {
    reply.problem =
        code == CURLE_ABORTED_BY_CALLBACK ? "the server did not answer in time" : curl_easy_strerror(code);
    return reply;
  }
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  reply.body = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  reply.problem = concat("HTTP ", reply.status, ' ', printable(text.substr(0, 200)));
  if (reply.status == 401) {
    reply.problem += "; set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD";
  }
  if (reply.ok() && !reply.body.is_object()) reply.status = 0;  // A login page, say.
  return reply;
}

}  // namespace fulmen::detail
