#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// Notices when a function that is being recorded reaches a tensor's memory itself, as through `data_ptr`.
///
/// Between operators, a tensor that depends on the function's inputs has a storage that throws on any access.
/// Other tensors may be written to, as `torch::tensor` does. They are then constants, which nobody knows.
class MemoryWatch {
 public:
  /// How the message of that exception begins.
  static constexpr std::string_view complaint = "the function reads or writes the memory of ";

  /// Unless it `covers`, it only keeps track of the tensors.
  explicit MemoryWatch(bool covers) : covers_(covers) {}
  MemoryWatch(const MemoryWatch&) = delete;
  MemoryWatch& operator=(const MemoryWatch&) = delete;
  ~MemoryWatch() { release(); }

  /// Adds a tensor that was there before the function, such as a weight.
  void add_outer(const at::Tensor& tensor);
  /// Adds a tensor that has just been made or written to. `name` is for the complaint.
  void add_own(const at::Tensor& tensor, bool depends_on_inputs, const std::string& name);

  /// The tensor that was added and that this one is, or shows the same memory as in the same way.
  at::Tensor known_as(const at::Tensor& tensor);
  bool is_own(const at::Tensor& tensor) const;
  bool depends_on_inputs(const at::Tensor& tensor) const;

  /// Lets an operator reach the tensor's memory, until `cover`.
  void uncover(const at::Tensor& tensor);
  void cover();
  /// Gives all tensors their memory for good.
  void release();

 private:
  /// One storage, and the tensors that show it.
  struct Block {
    c10::Storage memory;
    std::vector<at::Tensor> tensors = {};
    bool is_own = false;
    bool depends_on_inputs = false;
    /// What stands in for `memory`, if the block depends on the inputs.
    c10::Storage cover = {};
    /// For any other of the function's own, its bytes after the last operator.
    at::Tensor last_bytes = {};
  };

  std::shared_ptr<Block> block_of(const at::Tensor& tensor) const;
  Block& add(const at::Tensor& tensor, bool is_own);

  bool covers_;
  /// By `memory` and by `cover`.
  std::map<const void*, std::shared_ptr<Block>> blocks_;
  std::vector<std::shared_ptr<Block>> uncovered_;
};

}  // namespace fulmen::detail
