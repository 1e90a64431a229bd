#include "compute/runtimes/index_checks.h"

#include <ATen/ATen.h>
#include <ATen/Operators.h>

#include <fulmen/core/error.h>

namespace fulmen::detail {
namespace {

/// The values of `tensor` must be `ignored`, or in [`first`, `end`).
struct Indices {
  at::Tensor tensor;
  std::int64_t first = 0;
  std::int64_t end = 0;
  std::optional<std::int64_t> ignored = std::nullopt;
};

std::int64_t classes_in(const at::Tensor& scores) {
  return scores.size(scores.dim() == 1 ? 0 : 1);
}

/// Those of `tensor[a, :, b]`, which may count from the end.
std::vector<Indices> subscripts_of(const at::Tensor& tensor, const c10::IValue& list) {
  std::vector<Indices> all;
  std::int64_t dimension = 0;
  for (const c10::IValue& item : list.toListRef()) {
    const at::Tensor index = item.isTensor() ? item.toTensor() : at::Tensor();
    if (index.defined() && (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte)) {
      dimension += index.dim();
      continue;
    }
    if (index.defined() && dimension < tensor.dim())
      all.push_back({.tensor = index, .first = -tensor.size(dimension), .end = tensor.size(dimension)});
    ++dimension;
  }
  return all;
}

std::vector<Indices> indices_of(const c10::FunctionSchema& schema, OperatorObserver::Values arguments) {
  const auto given = [&](std::string_view name) {
    const std::optional<int> place = schema.argumentIndexWithName(name);
    return place ? arguments[*place] : c10::IValue();
  };
  if (arguments.empty() || !arguments.front().isTensor() || arguments.front().toTensor().dim() == 0)
    return {};
  const at::Tensor& first = arguments.front().toTensor();
  const std::string& name = schema.name();
  if (name == "aten::embedding" || name == "aten::embedding_bag")
    return {{.tensor = given("indices").toTensor(), .end = first.size(0)}};
  if (name == "aten::one_hot") {
    const std::int64_t classes = given("num_classes").toInt();
    return {{.tensor = first, .end = classes < 0 ? std::numeric_limits<std::int64_t>::max() : classes}};
  }
  if (name == "aten::cross_entropy_loss" ||
      (name.starts_with("aten::nll_loss") && !name.ends_with("backward"))) {
    return {{.tensor = given("target").toTensor(),
             .end = classes_in(first),
             .ignored = given("ignore_index").toInt()}};
  }
  if (schema.arguments().front().name() != "self") return {};
  if (given("indices").isOptionalTensorList()) return subscripts_of(first, given("indices"));
  if (given("index").isTensor() && given("dim").isInt()) {  // gather, scatter, index_select and their kin.
    const std::int64_t size = first.size(given("dim").toInt());
    return {{.tensor = given("index").toTensor(),
             .first = name.starts_with("aten::index_fill") ? -size : 0,
             .end = size}};
  }
  return {};
}

template <class Op>
using Strict = Detour<Op, above_autograd, Indices>;

at::Tensor strict_embedding(c10::DispatchKeySet keys, const at::Tensor& weight, const at::Tensor& ids,
                            c10::SymInt padding, bool scales_gradient, bool is_sparse) {
  at::Tensor rows =
      Strict<at::_ops::embedding>::go_on(keys, weight, ids, std::move(padding), scales_gradient, is_sparse);
  if (rows.is_cpu() || !rows.is_floating_point()) return rows;
  return rows.masked_fill((ids.lt(0) | ids.ge(weight.size(0))).unsqueeze(-1), NAN);
}

template <class Op, class... More>
at::Tensor strict_loss(c10::DispatchKeySet keys, const at::Tensor& scores, const at::Tensor& labels,
                       const std::optional<at::Tensor>& weight, std::int64_t reduction, c10::SymInt ignored,
                       More... more) {
  const std::int64_t ignored_label = ignored.expect_int();
  at::Tensor loss = Strict<Op>::go_on(keys, scores, labels, weight, reduction, std::move(ignored), more...);
  if (loss.is_cpu() || labels.is_floating_point()) return loss;
  const at::Tensor wide = labels.to(at::kLong);
  const at::Tensor is_bad = (wide.lt(0) | wide.ge(classes_in(scores))) & wide.ne(ignored_label);
  return loss * at::ones({}, loss.options()).masked_fill(is_bad.any(), NAN);
}

template <class Op, class... More>
void make_strict() {
  Strict<Op>::template install<strict_loss<Op, More...>>();
}

}  // namespace

void poison_bad_indices() {
  Strict<at::_ops::embedding>::install<strict_embedding>();
  make_strict<at::_ops::cross_entropy_loss, double>();
  make_strict<at::_ops::nll_loss_nd>();
  make_strict<at::_ops::nll_loss>();
  make_strict<at::_ops::nll_loss2d>();
}

void check_indices(const c10::FunctionSchema& schema, OperatorObserver::Values arguments,
                   const HostValues& on_host) {
  for (const auto& [tensor, first, end, ignored] : indices_of(schema, arguments)) {
    if (!at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false)) continue;
    const at::Tensor known = tensor.is_cpu() ? tensor : on_host(tensor);
    if (!known.defined()) continue;
    const at::Tensor values = known.to(at::kLong);
    at::Tensor is_bad = values.lt(first) | values.ge(end);
    if (ignored) is_bad &= values.ne(*ignored);
    if (!is_bad.any().item<bool>()) continue;
    throw Error(schema.name(), " is given the index ", values.masked_select(is_bad)[0].item<std::int64_t>(),
                ", which is not between ", first, " and ", end - 1,
                "; correct the data, or make the layer larger");
  }
}

}  // namespace fulmen::detail
