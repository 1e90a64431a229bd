#include "distributed/comm/sharded_tensor.h"

#include <torch/types.h>
#include <torch/utils.h>

#include "base/core/binary.h"
#include "base/core/dispatch.h"
#include "base/core/text.h"

namespace fulmen::detail {
namespace {

constexpr std::string_view needs_the_whole =
    " needs all of a gradient or of an optimizer's state, and under Shard::optimizer a rank has only its "
    "shard; get the whole with ctx.unsharded(tensor), and step with ctx.step";

struct ShardedImpl final : OpaqueTensor {
  ShardedImpl(at::IntArrayRef sizes, at::IntArrayRef strides, const at::TensorOptions& options)
      : OpaqueTensor(options.dtype(), options.device()) {
    static const std::string refusal = concat("this call", needs_the_whole);
    release_storage_and_set_meta_custom_data_ptr_error_msg_(refusal);
    set_sizes_and_strides(sizes, strides);
  }

  void run(const c10::OperatorHandle& op, torch::jit::Stack& stack) const override;

  // `data()` calls these.
  c10::intrusive_ptr<c10::TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& /*version*/,
                                                              bool /*may_change*/) const override {
    auto copy = c10::make_intrusive<ShardedImpl>(sizes(), strides(), at::dtype(dtype()).device(device()));
    copy->shard = shard;
    copy->rank = rank;
    copy->ranks = ranks;
    return copy;
  }
  // NOLINTNEXTLINE(*-rvalue-reference-param-not-moved)
  c10::intrusive_ptr<c10::TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                              bool may_change) const override {
    return shallow_copy_and_detach(std::as_const(version), may_change);
  }

  /// Undefined if it is yet to be scattered.
  at::Tensor shard;
  int rank = 0;
  int ranks = 1;
  /// Until then, on rank 0.
  at::Tensor whole;
};

ShardedImpl& impl_of(const at::Tensor& sharded) {
  return static_cast<ShardedImpl&>(*sharded.unsafeGetTensorImpl());
}

/// The elements of an ordinary tensor, in the order in which `like` has its own in memory.
at::Tensor flat_like(const at::Tensor& tensor, const at::Tensor& like) {
  if (tensor.layout() == at::kStrided && tensor.sizes() == like.sizes() &&
      tensor.strides() == like.strides()) {
    return flat_view(tensor);
  }
  const at::Tensor dense = tensor.detach().to_dense();
  return flat_view(at::empty_strided(like.sizes(), like.strides(), dense.options()).copy_(dense));
}

at::Tensor slice_shard(const at::Tensor& flat, int rank, int ranks) {
  const std::int64_t length = shard_length(flat.numel(), ranks);
  return flat.slice(0, rank * length, (rank + 1) * length);
}

std::vector<at::Tensor> split_into_shards(const at::Tensor& flat, int ranks) {
  std::vector<at::Tensor> shards;
  shards.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) shards.push_back(slice_shard(flat, rank, ranks));
  return shards;
}

at::Tensor shard_on_rank(const at::Tensor& tensor, const at::Tensor& like, int rank, int ranks) {
  if (!is_sharded(tensor)) return slice_shard(flat_like(tensor, like), rank, ranks);
  const ShardedImpl& impl = impl_of(tensor);
  if (tensor.sizes() != like.sizes() || tensor.strides() != like.strides() || impl.ranks != ranks ||
      !impl.shard.defined()) {
    throw Error("a sharded gradient or optimizer state (", tensor_text(tensor),
                ") does not fit its parameter (", tensor_text(like),
                "); reshape a parameter with replace_parameter, and give each fit a new optimizer");
  }
  return impl.shard;
}

