#include "train/metrics/collected_rows.h"

#include <iomanip>

#include <torch/types.h>

#include "base/core/text.h"
#include "distributed/comm/values.h"

namespace fulmen::detail {
namespace {

at::Tensor join_rows(const std::string& name, const std::vector<at::Tensor>& pieces) {
  for (const at::Tensor& piece : pieces) {
    if (piece.sizes().slice(1) == pieces.front().sizes().slice(1)) continue;
    throw Error("collect: ", std::quoted(name), " got both ", tensor_text(pieces.front()), " and ",
                tensor_text(piece), "; pad them, so that only the first dimension differs");
  }
  return torch::cat(pieces);
}

/// One rank's pieces of one output, as one tensor.
struct JoinedPieces {
  std::vector<BatchPlace> batches;
  std::vector<std::int64_t> lengths;
  at::Tensor rows;
  FULMEN_FIELDS(batches, lengths, rows)
};

}  // namespace

void CollectedRows::add(const std::string& name, const BatchPlace& batch, const at::Tensor& rows) {
  pieces_[name].emplace_back(batch, torch::atleast_1d(rows.detach()).clone());
}

Outputs CollectedRows::take(const BatchPlace& batch) {
  Outputs taken;
  for (auto& [name, pieces] : pieces_) {
    std::vector<at::Tensor> rows;
    for (; !pieces.empty() && pieces.back().first == batch; pieces.pop_back()) {
      rows.insert(rows.begin(), pieces.back().second);
    }
    if (!rows.empty()) taken[name] = join_rows(name, rows).cpu();
  }
  return taken;
}

void CollectedRows::join(Group& group, Outputs& outputs) {
  std::map<std::string, JoinedPieces> own;
  for (const auto& [name, pieces] : std::exchange(pieces_, {})) {
    std::vector<at::Tensor> rows;
    for (const auto& [batch, piece] : pieces) {
      own[name].batches.push_back(batch);
      own[name].lengths.push_back(piece.size(0));
      rows.push_back(piece);
    }
    if (!rows.empty()) own[name].rows = join_rows(name, rows).cpu();
  }

  // Ranks take consecutive slices of each batch, so the order of batches and then of ranks is the dataset's.
  std::map<std::string, std::multimap<BatchPlace, at::Tensor>> ordered;
  for (const Value& theirs : gather_entries(group, "the gathering of outputs", to_value(own))) {
    for (const auto& [name, joined] : from_value<std::map<std::string, JoinedPieces>>(theirs)) {
      const auto pieces = joined.rows.split_with_sizes(joined.lengths);
      for (std::size_t i = 0; i < pieces.size(); ++i) ordered[name].emplace(joined.batches[i], pieces[i]);
    }
  }
  for (const auto& [name, pieces] : ordered) {
    std::vector<at::Tensor> rows;
    for (const auto& piece : pieces) rows.push_back(piece.second);
    outputs[name] = join_rows(name, rows);
  }
}

}  // namespace fulmen::detail
