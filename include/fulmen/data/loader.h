#pragma once

#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <utility>

#include <fulmen/data/source.h>

namespace fulmen {

namespace detail {
std::unique_ptr<Reader> read_alone(const Source& source, std::int64_t epoch);
}

/// A recipe for batches, cheap to copy. It comes from `tensor_loader`, `dataset_loader`, `stream_loader` or
/// `range_loader`.
template <class Batch>
class Loader {
 public:
  /// One pass over a loader, for a range-based `for`.
  class Epoch {
   public:
    struct Iterator {
      Epoch* epoch;
      Batch& operator*() const { return epoch->current_->batch.template as<Batch>(); }
      void operator++() const { epoch->current_ = epoch->reader_->next(); }
      bool operator==(std::default_sentinel_t) const { return !epoch->current_; }
    };

    Iterator begin() {
      current_ = reader_->next();
      return {this};
    }
    std::default_sentinel_t end() const { return {}; }

   private:
    friend Loader;
    Epoch(detail::SourcePtr source, std::int64_t number)
        : source_(std::move(source)), reader_(detail::read_alone(*source_, number)) {}

    detail::SourcePtr source_;
    std::unique_ptr<detail::Reader> reader_;
    std::optional<detail::RankBatch> current_;
  };

  explicit Loader(detail::SourcePtr source) : source_(std::move(source)) {}

  /// The batches in the first epoch of one process, if that is known.
  std::optional<std::int64_t> size() const { return source_->length({}); }

  /// The batches that one process would train on in that epoch.
  Epoch epoch(std::int64_t number = 0) const { return {source_, number}; }

  /// For Fulmen's own use.
  const detail::SourcePtr& detail_source() const { return source_; }

 private:
  detail::SourcePtr source_;
};

}  // namespace fulmen
