#include <iomanip>
#include <set>

#include <fulmen/callbacks/model_summary.h>
#include <fulmen/trainer/model.h>

#include "base/core/text.h"
#include "plugins/callbacks/terminal.h"

namespace fulmen {
namespace {

using detail::count_text;
using detail::TableRows;

struct Totals {
  std::int64_t all = 0;
  std::int64_t trainable = 0;
  std::size_t bytes = 0;
};

Totals count(const std::vector<at::Tensor>& parameters) {
  Totals totals;
  std::set<const void*> seen;  // Tied weights count once.
  for (const at::Tensor& parameter : parameters) {
    if (!seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
    totals.all += parameter.numel();
    totals.trainable += parameter.requires_grad() ? parameter.numel() : 0;
    totals.bytes += parameter.nbytes();
  }
  return totals;
}

void list_layers(const torch::nn::Module& module, const std::string& prefix, std::int64_t depth,
                 TableRows& rows) {
  if (depth == 0) return;
  const auto add = [&](const std::string& name, const std::string& type, const Totals& totals) {
    rows.push_back({prefix + name, type, count_text(totals.all), count_text(totals.trainable)});
  };
  for (const auto& own : module.named_parameters(false)) {
    if (prefix.empty()) add(own.key(), "Parameter", count({own.value()}));
  }
  for (const auto& child : module.named_children()) {
    const torch::nn::Module& layer = *child.value();
    std::string type = detail::class_name(layer.name());
    if (type.ends_with("Impl")) type.resize(type.size() - 4);
    add(child.key(), type, count(layer.parameters()));
    list_layers(layer, prefix + child.key() + ".", depth - 1, rows);
  }
}

}  // namespace

std::string summarize(const torch::nn::Module& module, const ModelSummaryOptions& options) {
  TableRows rows = {{"Layer", "Type", "Parameters", "Trainable"}};
  list_layers(module, "", options.max_depth, rows);
  const Totals totals = count(module.parameters());
  const auto kilobytes = static_cast<double>(totals.bytes) / 1e3;
  const bool large = kilobytes >= 1e3;
  rows.push_back({"Total",
                  detail::concat(std::fixed, std::setprecision(1), large ? kilobytes / 1e3 : kilobytes,
                                 large ? " MB" : " kB"),
                  count_text(totals.all), count_text(totals.trainable)});
  return detail::terminal_table(rows, 2);
}

ModelSummary::ModelSummary(const Options& options) : options_(options) {
  detail::OptionCheck("ModelSummary").at_least(-1, "max_depth", options.max_depth);
}

void ModelSummary::on_fit_start(Context& ctx) {
  if (ctx.is_global_zero()) detail::print(summarize(ctx.model(), options_) + '\n');
}

}  // namespace fulmen
