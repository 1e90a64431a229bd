#include "trainer/journal.h"

#include <algorithm>
#include <iomanip>

#include <torch/types.h>

#include "core/text.h"
#include "trainer/exchange.h"

namespace fulmen::detail {
namespace {

Tallies merge_ranks(Run& run, std::string_view name, const Tallies& own) {
  if (run.group.size() == 1) return own;
  Tallies merged;
  for (const Value& theirs : share_values(run.group, name, own.save())) merged.merge(Tallies::load(theirs));
  return merged;
}

at::Tensor join_rows(const std::string& name, const std::vector<at::Tensor>& pieces) {
  for (const at::Tensor& piece : pieces) {
    if (piece.sizes().slice(1) == pieces.front().sizes().slice(1)) continue;
    throw Error("collect: ", std::quoted(name), " got both ", tensor_text(pieces.front()), " and ",
                tensor_text(piece), "; pad them, so that only the first dimension differs");
  }
  return torch::cat(pieces);
}

// Ranks take consecutive slices of each batch, so the order of batches and then of ranks is that of the
// dataset.
using Place = std::tuple<std::int64_t, std::int64_t, int>;

/// One rank's pieces of one output.
struct Parcel {
  std::vector<Place> places;
  std::vector<std::int64_t> lengths;
  at::Tensor rows;
  FULMEN_FIELDS(places, lengths, rows)
};

void join_collected(Run& run) {
  std::map<std::string, Parcel> parcels;
  for (const auto& [name, pieces] : std::exchange(run.journal.collected, {})) {
    std::vector<at::Tensor> rows;
    for (const Journal::Piece& piece : pieces) {
      parcels[name].places.emplace_back(piece.dataloader_idx, piece.batch_idx, run.group.rank());
      parcels[name].lengths.push_back(piece.rows.size(0));
      rows.push_back(piece.rows);
    }
    if (!rows.empty()) parcels[name].rows = join_rows(name, rows).cpu();
  }

  std::map<std::string, std::multimap<Place, at::Tensor>> ordered;
  for (const Value& theirs : share_values(run.group, "the gathering of outputs", to_value(parcels))) {
    for (const auto& [name, parcel] : theirs.as_dict()) {
      const auto places = from_value<std::vector<Place>>(parcel.at("places"));
      const auto pieces = parcel.at("rows").as_tensor().split_with_sizes(
          from_value<std::vector<std::int64_t>>(parcel.at("lengths")));
      for (std::size_t i = 0; i < pieces.size(); ++i) ordered[name.as_string()].emplace(places[i], pieces[i]);
    }
  }
  for (const auto& [name, pieces] : ordered) {
    std::vector<at::Tensor> rows;
    for (const auto& piece : pieces) rows.push_back(piece.second);
    run.journal.outputs[name] = join_rows(name, rows);
  }
}

void log_evaluation_steps(Run& run) {
  using Step = std::pair<std::int64_t, std::int64_t>;
  Value::Dict own;
  for (const auto& [place, tallies] : std::exchange(run.journal.evaluation_steps, {})) {
    own.emplace_back(to_value(place), tallies.save());
  }
  std::map<Step, Tallies> steps;
  for (const Value& theirs : share_values(run.group, "the reduction of evaluation steps", own)) {
    for (const auto& [place, tallies] : theirs.as_dict()) {
      steps[from_value<Step>(place)].merge(Tallies::load(tallies));
    }
  }
  for (const auto& step : steps) {
    Tallies row;
    run.journal.board.post(step.second, run.progress.total_batches, row);
    if (!run.now.sanity_checking) write_row(run, row, run.progress.evaluation_steps++);
  }
}

}  // namespace

void open_loss_weight(Run& run) {
  run.journal.weight = static_cast<double>(run.now.share->samples);
  run.journal.weight_is_final = false;
}

void close_loss_weight(Run& run) {
  Journal& journal = run.journal;
  journal.weight_is_final = true;
  for (const Journal::Waiting& mean : journal.waiting) {
    if (journal.weight == 0) break;
    Tally& tally = mean.target->open(mean.name, mean.route);
    mean.on_device.defined() ? tally.add(mean.on_device, journal.weight)
                             : tally.add(mean.number, journal.weight);
  }
  journal.waiting.clear();
}

std::optional<Measurement> latest_measurement(const Run& run, std::string_view name) {
  const Tally* tally = run.journal.board.find(name);
  if (tally == nullptr) return std::nullopt;
  const std::int64_t batches = run.journal.board.measured_at(name);
  return Measurement{
      .batches = batches, .current = batches == run.progress.total_batches, .value = tally->value()};
}

Tallies compute_metrics(Run& run, const EpochBook& book, Outputs& others) {
  const std::vector<Value> totals =
      share_values(run.group, "the reduction of epoch metrics", book.totals.save());
  Tallies results = book.carried;
  if (std::ranges::all_of(totals, [](const Value& theirs) { return theirs.as_dict().empty(); })) {
    return results;
  }

  // A rank that had no batch does not know how to compute a metric, and gets the result from one that does.
  Tallies scalars;
  Outputs tensors;
  book.totals.compute(totals, scalars, tensors);
  for (const Value& theirs : share_values(run.group, "the sharing of epoch metrics",
                                          Value::List{scalars.save(), to_value(tensors)})) {
    for (const auto& [name, tally] : Tallies::load(theirs.as_list()[0])) results.put(name, tally);
    for (const auto& [name, tensor] : theirs.as_list()[1].as_dict()) {
      others[name.as_string()] = tensor.as_tensor();
    }
  }
  return results;
}

void publish(Run& run, EpochBook& book) {
  const Profiler::Part part(run.profiler, run.group.size() > 1 ? "communication" : "trainer");
  Tallies results = merge_ranks(run, "the reduction of logged values", std::exchange(book.tallies, {}));
  for (const auto& [name, tally] : compute_metrics(run, book, run.journal.outputs)) results.put(name, tally);
  book.totals = {};
  book.carried = {};
  run.journal.board.post(results, run.progress.total_batches, book.row);
  for (const auto& [name, tally] : results) book.posted.put(name, tally);
}

void publish_evaluation(Run& run) {
  join_collected(run);
  log_evaluation_steps(run);
  publish(run, run.journal.evaluation);
}

void write_row(Run& run, Tallies& row, std::int64_t step) {
  const Tallies written = std::exchange(row, {});
  if (written.empty() || run.open_loggers.empty()) return;
  const Profiler::Part part(run.profiler, "loggers");
  Metrics values = {{"epoch", static_cast<double>(run.progress.epoch)}};
  for (const auto& [name, tally] : written) {
    // The row has an epoch and a step of its own. "step" becomes "step_", so "step_" must become "step__".
    const std::string_view stem = std::string_view(name).substr(0, name.find_last_not_of('_') + 1);
    values[stem == "epoch" || stem == "step" ? name + '_' : name] = tally.value();
  }
  for (Logger* logger : run.open_loggers) logger->log_metrics(values, step);
}

void write_row(Run& run, Tallies& row) {
  const std::int64_t steps = run.progress.global_step;
  write_row(run, row, std::max<std::int64_t>(run.stage == Stage::fit ? steps - 1 : steps, 0));
}

}  // namespace fulmen::detail
