#include "trainer/exchange.h"

#include <algorithm>
#include <limits>

#include <torch/types.h>
#include <torch/utils.h>

#include "core/messages.h"
#include "formats/pickle_graph.h"
#include "formats/pickler.h"
#include "launch/signals.h"
#include "trainer/saving.h"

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

/// Reduces values that are on an accelerator without waiting for it. `all` has the names and total weights.
Tallies reduce_on_device(Run& run, const Tallies& own, const Tallies& all) {
  const at::Device& device = run.residence.device();
  Tallies reduced;
  for (const bool additive : {true, false}) {
    std::vector<std::string> names;
    std::vector<at::Tensor> parts;
    for (const auto& [name, total] : all) {
      const Reduce reduce = total.route().reduce;
      if ((reduce == Reduce::mean || reduce == Reduce::sum) != additive) continue;
      Tally absent({});
      absent.add(additive ? 0 : -std::numeric_limits<double>::infinity(), 1);
      const Tally* mine = own.find(name);
      double factor = reduce == Reduce::min ? -1 : 1;  // The least is the greatest of the negatives.
      if (mine != nullptr && reduce == Reduce::mean) factor = mine->weight() / total.weight();
      names.push_back(name);
      parts.push_back(mine != nullptr ? mine->value_on(device) * factor : absent.value_on(device));
    }
    if (parts.empty()) continue;
    const at::Tensor values = torch::stack(parts);
    run.group.all_reduce(values, additive ? Reduce::sum : Reduce::max);
    for (std::int64_t i = 0; const std::string& name : names) {
      const MetricRoute& route = all.find(name)->route();
      reduced.open(name, route).add(route.reduce == Reduce::min ? -values[i++] : values[i++], 1);
    }
  }
  return reduced;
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
  std::map<at::ScalarType, std::vector<at::Tensor>>
      small;  // These go together, in one broadcast for each type.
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

Group& user_collective(Run& run, std::string_view name) {
  if (run.now.alone_on_rank_zero) {
    throw Error(name,
                " is collective, and the other ranks are waiting for this one; call it before or after "
                "on_rank_zero or prepare_data");
  }
  if (run.now.scope == Scope::eval_batch) {
    throw Error(
        name,
        " is collective, and ranks may have different numbers of evaluation batches; use log or collect, "
        "or call it at the end of the epoch");
  }
  if (run.now.rank_on_standby) call_standby(run, true);
  return run.group;
}

bool call_standby(Run& run, bool needed) {
  run.now.rank_on_standby = false;
  return std::ranges::count(run.group.exchange("training_step", needed ? "y" : "n"), "y") > 0;
}

void settle(Run& run) {
  expect_saves_sound(run);
  Stop& stop = run.stop;
  Tallies step = std::exchange(run.journal.step, {});
  stop.request = stop.requests.empty() ? std::nullopt : std::optional(stop.requests.begin()->second);
  if (stop.signal == 0 && run.options.handle_signals) stop.signal = SignalCatcher::caught();
  run.progress.elapsed =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - run.started).count();

  if (run.group.size() > 1) {
    const Profiler::Part part(run.profiler, "communication");
    const bool on_cpu = run.residence.device().is_cpu();
    const Value mine =
        Value::List{step.save(on_cpu), to_value(stop.request), stop.signal, run.progress.elapsed};
    const std::vector<Value> all = share_values(run.group, "the exchange between steps", mine);
    Tallies merged;
    stop.request.reset();
    stop.signal = 0;
    for (const Value& theirs : all) {
      const Value::List& fields = theirs.as_list();
      merged.merge(Tallies::load(fields[0]));
      if (!stop.request) from_value(fields[1], stop.request);
      if (stop.signal == 0) from_value(fields[2], stop.signal);
    }
    run.progress.elapsed = all.front().as_list()[3].as_double();
    step = on_cpu ? std::move(merged) : reduce_on_device(run, step, merged);
  }
  run.journal.board.post(step, run.progress.total_batches, run.journal.step_row);
}

}  // namespace fulmen::detail
