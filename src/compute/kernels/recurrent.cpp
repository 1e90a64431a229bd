// cuDNN's recurrent layers have two habits that would break a fit. Their dropout draws from a state of its
// own, which neither `recompute` nor a resume can bring back. And they have no backward pass in evaluation
// mode. So on a device they get no dropout, and train whenever a gradient may be asked for.
#include "compute/kernels/recurrent.h"

#include <ATen/Operators.h>

#include "base/core/warning_filter.h"
#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

/// `call` is the operator. It takes the input, the state, the layers and whether to train.
template <class State, class Call>
auto run_recurrent(const at::Tensor& input, const State& state, const RecurrentLayers& layers, bool train,
                   const Call& call) {
  if (input.is_cpu()) return call(input, state, layers, train);
  if (!train || layers.dropout == 0 || layers.count == 1)
    return call(input, state, {layers.weights, layers.count, 0}, train || at::GradMode::is_enabled());
  // cuDNN copies the weights of a layer that runs apart from the others, and would say so at each call.
  const WarningFilter quietly("flatten_parameters");
  return run_by_layers(input, state, layers,
                       [&](const at::Tensor& below, const State& own, at::TensorList weights) {
                         // In the block of all layers, cuDNN would take what follows them for their biases.
                         std::vector<at::Tensor> apart;
                         for (const at::Tensor& weight : weights) apart.push_back(weight.clone());
                         return call(below, own, {apart, 1, 0}, /*train=*/true);
                       });
}

template <class Op, class State>
auto padded_kernel(c10::DispatchKeySet keys, const at::Tensor& input, State state, at::TensorList weights,
                   bool has_biases, std::int64_t count, double dropout, bool train, bool bidirectional,
                   bool batch_first) {
  const auto call = [&](const at::Tensor& given, State own, const RecurrentLayers& layers, bool trains) {
    return Detour<Op, above_autograd>::go_on(keys, given, own, layers.weights, has_biases, layers.count,
                                             layers.dropout, trains, bidirectional, batch_first);
  };
  return run_recurrent(input, state, {weights, count, dropout}, train, call);
}

template <class Op, class State>
auto packed_kernel(c10::DispatchKeySet keys, const at::Tensor& input, const at::Tensor& batch_sizes,
                   State state, at::TensorList weights, bool has_biases, std::int64_t count, double dropout,
                   bool train, bool bidirectional) {
  const auto call = [&](const at::Tensor& given, State own, const RecurrentLayers& layers, bool trains) {
    return Detour<Op, above_autograd>::go_on(keys, given, batch_sizes, own, layers.weights, has_biases,
                                             layers.count, layers.dropout, trains, bidirectional);
  };
  return run_recurrent(input, state, {weights, count, dropout}, train, call);
}

template <class Padded, class Packed, class State = const at::Tensor&>
void route_recurrent() {
  Detour<Padded, above_autograd>::template install<padded_kernel<Padded, State>>();
  Detour<Packed, above_autograd>::template install<packed_kernel<Packed, State>>();
}

}  // namespace

void route_recurrent_layers() {
  namespace ops = at::_ops;
  route_recurrent<ops::gru_input, ops::gru_data>();
  route_recurrent<ops::lstm_input, ops::lstm_data, at::TensorList>();
  route_recurrent<ops::rnn_relu_input, ops::rnn_relu_data>();
  route_recurrent<ops::rnn_tanh_input, ops::rnn_tanh_data>();
}

}  // namespace fulmen::detail
