#include "compute/kernels/write_watch.h"

#include <ATen/Operators.h>

#include "base/core/dispatch.h"
#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

thread_local WriteWatch* write_watch = nullptr;

template <class Op, class Schema = typename Op::schema>
struct Watched;

template <class Op, class Result, class Self, class... Rest>
struct Watched<Op, Result(Self, Rest...)> {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher wants the operator's own signature.
  static Result call(c10::DispatchKeySet keys, Self self, Rest... rest) {
    for (const at::Tensor& tensor : at::TensorList(self)) WriteWatch::note_write(tensor);
    return Detour<Op, above_autograd>::go_on(keys, self, rest...);
  }
};

template <class... Ops>
void watch() {
  (Detour<Ops, above_autograd>::template install<Watched<Ops>::call>(), ...);
}

}  // namespace

WriteWatch::WriteWatch(const std::vector<at::Tensor>& tensors) : outer_(write_watch) {
  for (const at::Tensor& tensor : tensors) {
    versions_[tensor.unsafeGetTensorImpl()] = tensor._version();
    written_[storage_of(tensor)] = false;
  }
  write_watch = this;
}

WriteWatch::~WriteWatch() {
  write_watch = outer_;
}

bool WriteWatch::has_changed(const at::Tensor& tensor) const {
  const auto version = versions_.find(tensor.unsafeGetTensorImpl());
  if (version != versions_.end() && version->second != tensor._version()) return true;
  const auto written = written_.find(storage_of(tensor));
  return written != written_.end() && written->second;
}

void WriteWatch::note_write(const at::Tensor& tensor) {
  if (write_watch == nullptr || !tensor.has_storage()) return;
  const auto written = write_watch->written_.find(storage_of(tensor));
  if (written != write_watch->written_.end()) written->second = true;
}

/// The operators with which an optimizer moves a weight.
void route_writes() {
  namespace ops = at::_ops;
  watch<ops::add__Tensor, ops::sub__Tensor, ops::addcdiv_, ops::addcmul_, ops::copy_, ops::lerp__Scalar,
        ops::mul__Tensor, ops::_foreach_add__List, ops::_foreach_sub__List>();
}

}  // namespace fulmen::detail
