#include "compute/runtimes/tpu_collectives.h"

#include <ATen/ATen.h>

#include "compute/runtimes/torch_tpu.h"

namespace fulmen::detail {
namespace {

class TpuCollectives final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Work = c10::intrusive_ptr<c10d::Work>;

  TpuCollectives(const c10::intrusive_ptr<c10d::Store>& store, int rank, int world_size)
      : Backend(rank, world_size), group_(torch_tpu::make_process_group(store, rank, world_size)) {}

  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return reduce_into(tensors.front(), tensors.front(), options);
  }

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const at::Tensor& tensor = tensors.front();
    return reduce_into(tensor, getRank() == options.rootRank ? tensor : at::zeros_like(tensor), {});
  }

  Work _allgather_base(at::Tensor& all, at::Tensor& own, const c10d::AllgatherOptions& /*options*/) override {
    return put_off(all, own, [this](const at::Tensor& sent) { return gathered(sent).flatten(); });
  }

  Work _reduce_scatter_base(at::Tensor& own, at::Tensor& all,
                            const c10d::ReduceScatterOptions& options) override {
    return put_off(own, all, [this, options](at::Tensor sent) {
      at::Tensor received = sent.new_empty({sent.numel() / getSize()});
      group_->_reduce_scatter_base(received, sent, options);
      return received;
    });
  }

  /// A TPU cannot drop a program. If a collective is stuck, so is this, and the watchdog ends the process.
  void abort() override {
    try {
      latest_.synchronize();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it has ended, and its results say how.
    }
  }

 private:
  using Exchange = std::function<at::Tensor(const at::Tensor&)>;

  struct Collective {
    at::Tensor target;
    /// What is sent, and then what has been received.
    at::Tensor values;
    Exchange exchange;
  };

  struct PutOff final : c10d::Work {
    explicit PutOff(TpuCollectives& owner) : backend(owner) {}
    bool wait(std::chrono::milliseconds /*timeout*/) override {
      backend.run_waiting();
      return true;
    }
    TpuCollectives& backend;
  };

  Work put_off(const at::Tensor& target, const at::Tensor& sent, Exchange exchange) {
    // A view would bring its base and its offset, which may be the rank's own, into the program. TorchTPU's
    // clone of a view can still be one, so it takes an operator to get a plain copy.
    const at::Tensor plain = at::maximum(sent.detach(), sent.detach());
    waiting_.push_back({.target = target, .values = plain, .exchange = std::move(exchange)});
    return c10::make_intrusive<PutOff>(*this);
  }

  void run_waiting() {
    std::vector<Collective> all = std::exchange(waiting_, {});
    if (all.empty()) return;
    const at::NoGradGuard no_grad;
    const std::shared_ptr<void> recording = torch_tpu::record_operators(/*rounds_products=*/false);
    torch_tpu::run_in_lockstep([&] {
      for (Collective& one : all) one.values = one.exchange(one.values);
    });
    for (const Collective& one : all) one.target.copy_(one.values);
    latest_ = torch_tpu::run_recorded();
  }

  /// With a row for each rank.
  at::Tensor gathered(const at::Tensor& own) const {
    at::Tensor flat = own.flatten();
    at::Tensor all = own.new_empty({getSize() * own.numel()});
    group_->_allgather_base(all, flat);
    return all.view({getSize(), -1});
  }

  Work reduce_into(const at::Tensor& target, const at::Tensor& own, const c10d::AllreduceOptions& options) {
    if (own.scalar_type() == at::kDouble) return reduce_wide_into(target, own, options.reduceOp);
    return put_off(target, own, [this, options](const at::Tensor& sent) {
      Tensors tensors = {sent};
      group_->allreduce(tensors, options);
      return sent;
    });
  }

  /// A TPU has no float64, and computes with pairs of float32 in its place. So those pairs travel.
  Work reduce_wide_into(const at::Tensor& target, const at::Tensor& own, c10d::ReduceOp::RedOpType how) {
    const at::Tensor high = own.to(at::kFloat);
    const at::Tensor low = (own - high).to(at::kFloat).nan_to_num(0, 0, 0);
    return put_off(target, at::stack({high, low}), [this, how, shape = own.sizes().vec()](const auto& sent) {
      const at::Tensor rows = gathered(sent).view({getSize(), 2, -1}).sum(1, false, at::kDouble);
      if (how == c10d::ReduceOp::SUM) return rows.sum(0).view(shape).clone();
      return (how == c10d::ReduceOp::MAX ? rows.amax(0) : rows.amin(0)).view(shape).clone();
    });
  }

  std::shared_ptr<c10d::Backend> group_;
  std::vector<Collective> waiting_;
  c10::Event latest_{torch_tpu::device().type()};
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_tpu_collectives(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                       int world_size) {
  return c10::make_intrusive<TpuCollectives>(store, rank, world_size);
}

}  // namespace fulmen::detail