void ShardedImpl::run(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
  constexpr auto element_wise = std::to_array<std::string_view>(
      {"add_", "clamp_", "clamp_max_", "clamp_min_", "clip_", "copy_", "detach", "detach_", "div_", "fill_",
       "masked_fill_", "mul_", "nan_to_num_", "neg_", "sub_", "zero_"});
  const std::string name = bare_name(op.schema().name());
  const std::span arguments = std::span(stack).last(op.schema().arguments().size());
  const at::Tensor self = arguments.front().isTensor() ? arguments.front().toTensor() : at::Tensor();
  if (std::ranges::count(element_wise, name) == 0 || !is_sharded(self) || !impl_of(self).shard.defined()) {
    throw Error(name, needs_the_whole);
  }
  if (name.starts_with("detach")) return;
  for (c10::IValue& argument : arguments) {
    const at::Tensor given = argument.isTensor() ? argument.toTensor() : at::Tensor();
    if (!given.defined() || (given.dim() == 0 && !is_sharded(given))) continue;
    argument = shard_on_rank(given, self, impl_of(self).rank, impl_of(self).ranks);
  }
  op.callBoxed(stack);
  stack.back() = self;
}

at::Tensor new_sharded(at::IntArrayRef sizes, at::IntArrayRef strides, const at::TensorOptions& options) {
  return at::detail::make_tensor<ShardedImpl>(sizes, strides, options);
}

}  // namespace

bool is_sharded(const at::Tensor& tensor) {
  return is_opaque(tensor);
}

at::Tensor make_sharded(const at::Tensor& like, const at::Tensor& shard, const Group& group) {
  at::Tensor sharded = new_sharded(like.sizes(), like.strides(), shard.options());
  ShardedImpl& impl = impl_of(sharded);
  impl.shard = shard;
  impl.rank = group.rank();
  impl.ranks = group.size();
  return sharded;
}

at::Tensor shard_of(const at::Tensor& tensor, const at::Tensor& like, const Group& group) {
  return shard_on_rank(tensor, like, group.rank(), group.size());
}

at::Tensor local_shard(const at::Tensor& tensor) {
  return is_sharded(tensor) ? impl_of(tensor).shard : tensor;
}

at::Tensor gather_whole(Group& group, const at::Tensor& sharded, Receivers receivers) {
  const bool receives = group.rank() == 0 || receivers == Receivers::all;
  at::Tensor whole =
      receives ? at::empty_strided(sharded.sizes(), sharded.strides(), sharded.dtype()) : at::Tensor();
  group.gather(
      shard_of(sharded, sharded, group).cpu(),
      group.rank() == 0 ? split_into_shards(flat_view(whole), group.size()) : std::vector<at::Tensor>());
  if (receivers == Receivers::rank_zero) return whole;
  group.broadcast(flat_view(whole), 0);
  return whole.to(sharded.device());
}

at::Tensor make_unscattered(at::IntArrayRef sizes, at::ScalarType type, const at::Tensor& whole) {
  at::Tensor sharded = new_sharded(sizes, c10::contiguous_strides(sizes), at::dtype(type).device(at::kCPU));
  impl_of(sharded).whole = whole;
  return sharded;
}

at::Tensor scatter_like(Group& group, const at::Tensor& tensor, const at::Tensor& like) {
  const torch::NoGradGuard no_grad;
  const at::TensorOptions options = like.options().requires_grad(false);
  if (!is_sharded(tensor) || impl_of(tensor).shard.defined()) {
    return make_sharded(like, shard_of(tensor, like, group).to(options, false, /*copy=*/true), group);
  }
  const at::Tensor whole = std::exchange(impl_of(tensor).whole, {});
  if (group.rank() == 0 && !whole.defined())
    throw Error("it has one tensor in two places of an optimizer's state");
  const at::Tensor shard =
      at::empty(slice_shard(flat_view(like), group.rank(), group.size()).sizes(), tensor.dtype());
  const std::vector<at::Tensor> shards =
      group.rank() == 0 ? split_into_shards(flat_like(whole, like), group.size()) : std::vector<at::Tensor>();
  group.exchange(concat("the scattering of ", tensor_text(tensor)));
  group.scatter(shard, shards);
  return make_sharded(like, shard.to(options), group);
}

}  // namespace fulmen::detail
