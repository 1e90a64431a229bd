#include "distributed/comm/values.h"

#include <algorithm>
#include <map>

#include <torch/types.h>
#include <torch/utils.h>

#include "base/core/messages.h"
#include "base/formats/pickle_graph.h"
#include "base/formats/pickler.h"

namespace fulmen::detail {
namespace {

/// In a broadcast, tensors up to this size in all travel together, and the rest each by itself.
constexpr std::size_t inline_bytes = 256U << 10U;

/// A value's bytes: the length of a header, the header, and the storages that travel inline. The header has
/// the number of storages, each one's size and whether it is inline, and the pickle.
struct Encoded {
  at::Tensor bytes;
  std::vector<at::Tensor> other_storages;
};

Encoded encode(const Value& value, std::size_t room) {
  const Pickled pickled = pickle(value);
  Encoded encoded;
  std::vector<at::Tensor> parts(1);
  std::string header;
  append_number(header, std::uint64_t{pickled.storages.size()});
  for (const at::Tensor& storage : pickled.storages) {
    const bool fits = storage.nbytes() <= room;
    room -= fits ? storage.nbytes() : 0;
    append_number(header, static_cast<std::int64_t>(storage.nbytes()));
    append_number(header, fits);
    fits ? parts.push_back(flat_view(storage.cpu()).view(at::kByte))
         : encoded.other_storages.push_back(storage);
  }
  std::string length;
  append_number(length, std::uint64_t{header.size() + pickled.bytes.size()});
  parts.front() = tensor_of_bytes(length + header + pickled.bytes);
  encoded.bytes = torch::cat(parts);
  return encoded;
}

/// `receive` fills the storages that are not inline, in their order.
Value decode(const at::Tensor& encoded, const std::function<void(const at::Tensor&)>& receive = nullptr) {
  std::string_view bytes = bytes_of(encoded);
  const auto take = [&](std::size_t length) {
    return std::exchange(bytes, bytes.substr(length)).substr(0, length);
  };
  Cursor header{std::string(take(Cursor(std::string(take(8))).number<std::uint64_t>()))};
  std::vector<at::Tensor> storages(header.number<std::uint64_t>());
  for (at::Tensor& storage : storages) {
    const auto size = header.number<std::int64_t>();
    const bool is_inline = header.number<bool>();
    storage = is_inline ? tensor_of_bytes(take(size)) : torch::empty({size}, torch::kByte);
    if (!is_inline) receive(storage);
  }
  return unpickle(parse_pickle(header), [&](const std::string& key) { return storages.at(std::stoul(key)); });
}

}  // namespace

std::vector<Value> gather_from_ranks(Group& group, std::string_view name, const Value& mine,
                                     Receivers receivers) {
  if (group.size() == 1) return {mine};
  const bool stays = receivers == Receivers::rank_zero && group.rank() == 0;
  const at::Tensor own = encode(stays ? Value::Dict() : mine, std::numeric_limits<std::size_t>::max()).bytes;
  group.exchange(name);
  std::vector<Value> values;
  for (int rank = 0; const at::Tensor& theirs : group.gather_bytes(own, receivers)) {
    values.push_back(rank++ == group.rank() ? mine : decode(theirs));
  }
  return values;
}

std::vector<Value> gather_entries(Group& group, std::string_view name, const Value& mine) {
  return on_any_rank(group, name, !mine.as_dict().empty()) ? gather_from_ranks(group, name, mine)
                                                           : std::vector<Value>();
}

Value broadcast_value(Group& group, std::string_view name, const Value& value, int root, WaitPolicy policy) {
  if (group.size() == 1) return value;
  if (group.rank() != root) {
    const double length = group.exchange(name, {.numbers = {0}, .policy = policy}).sums[0];
    const at::Tensor bytes = torch::empty({static_cast<std::int64_t>(length)}, torch::kByte);
    group.broadcast(bytes, root);
    return decode(bytes, [&](const at::Tensor& storage) { group.broadcast(storage, root); });
  }
  const Encoded encoded = encode(value, inline_bytes);
  group.exchange(name, {.numbers = {static_cast<double>(encoded.bytes.numel())}, .policy = policy});
  group.broadcast(encoded.bytes, root);
  for (const at::Tensor& storage : encoded.other_storages) group.broadcast(flat_view(storage.cpu()), root);
  return value;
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
  outcome = broadcast_value(group, name, outcome, 0, WaitPolicy::while_rank_zero_works);
  if (failure) std::rethrow_exception(failure);
  if (const Value* message = outcome.find("failure")) throw Error(message->as_string());
  return std::move(outcome["result"]);
}

void expect_agreement(Group& group, std::string_view what, const std::vector<std::string>& lines,
                      std::string_view remedy) {
  const std::string name = concat("the comparison of ", what);
  if (group.size() == 1 || group.exchange(name, {.claim = pickle(to_value(lines)).bytes}).unanimous) return;
  const auto all =
      from_value<std::vector<std::vector<std::string>>>(gather_from_ranks(group, name, to_value(lines)));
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

bool on_any_rank(Group& group, std::string_view name, bool holds) {
  return sum_of_ranks(group, name, holds ? 1 : 0) > 0;
}

double sum_of_ranks(Group& group, std::string_view name, double own) {
  return group.size() == 1 ? own : group.exchange(name, {.numbers = {own}}).sums[0];
}

std::optional<double> mean_of_ranks(Group& group, double weighted, double weight) {
  const std::vector<double> sums = group.exchange("the mean loss", {.numbers = {weighted, weight}}).sums;
  return sums[1] > 0 ? std::optional(sums[0] / sums[1]) : std::nullopt;
}

std::optional<double> mean_loss(Group& group, const at::Tensor& loss, double weight) {
  return loss.defined() && weight > 0 ? mean_of_ranks(group, loss.item<double>() * weight, weight)
                                      : mean_of_ranks(group, 0, 0);
}

}  // namespace fulmen::detail
