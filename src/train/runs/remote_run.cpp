#include "train/runs/remote_run.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <random>
#include <sys/stat.h>

#include <fulmen/core/options.h>

#include "base/core/environment.h"
#include "base/core/text.h"

namespace fulmen::detail {
namespace {

constexpr const char* uploaded_name = ".uploaded";
constexpr std::array<std::string_view, 5> public_settings = {"credential_kind", "enable_tls",
                                                             "endpoint_override", "region", "scheme"};

/// The place after the @ of "abfs://container@host" or "gs://anonymous@bucket", and 0 for any other URL.
std::size_t end_of_public_name(std::string_view url) {
  for (const std::string_view scheme : {"abfs://", "abfss://", "gs://"}) {
    const std::size_t end = url.find_first_of("@:/?", scheme.size());
    if (url.starts_with(scheme) && end != std::string_view::npos && url[end] == '@') return end + 1;
  }
  return 0;
}

}  // namespace

void check_remote_dir(const std::string& url) {
  bool may_be_secret = url.find('@', end_of_public_name(url)) != std::string::npos;
  std::istringstream query(url.substr(std::min(url.find('?'), url.size() - 1) + 1));
  for (std::string setting; std::getline(query, setting, '&');) {
    const std::string name = setting.substr(0, setting.find('='));
    may_be_secret = may_be_secret || std::ranges::count(public_settings, name) == 0;
  }
  if (may_be_secret) {
    throw Error("Trainer: remote_dir has an @, or a setting other than ", join(public_settings),
                "; it is saved with the run, so give credentials in the environment, as in "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in ~/.aws");
  }
  const std::size_t scheme = url.find("://");
  OptionCheck("Trainer").that(scheme != std::string::npos && scheme > 0 && url.size() > scheme + 3,
                              "remote_dir", std::quoted(printable(url)), "a URL such as s3://bucket/path");
  if (open_remote_store == nullptr && load_remote_store != nullptr) load_remote_store();
  if (open_remote_store == nullptr) {
    throw Error("Trainer: remote_dir needs Apache Arrow; build fulmen::arrow, and link the program with it");
  }
}

void enter_history(const std::filesystem::path& folder) {
  std::string history = contents_of(folder / history_name);
  if (history.ends_with(fetched_line)) history.resize(history.size() - fetched_line.size());
  std::random_device random;
  write_file(folder / history_name, concat(history, host_name(), ' ', std::hex, random(), random(), '\n'));
}

std::optional<std::string> remote_text(RemoteStore& store, const std::string& name) {
  std::string text;
  return store.read(name, [&](std::string_view part) { text += part; }) ? std::optional(text) : std::nullopt;
}

std::string remote_history(RemoteStore& store, const std::string& run) {
  if (const auto history = remote_text(store, run + '/' + history_name)) return *history;
  const auto is_part_of_a_run = [](const auto& file) { return is_copied(file.first); };
  return std::ranges::any_of(store.list(run), is_part_of_a_run) ? "put there by hand\n" : "";
}

bool is_copied(const std::filesystem::path& name) {
  const std::string last = name.filename();
  return std::ranges::count(name, "..") == 0 && name.is_relative() &&
         (!last.starts_with('.') || last == ".attempt");
}

std::string version_of_file(const std::filesystem::path& path) {
  struct stat file{};
  if (stat(path.c_str(), &file) != 0) return {};
  return concat(file.st_size, '-', file.st_ino, '-', file.st_mtim.tv_sec, '.', file.st_mtim.tv_nsec);
}

Uploaded read_uploaded(const std::filesystem::path& folder) {
  Uploaded uploaded;
  std::istringstream text(contents_of(folder / uploaded_name));
  for (std::string name; text >> std::quoted(name);) text >> uploaded[name];
  return uploaded;
}

void write_uploaded(const std::filesystem::path& folder, const Uploaded& uploaded) {
  std::string text;
  for (const auto& [name, version] : uploaded) text += concat(std::quoted(name), ' ', version, '\n');
  write_file(folder / uploaded_name, text);
}

}  // namespace fulmen::detail
