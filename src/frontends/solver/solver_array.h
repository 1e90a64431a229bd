#pragma once

#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <fulmen/c/fulmen.h>

namespace fulmen::detail {

/// Where the arrays with `FULMEN_ON_DEVICE` are, once the solver has named its stream there.
using ArrayDevice = std::optional<at::Device>;

/// Memory of a solver's.
class SolverArray {
 public:
  /// Throws if the description makes no sense. It is array `number` of those that are called `role`. Without
  /// a `device`, it must be in the host's memory.
  SolverArray(const fulmen_array& array, const char* role, std::size_t number, const ArrayDevice& device);

  /// It has the array's type and shape, but may run backwards.
  const at::Tensor& view() const { return view_; }

  /// The memory itself if it has C's order, no gaps and the alignment of LibTorch's own. Anything else is
  /// copied, as kernels round differently on other layouts, and MKL's also at other addresses.
  at::Tensor read() const;
  /// Throws unless each element has memory of its own.
  void expect_writable() const;
  /// `values` has as many elements.
  void write(const at::Tensor& values) const;

  std::string name() const;

 private:
  const char* role_;
  std::size_t number_;
  at::Tensor view_;
  /// The dimensions with negative strides, which a tensor cannot have.
  std::vector<std::int64_t> backwards_;
};

}  // namespace fulmen::detail
