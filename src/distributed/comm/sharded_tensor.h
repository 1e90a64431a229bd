#pragma once

#include "distributed/comm/group.h"

// A sharded tensor has the shape of the whole, and holds only this rank's shard of it. The shards are
// consecutive stretches of the whole's memory, all of one length except at the end, where they may be shorter
// or empty.
//
// It takes the place of a gradient or of an optimizer's state, where the user's code can reach it. So
// element-wise operators that work in place, such as `mul_`, apply to the shard, and all others throw.
namespace fulmen::detail {

bool is_sharded(const at::Tensor& tensor);

/// The length of a full shard.
inline std::int64_t shard_length(std::int64_t elements, int ranks) {
  return (elements + ranks - 1) / ranks;
}

/// A tensor with the shape and the layout of `like`, which has no gaps.
at::Tensor make_sharded(const at::Tensor& like, const at::Tensor& shard, const Group& group);

/// This rank's shard of a sharded or an ordinary tensor, in the layout of `like`. It shares the tensor's
/// memory if that has the same layout.
at::Tensor shard_of(const at::Tensor& tensor, const at::Tensor& like, const Group& group);

/// What this rank holds: the shard of a sharded tensor, and all of any other.
at::Tensor local_shard(const at::Tensor& tensor);

/// The whole of a sharded tensor, on the CPU of rank 0 or on the device of every rank. An exchange must come
/// first.
at::Tensor gather_whole(Group& group, const at::Tensor& sharded, Receivers receivers);

/// A sharded tensor that is yet to be scattered. Only rank 0 gives the `whole`.
at::Tensor make_unscattered(at::IntArrayRef sizes, at::ScalarType type, const at::Tensor& whole);

/// A sharded copy of an ordinary or an unscattered tensor, with the type, device and layout of `like`. For an
/// unscattered one it is collective, and works once.
at::Tensor scatter_like(Group& group, const at::Tensor& tensor, const at::Tensor& like);

}  // namespace fulmen::detail
