#include "devices/rigs.h"

#include <atomic>

#include <ATen/record_function.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace fulmen::testing {
namespace {

std::atomic<int> waits = 0;

/// Collectives by way of the store, on the host memory that a pretend device has.
class StoreBackend final : public c10d::Backend {
 public:
  StoreBackend(c10::intrusive_ptr<c10d::Store> store, int rank, int size)
      : c10d::Backend(rank, size), store_(std::move(store)) {}

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors,
                                           const c10d::AllreduceOptions& options) override {
    return combine(tensors.front(), tensors.front(), [op = options.reduceOp.op_](const at::Tensor& all) {
      if (op == c10d::ReduceOp::SUM) return all.sum(0);
      return op == c10d::ReduceOp::MAX ? all.amax(0) : all.amin(0);
    });
  }

  c10::intrusive_ptr<c10d::Work> broadcast(std::vector<at::Tensor>& tensors,
                                           const c10d::BroadcastOptions& options) override {
    return combine(tensors.front(), tensors.front(),
                   [&](const at::Tensor& all) { return all[options.rootRank]; });
  }

  c10::intrusive_ptr<c10d::Work> _reduce_scatter_base(
      at::Tensor& own, at::Tensor& rows, const c10d::ReduceScatterOptions& /*options*/) override {
    return combine(rows, own, [&](const at::Tensor& all) { return all.sum(0).chunk(size_)[rank_]; });
  }

  c10::intrusive_ptr<c10d::Work> allgather(std::vector<std::vector<at::Tensor>>& outputs,
                                           std::vector<at::Tensor>& inputs,
                                           const c10d::AllgatherOptions& /*options*/) override {
    for (int rank = 0; rank < size_; ++rank) {
      combine(inputs.front(), outputs.front()[rank], [&](const at::Tensor& all) { return all[rank]; });
    }
    return c10::make_intrusive<Done>();
  }

 private:
  struct Done : c10d::Work {
    bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
  };

  c10::intrusive_ptr<c10d::Work> combine(const at::Tensor& tensor, const at::Tensor& result,
                                         const std::function<at::Tensor(const at::Tensor&)>& pick) {
    require(!tensor.is_cpu() && tensor.is_contiguous(), "the backend gets dense tensors on its device");
    const auto view = [&](void* bytes) { return at::from_blob(bytes, tensor.numel(), tensor.dtype()); };
    const auto* own = static_cast<const std::uint8_t*>(tensor.const_data_ptr());
    store_->set(detail::concat(++calls_, '/', rank_), std::vector(own, own + tensor.nbytes()));
    std::vector<at::Tensor> all;
    all.reserve(static_cast<std::size_t>(size_));
    for (int rank = 0; rank < size_; ++rank) {
      all.push_back(view(store_->get(detail::concat(calls_, '/', rank)).data()).clone());
    }
    at::from_blob(result.data_ptr(), result.numel(), result.dtype()).copy_(pick(at::stack(all)));
    return c10::make_intrusive<Done>();
  }

  c10::intrusive_ptr<c10d::Store> store_;
  int calls_ = 0;
};

struct Pretend : Accelerator {
  Pretend() : Accelerator(at::kPrivateUse1) {}

  at::Tensor transfer(const at::Tensor& tensor, const at::Device& device) override {
    return tensor.to(device, /*non_blocking=*/true);
  }
  c10::intrusive_ptr<c10d::Backend> collective_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                       int world_size) override {
    return c10::make_intrusive<StoreBackend>(store, rank, world_size);
  }
};

struct SharedDevice : Accelerator {
  using Accelerator::Accelerator;

  int auto_device_count() const override { return 8; }
  at::Device select_device(int /*index*/) override { return Accelerator::select_device(0); }
};

std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  const auto on_device = [&](std::size_t i) { return !call.inputs()[i].toTensor().is_cpu(); };
  if (name == "aten::copy_") {
    waits += on_device(0) != on_device(1) && !call.inputs()[2].toBool() ? 1 : 0;
  } else if (name == "aten::_local_scalar_dense" || name == "aten::nonzero" || name == "aten::equal" ||
             name == "aten::bincount" || name == "aten::masked_select") {
    waits += on_device(0) ? 1 : 0;
  }
  return nullptr;
}

}  // namespace

AcceleratorChoice rig_for(const std::string& name) {
  return name == "pretend" ? AcceleratorChoice(std::make_shared<Pretend>()) : AcceleratorChoice(name);
}

AcceleratorChoice shared_device(const std::string& name) {
  return std::make_shared<SharedDevice>(at::Device(name).type());
}

void count_waits() {
  at::addGlobalCallback(
      at::RecordFunctionCallback(observe).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

int waits_so_far() {
  return waits;
}

}  // namespace fulmen::testing
