#include <iomanip>

#include <torch/types.h>

#include <fulmen/trainer/collectives.h>

#include "base/core/text.h"
#include "base/formats/pickler.h"
#include "distributed/comm/values.h"

namespace fulmen {

int Collectives::rank() const {
  return place().rank;
}

int Collectives::world_size() const {
  return place().world_size;
}

int Collectives::local_rank() const {
  return place().local_rank;
}

int Collectives::node_rank() const {
  return place().node_rank;
}

void Collectives::barrier(std::string_view name) {
  const std::string call = name.empty() ? "barrier" : detail::concat("barrier ", std::quoted(name));
  group_for(call).exchange(call);
}

Value Collectives::broadcast_value(const Value& value, int root) {
  detail::OptionCheck("broadcast")
      .that(root >= 0 && root < world_size(), "root", root, detail::concat("from 0 to ", world_size() - 1));
  const std::string call = detail::concat("broadcast from rank ", root);
  return detail::broadcast_value(group_for(call), call, value, root);
}

Value Collectives::gather_values(const Value& value) {
  return detail::gather_from_ranks(group_for("all_gather"), "all_gather", detail::deep_copy(value));
}

at::Tensor Collectives::all_reduce(const at::Tensor& tensor, Reduce reduce) {
  if (!tensor.defined()) throw Error("all_reduce: the tensor is undefined");
  if (tensor.is_complex() && (reduce == Reduce::min || reduce == Reduce::max)) {
    throw Error("all_reduce: the tensor is ", detail::tensor_text(tensor),
                ", and complex numbers have no order; reduce its abs()");
  }
  constexpr std::array<const char*, 4> names = {"mean", "sum", "min", "max"};
  const std::string call = detail::concat("all_reduce (", names.at(static_cast<std::size_t>(reduce)), " of ",
                                          detail::tensor_text(tensor), ")");
  detail::Group& group = group_for(call);
  // As with `sum` and `true_divide`, whole numbers widen where they might not hold the result.
  at::ScalarType type = tensor.scalar_type();
  if (at::isIntegralType(type, /*includeBool=*/true)) type = reduce == Reduce::mean ? at::kDouble : at::kLong;
  const at::Tensor result = tensor.detach().to(type, false, /*copy=*/true);
  group.exchange(call);
  group.all_reduce(result, reduce);
  return reduce == Reduce::min || reduce == Reduce::max ? result.to(tensor.scalar_type()) : result;
}

double Collectives::all_reduce(double value, Reduce reduce) {
  return all_reduce(torch::scalar_tensor(value, torch::kDouble), reduce).item<double>();
}

}  // namespace fulmen
