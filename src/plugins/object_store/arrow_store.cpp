#include <atomic>
#include <cstdlib>
#include <iomanip>

#include <arrow/buffer.h>
#include <arrow/filesystem/filesystem.h>
#include <arrow/filesystem/s3fs.h>
#include <arrow/io/interfaces.h>
#include <arrow/util/config.h>
#include <arrow/util/uri.h>
#include <c10/util/ScopeExit.h>

#include "data/tables/arrow_results.h"
#include "train/runs/remote_store.h"

namespace fulmen::detail {
namespace {

constexpr std::int64_t chunk_bytes = 8 << 20;

/// People write spaces and letters of any language in a URL's path, as they would on a disk.
std::string escaped(std::string_view url) {
  std::string text;
  for (const char c : url) {
    const bool has_meaning = std::string_view(":/?&=%").find(c) != std::string_view::npos;
    text += has_meaning ? std::string(1, c) : arrow::util::UriEscape({&c, 1});
  }
  return text;
}

#ifdef ARROW_S3
std::shared_ptr<arrow::fs::FileSystem> open_s3(const std::string& url, std::string& root) {
  expect_ok(arrow::fs::EnsureS3Initialized());
  // Arrow must be finalized before the statics that it makes for its first client are destroyed. So the
  // handler is registered after them, and may run several times.
  static std::atomic<bool> had_client = false;
  const auto finalize_at_exit = c10::make_scope_exit([is_first = !had_client] {
    if (is_first) std::atexit([] { std::ignore = arrow::fs::EnsureS3Finalized(); });
  });
  auto options = value_of(arrow::fs::S3Options::FromUri(url, &root));
  options.allow_delayed_open = true;  // A small file then takes one request.
  options.background_writes = false;  // They would queue all of a large file in memory.
  options.connect_timeout = 5;
  options.request_timeout = 10;  // It counts the time in which nothing moves.
  // Whoever calls the store tries again later.
  options.retry_strategy = arrow::fs::S3RetryStrategy::GetAwsStandardRetryStrategy(2);
  auto files = value_of(arrow::fs::S3FileSystem::Make(options));
  had_client = true;
  return files;
}
#else
std::shared_ptr<arrow::fs::FileSystem> open_s3(const std::string& /*url*/, std::string& /*root*/) {
  throw Error("this Arrow was built without S3; install conda-forge's libarrow, or pip's pyarrow");
}
#endif

class ArrowStore final : public RemoteStore {
 public:
  explicit ArrowStore(const std::string& url)
      : files_(url.starts_with("s3://") ? open_s3(url, root_)
                                        : value_of(arrow::fs::FileSystemFromUri(url, &root_))) {
    while (root_.ends_with('/')) root_.pop_back();
  }

  Listing list(const std::string& folder) override {
    arrow::fs::FileSelector below;
    below.base_dir = folder.empty() ? root_ : path_of(folder);
    below.allow_not_found = below.recursive = true;
    Listing listing;
    for (const arrow::fs::FileInfo& file : value_of(files_->GetFileInfo(below))) {
      if (!file.IsFile()) continue;
      listing[file.path().substr(below.base_dir.size() + 1)] = {file.mtime(),
                                                                static_cast<std::uint64_t>(file.size())};
    }
    if (listing.empty()) expect_bucket();
    return listing;
  }

  bool read(const std::string& name, const std::function<void(std::string_view)>& sink) override {
    const arrow::fs::FileInfo file = value_of(files_->GetFileInfo(path_of(name)));
    if (!file.IsFile()) return false;
    const auto stream = value_of(files_->OpenInputStream(file));
    for (std::int64_t left = file.size(); left > 0;) {
      const auto chunk = value_of(stream->Read(std::min(left, chunk_bytes)));
      if (chunk->size() == 0) throw Error(name, " has shrunk while it was read");
      sink(std::string_view(*chunk));
      left -= chunk->size();
    }
    return true;
  }

  void write(const std::string& name, const InputFile& contents) override {
    // An object appears when it is closed. On a mounted disk, a file appears when it is renamed.
    const bool renames = files_->type_name() == "local" || files_->type_name() == "hdfs";
    const std::filesystem::path path = path_of(name);
    const std::string first =
        renames ? path.parent_path() / concat('.', path.filename().string(), ".tmp") : path;
    if (renames) expect_ok(files_->CreateDir(path.parent_path()));
    const auto stream = value_of(files_->OpenOutputStream(first));
    // Its destructor would publish what it has so far.
    const auto abort = c10::make_scope_exit([&] {
      if (!stream->closed()) std::ignore = stream->Abort();
    });
    for (std::uint64_t done = 0; done < contents.size(); done += chunk_bytes) {
      expect_ok(
          stream->Write(contents.read(done, std::min<std::uint64_t>(chunk_bytes, contents.size() - done))));
    }
    expect_ok(stream->Close());
    if (renames) expect_ok(files_->Move(first, path));
  }

  void remove(const std::string& name) override {
    if (value_of(files_->GetFileInfo(path_of(name))).IsFile()) expect_ok(files_->DeleteFile(path_of(name)));
  }

 private:
  std::string path_of(const std::string& name) const { return root_ + '/' + name; }

  /// A misspelt bucket must not pass for an empty one. A role may lack the right to ask, which is no fault.
  void expect_bucket() const {
    if (files_->type_name() != "s3") return;
    const std::string bucket = root_.substr(0, root_.find('/'));
    const arrow::Result<arrow::fs::FileInfo> found = files_->GetFileInfo(bucket);
    if (found.ok() && found->type() == arrow::fs::FileType::NotFound) {
      throw Error("there is no bucket ", std::quoted(bucket), "; check its name, or create it");
    }
  }

  std::string root_;
  std::shared_ptr<arrow::fs::FileSystem> files_;
};

}  // namespace

/// The library's link options name it, so that it is linked although nothing calls it.
extern "C" [[gnu::constructor]] void offer_arrow_to_fulmen() {
  open_remote_store = [](const std::string& url) -> std::unique_ptr<RemoteStore> {
    return std::make_unique<ArrowStore>(escaped(url));
  };
}

}  // namespace fulmen::detail
