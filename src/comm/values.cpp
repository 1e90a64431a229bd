#include "comm/values.h"

#include <algorithm>
#include <map>

#include <torch/types.h>
#include <torch/utils.h>

#include "core/messages.h"
#include "formats/pickle_graph.h"
#include "formats/pickler.h"

namespace fulmen::detail {
namespace {

/// Tensors up to this size in all travel with the pickle, and larger ones each by a broadcast.
constexpr std::size_t inline_bytes = 256U << 10U;

// The number of storages, their sizes, whether they follow inline, the pickle, and then any that do.
std::string encode(const Pickled& pickled) {
  std::string payload;
  std::size_t total = 0;
  append_number(payload, std::uint64_t{pickled.storages.size()});
  for (const at::Tensor& storage : pickled.storages) {
    append_number(payload, std::uint64_t{storage.nbytes()});
    total += storage.nbytes();
  }
  append_number(payload, total <= inline_bytes);
  payload += pickled.bytes;
  for (const at::Tensor& storage : pickled.storages) {
    payload += total <= inline_bytes ? bytes_of(storage.cpu()) : "";
  }
  return payload;
}

/// Takes part in the broadcasts of one rank's value, and builds it if it is `wanted`.
Value receive(Group& group, int root, std::string payload, const Pickled& own, bool wanted) {
  Cursor bytes(std::move(payload));
  std::vector<std::uint64_t> sizes(bytes.number<std::uint64_t>());
  for (std::uint64_t& size : sizes) size = bytes.number<std::uint64_t>();
  const bool is_inline = bytes.number<bool>();
  if (is_inline && !wanted) return {};
  const PickleGraph graph = wanted ? parse_pickle(bytes) : PickleGraph();

  std::vector<at::Tensor> storages;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    at::Tensor memory;
    if (root == group.rank()) {
      memory = own.storages[i].cpu();
      memory = memory.as_strided({memory.numel()}, {1});
    } else {
      memory = torch::empty({static_cast<std::int64_t>(sizes[i])}, torch::kByte);
    }
    if (is_inline) {
      bytes.take(sizes[i]).copy(static_cast<char*>(memory.data_ptr()), sizes[i]);
    } else {
      group.broadcast(memory, root);
    }
    if (wanted) storages.push_back(memory);
  }
  if (!wanted) return {};
  return unpickle(graph, [&](const std::string& key) { return storages.at(std::stoul(key)); });
}

}  // namespace

std::vector<Value> share_values(Group& group, std::string_view name, const Value& mine, Receivers receivers,
                                WaitPolicy policy) {
  if (group.size() == 1) return {mine};
  const Pickled own = pickle(receivers == Receivers::rank_zero && group.rank() == 0 ? Value() : mine);
  std::vector<Value> values;
  for (int rank = 0; std::string& payload : group.exchange(name, encode(own), policy)) {
    const bool wanted = rank != group.rank() && (receivers == Receivers::all || group.rank() == 0);
    values.push_back(receive(group, rank, std::move(payload), own, wanted));
    if (rank++ == group.rank()) values.back() = mine;
  }
  return values;
}

Value from_rank_zero(Group& group, std::string_view name, const std::function<Value()>& work) {
  if (group.size() == 1) return work();
  group.exchange(name);  // Only when all are here does the wait lose its limit.
  Value outcome;
  std::exception_ptr failure;
  try {
    if (group.rank() == 0) outcome["result"] = work();
  } catch (...) {
    failure = std::current_exception();
    outcome = Value::Dict{{"failure", describe(failure)}};
  }
  outcome = std::move(
      share_values(group, name, outcome, Receivers::all, WaitPolicy::while_rank_zero_works).front());
  if (failure) std::rethrow_exception(failure);
  if (const Value* message = outcome.find("failure")) throw Error(message->as_string());
  return std::move(outcome["result"]);
}

void expect_agreement(Group& group, std::string_view what, const std::vector<std::string>& lines,
                      std::string_view remedy) {
  if (group.size() == 1) return;
  const auto all = from_value<std::vector<std::vector<std::string>>>(
      share_values(group, concat("the comparison of ", what), to_value(lines)));
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    const auto [first, other] = std::ranges::mismatch(all.front(), all[rank]);
    if (first == all.front().end() && other == all[rank].end()) continue;
    throw Error("the ranks have different ", what, ": rank 0 has ",
                first == all.front().end() ? "nothing" : *first, " where rank ", rank, " has ",
                other == all[rank].end() ? "nothing" : *other, "; ", remedy);
  }
}

void broadcast_tensors(Group& group, std::string_view name, const std::vector<at::Tensor>& tensors) {
  if (group.size() == 1 || tensors.empty()) return;
  std::size_t total = 0;
  for (const at::Tensor& tensor : tensors) total += tensor.nbytes();
  group.exchange(concat(name, " (", total, " bytes in ", tensors.size(), " tensors)"));

  const torch::NoGradGuard no_grad;
  // These go together, in one broadcast for each type.
  std::map<at::ScalarType, std::vector<at::Tensor>> small;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.nbytes() < inline_bytes && tensor.device() == tensors.front().device()) {
      small[tensor.scalar_type()].push_back(tensor);
    } else {
      group.broadcast(tensor, 0);
    }
  }
  for (const auto& [type, alike] : small) {
    std::vector<at::Tensor> rows;
    for (const at::Tensor& tensor : alike) rows.push_back(tensor.reshape({-1}));
    const at::Tensor flat = torch::cat(rows);
    group.broadcast(flat, 0);
    for (std::int64_t offset = 0; const at::Tensor& tensor : alike) {
      if (group.rank() != 0) tensor.copy_(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
      offset += tensor.numel();
    }
  }
}

double sum_of_ranks(Group& group, std::string_view name, double own) {
  double sum = 0;
  for (const Value& theirs : share_values(group, name, own)) sum += theirs.as_double();
  return sum;
}

std::optional<double> mean_of_ranks(Group& group, double weighted, double weight) {
  const double total = sum_of_ranks(group, "the sum of the weights", weight);
  return total > 0 ? std::optional(sum_of_ranks(group, "the mean loss", weighted) / total) : std::nullopt;
}

std::optional<double> mean_loss(Group& group, const at::Tensor& loss, double weight) {
  return loss.defined() && weight > 0 ? mean_of_ranks(group, loss.item<double>() * weight, weight)
                                      : mean_of_ranks(group, 0, 0);
}

}  // namespace fulmen::detail
