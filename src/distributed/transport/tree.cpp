#include "distributed/transport/tree.h"

#include <c10/core/thread_pool.h>
#include <torch/types.h>

namespace fulmen::detail {
namespace {

class FutureWork final : public c10d::Work {
 public:
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return result_; }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    result_->waitAndThrow();
    return true;
  }

 private:
  c10::intrusive_ptr<c10::ivalue::Future> result_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get());
};

class Tree final : public c10d::Backend {
  using Tensors = std::vector<at::Tensor>;
  using Work = c10::intrusive_ptr<c10d::Work>;

 public:
  explicit Tree(c10::intrusive_ptr<c10d::Backend> links)
      : c10d::Backend(links->getRank(), links->getSize()), links_(std::move(links)) {}

  // NOLINTNEXTLINE(*-const-return-type)
  const std::string getBackendName() const override { return links_->getBackendName(); }

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return links_->broadcast(tensors, options);
  }

  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (tensors.front().nbytes() > tree_bytes) return links_->allreduce(tensors, options);
    return on_thread([this, tensor = tensors.front(), op = options.reduceOp.op_] {
      const int parent = (rank_ - 1) / 2;
      const int first_child = (2 * rank_) + 1;
      const int children_end = std::min(first_child + 2, size_);
      const at::Tensor theirs = torch::empty_like(tensor);
      for (int child = first_child; child < children_end; ++child) {
        finish({receive_from(theirs, child)});
        reduce_pair(tensor, tensor, theirs, op);
      }
      if (rank_ > 0) {
        finish({send_to(tensor, parent)});
        finish({receive_from(tensor, parent)});
      }
      std::vector<Work> sends;
      for (int child = first_child; child < children_end; ++child) sends.push_back(send_to(tensor, child));
      finish(sends);
    });
  }

  Work gather(std::vector<Tensors>& outputs, Tensors& inputs,
              const c10d::GatherOptions& /*options*/) override {
    if (rank_ > 0) return on_thread([this, own = inputs.front()] { finish({send_to(own, 0)}); });
    outputs.front().front().copy_(inputs.front());
    return with_every_other_rank(&Tree::receive_from, outputs.front());
  }

  Work scatter(Tensors& outputs, std::vector<Tensors>& inputs,
               const c10d::ScatterOptions& /*options*/) override {
    if (rank_ > 0) return on_thread([this, own = outputs.front()] { finish({receive_from(own, 0)}); });
    outputs.front().copy_(inputs.front().front());
    return with_every_other_rank(&Tree::send_to, inputs.front());
  }

 private:
  // These two give null for an empty tensor.
  Work send_to(const at::Tensor& tensor, int rank) {
    Tensors one = {tensor};
    return tensor.numel() > 0 ? links_->send(one, rank, /*tag=*/0) : nullptr;
  }
  Work receive_from(const at::Tensor& tensor, int rank) {
    Tensors one = {tensor};
    return tensor.numel() > 0 ? links_->recv(one, rank, /*tag=*/0) : nullptr;
  }

  static void finish(const std::vector<Work>& transfers) {
    for (const Work& transfer : transfers) {
      if (transfer) transfer->wait();
    }
  }

  Work with_every_other_rank(Work (Tree::*transfer)(const at::Tensor&, int), const Tensors& by_rank) {
    return on_thread([this, transfer, by_rank] {
      std::vector<Work> transfers;
      for (int rank = 1; rank < size_; ++rank) transfers.push_back((this->*transfer)(by_rank[rank], rank));
      finish(transfers);
    });
  }

  /// The wait for a message cannot be interrupted, and the caller's must.
  Work on_thread(std::function<void()> task) {
    auto work = c10::make_intrusive<FutureWork>();
    thread_.run([task = std::move(task), result = work->getFuture()]() mutable {
      try {
        const c10::InferenceMode
            any_tensor;  // So that it may write to the caller's, whatever mode made them.
        std::exchange(task, nullptr)();
        result->markCompleted();
      } catch (...) {
        result->setError(std::current_exception());
      }
    });
    return work;
  }

  c10::intrusive_ptr<c10d::Backend> links_;
  c10::ThreadPool thread_{1};
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_tree(c10::intrusive_ptr<c10d::Backend> links) {
  return c10::make_intrusive<Tree>(std::move(links));
}

void reduce_pair(at::Tensor result, const at::Tensor& a, const at::Tensor& b, c10d::ReduceOp::RedOpType op) {
  if (op == c10d::ReduceOp::MIN) {
    at::minimum_out(result, a, b);
  } else if (op == c10d::ReduceOp::MAX) {
    at::maximum_out(result, a, b);
  } else {
    TORCH_CHECK(op == c10d::ReduceOp::SUM, "the host's backends reduce by sum, min or max only");
    at::add_out(result, a, b);
  }
}

}  // namespace fulmen::detail
