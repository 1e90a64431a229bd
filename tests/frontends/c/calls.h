#pragma once

#include <fulmen/c/model.h>

#include "support/support.h"

// The C API, called with tensors.
namespace fulmen::testing {

struct DestroyHandle {
  void operator()(fulmen_trainer* handle) const { fulmen_destroy(handle); }
};
using Handle = std::unique_ptr<fulmen_trainer, DestroyHandle>;
using Tensors = std::vector<torch::Tensor>;

inline std::vector<fulmen_array> described(const Tensors& tensors) {
  const std::map<at::ScalarType, int> types = {{at::kFloat, FULMEN_FLOAT32},
                                               {at::kDouble, FULMEN_FLOAT64},
                                               {at::kInt, FULMEN_INT32},
                                               {at::kLong, FULMEN_INT64}};
  std::vector<fulmen_array> arrays;
  for (const torch::Tensor& tensor : tensors) {
    const auto dimensions = static_cast<std::int32_t>(tensor.dim());
    arrays.push_back({tensor.data_ptr(), types.at(tensor.scalar_type()), dimensions, tensor.sizes().data(),
                      tensor.strides().data()});
  }
  return arrays;
}

/// "0" for success, and else the status and its text.
inline std::string outcome(int status) {
  return status == FULMEN_OK ? "0" : std::to_string(status) + ' ' + fulmen_last_error();
}

inline void must(int status) {
  require(status == FULMEN_OK, fulmen_last_error());
}

inline int step(const Handle& handle, const Tensors& x, const Tensors& y, double* loss = nullptr) {
  return fulmen_step(handle.get(), described(x).data(), x.size(), described(y).data(), y.size(), loss);
}

inline int validate(const Handle& handle, const Tensors& x, const Tensors& y, double* loss = nullptr) {
  return fulmen_validate(handle.get(), described(x).data(), x.size(), described(y).data(), y.size(), loss);
}

inline int predict(const Handle& handle, const Tensors& x, const Tensors& y) {
  return fulmen_predict(handle.get(), described(x).data(), x.size(), described(y).data(), y.size());
}

inline int forward(const Handle& handle, const Tensors& x, const Tensors& y) {
  return fulmen_forward(handle.get(), described(x).data(), x.size(), described(y).data(), y.size());
}

inline int backward(const Handle& handle, const Tensors& dy) {
  return fulmen_backward(handle.get(), described(dy).data(), dy.size());
}

inline int input_gradient(const Handle& handle, const Tensors& x, const Tensors& dy, const Tensors& dx) {
  return fulmen_input_gradient(handle.get(), described(x).data(), x.size(), described(dy).data(), dy.size(),
                               described(dx).data(), dx.size());
}

inline std::string quiet_config() {
  return "seed: 0\n"
         "trainer.accelerator: cpu\n"
         "trainer.enable_model_summary: false\n"
         "trainer.enable_progress_bar: false\n";
}

/// A model from 4 numbers to 8, with batch norm and dropout.
inline std::string block_config() {
  return quiet_config() + "model: {derive_evaluation: true, loss: mse, file: '" +
         data_file("exported/block.pt2").string() + "'}\n";
}

inline Handle create(const std::string& config, const fulmen_model* model = nullptr,
                     const fulmen_communicator* ranks = nullptr) {
  const std::string file = "config-" + std::to_string(getpid()) + ".yaml";
  write_text(file, config);
  fulmen_trainer* made = nullptr;
  must(fulmen_create(&made, file.c_str(), ranks, model));
  return Handle(made);
}

/// Numbers that depend on their shape and on `round` alone.
inline torch::Tensor waves(std::int64_t rows, std::int64_t columns, std::int64_t round = 0) {
  return (torch::arange(rows * columns) * 1.7 + round).sin().view({rows, columns});
}

inline Value weights_of(const Handle& handle, const std::string& file = "weights.ckpt") {
  must(fulmen_save(handle.get(), file.c_str()));
  return read_checkpoint(file).at("state_dict");
}

}  // namespace fulmen::testing
