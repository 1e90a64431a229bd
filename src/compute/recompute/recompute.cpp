// The first call runs with autograd, to learn where its graph meets the rest: at inputs, at parameters, and
// at whatever else it has captured. One node with those edges then takes the graph's place. So a parameter
// gets one gradient in the outer pass, however many recomputed functions use it, and its hooks run once.
#include <unordered_set>

#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/utils.h>

#include <fulmen/core/error.h>
#include <fulmen/trainer/recompute.h>

#include "base/core/binary.h"
#include "compute/kernels/fused_node.h"
#include "compute/recompute/recomputing.h"
#include "compute/recompute/side_effects.h"
#include "distributed/parallel/running_step.h"

namespace fulmen::detail {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::variable_list;
using AutogradNode = torch::autograd::Node;

/// What a thread's operators depend on, besides their arguments.
struct ThreadModes {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  std::array<at::ScalarType, at::COMPILE_TIME_MAX_DEVICE_TYPES> autocast_types = [] {
    decltype(autocast_types) types{};
    for (std::size_t i = 0; i < types.size(); ++i)
      types.at(i) = at::autocast::get_autocast_dtype(static_cast<at::DeviceType>(i));
    return types;
  }();
  bool autocast_cache = at::autocast::is_autocast_cache_enabled();
  KernelChoice kernels = chosen_kernels;
  const RunningStep* step = running_step;
  bool recomputing = is_recomputing;

  void apply() const {
    c10::impl::_force_tls_local_dispatch_key_set(keys);
    for (std::size_t i = 0; i < autocast_types.size(); ++i) {
      at::autocast::set_autocast_dtype(static_cast<at::DeviceType>(i), autocast_types.at(i));
    }
    at::autocast::set_autocast_cache_enabled(autocast_cache);
    chosen_kernels = kernels;
    running_step = step;
    is_recomputing = recomputing;
  }
};

/// One call of the function.
struct Pass {
  variable_list outputs;
  /// Where the backward pass starts, for those of the outputs that have a gradient.
  edge_list roots;
  /// The edges that leave the nodes which the call has made. They point into those, or into `roots`.
  std::vector<Edge*> exits;
};

Pass run_pass(const TensorFunction& function, ThreadModes modes) {
  const auto leave = c10::make_scope_exit([outer = ThreadModes()] { outer.apply(); });
  modes.autocast_cache =
      false;  // A weight that one call has converted must not be missing from the other's graph.
  modes.apply();
  const torch::AutoGradMode with_gradients(true);
  const std::uint64_t first_node = at::sequence_number::peek();
  Pass pass{.outputs = function(), .roots = {}, .exits = {}};

  for (const at::Tensor& output : pass.outputs) {
    if (output.requires_grad()) pass.roots.push_back(torch::autograd::impl::gradient_edge(output));
  }
  std::unordered_set<const AutogradNode*> seen;
  for (std::vector<edge_list*> open = {&pass.roots}; !open.empty();) {
    edge_list& edges = *open.back();
    open.pop_back();
    for (Edge& edge : edges) {
      if (!edge.is_valid()) continue;
      AutogradNode& node = *edge.function;
      if (dynamic_cast<AccumulateGrad*>(&node) != nullptr || node.sequence_nr() < first_node ||
          node.thread_id() != at::RecordFunction::currentThreadId()) {
        pass.exits.push_back(&edge);
      } else if (seen.insert(&node).second) {
        open.push_back(&node.next_edges());
      }
    }
  }
  return pass;
}

/// Some values from all over each output that can be read without waiting for a device.
variable_list samples_of(const variable_list& outputs) {
  constexpr std::int64_t most = 256;
  constexpr std::int64_t prime = 2'147'483'647;
  const torch::NoGradGuard no_grad;
  variable_list samples;
  for (const at::Tensor& output : outputs) {
    if (!output.is_cpu() || !is_fractional(output) || output.layout() != at::kStrided || output.numel() == 0)
      continue;
    const at::Tensor places =
        at::arange(std::min(most, output.numel())).mul_(prime).remainder_(output.numel());
    samples.push_back(real_view(output.take(places).resolve_conj()).to(at::kDouble));
  }
  return samples;
}

/// Ends the second call's graph, and keeps what arrives.
struct GradientSink final : AutogradNode {
  explicit GradientSink(const edge_list& edges) : AutogradNode(/*sequence_nr=*/0) {
    for (const Edge& edge : edges) {
      const auto& like = edge.function->input_metadata(edge.input_nr);
      add_input_metadata(like.options(), like.shape_as_dim_vector(), like.is_tensor_subclass(),
                         /*is_nested=*/false, like.grad_dtype());
    }
  }
  variable_list gradients;

 protected:
  // NOLINTNEXTLINE(*-rvalue-reference-param-not-moved)
  variable_list apply(variable_list&& given) override {
    gradients = std::move(given);
    return {};
  }
};

class RecomputeBackward final : public AutogradNode {
 public:
  std::string name() const override { return "RecomputeBackward"; }

  /// The first call. Returns its outputs.
  variable_list start(TensorFunction function, const variable_list& inputs) {
    function_ = std::move(function);
    for (const at::Tensor& input : inputs) input.grad_fn();  // A view makes its node anew when it is asked.
    Pass pass;
    effects_.record([&] { pass = run_pass(function_, ThreadModes()); });
    for (const at::Tensor& input : inputs) {
      if (input.requires_grad() && effects_.has_changed(input)) {
        throw Error(
            "recompute: the function changes an input in place, so it cannot run again; clone the input");
      }
    }
    for (const Edge* exit : pass.exits) {
      if (places_.try_emplace(*exit, num_outputs()).second) add_next_edge(*exit);
    }
    if (!pass.roots.empty()) samples_ = samples_of(pass.outputs);
    return std::move(pass.outputs);
  }

  void release_variables() override {
    function_ = nullptr;
    effects_ = {};
    places_.clear();
    samples_.clear();
  }

 protected:
  // NOLINTNEXTLINE(*-rvalue-reference-param-not-moved)
  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK(function_, torch::autograd::ERR_BACKWARD_TWICE);
    if (at::GradMode::is_enabled()) {
      throw Error(
          "recompute has no second derivative, which create_graph asks for; call the function directly");
    }
    if (effects_.has_stale_reads()) {
      throw Error(
          "recompute: an input or a weight was changed in place before the backward pass; clone it first");
    }
    const auto sink = make_node<GradientSink>(next_edges());
    effects_.rewound([&] {
      ThreadModes modes = modes_;
      modes.recomputing = true;
      Pass pass = run_pass(function_, modes);
      expect_as_before(pass);
      for (Edge* exit : pass.exits) *exit = Edge(sink, places_.at(*exit));
      pass.outputs.clear();
      edge_list roots;
      variable_list given;
      for (std::size_t i = 0; i < gradients.size(); ++i) {
        if (!gradients[i].defined()) continue;
        roots.push_back(pass.roots[i]);
        given.push_back(std::move(gradients[i]));
      }
      if (roots.empty()) return;
      torch::autograd::Engine::get_default_engine().execute(roots, given, /*keep_graph=*/false,
                                                            /*create_graph=*/false, /*accumulate_grad=*/true);
    });
    sink->gradients.resize(num_outputs());
    return std::move(sink->gradients);
  }

 private:
  void expect_as_before(const Pass& pass) const {
    // Kernels that add in no fixed order differ in their rounding.
    const auto close = [](const at::Tensor& first, const at::Tensor& second) {
      return first.sizes() == second.sizes() &&
             !(first.dist(second).item<double>() > 0.01 * first.norm().item<double>());
    };
    if (pass.roots.size() != num_inputs() || !std::ranges::equal(samples_, samples_of(pass.outputs), close) ||
        !std::ranges::all_of(pass.exits, [&](const Edge* exit) { return places_.contains(*exit); })) {
      throw Error(
          "recompute: the function did something else the second time; pass it what changes as an input, and "
          "leave the modes of its layers alone until the backward pass");
    }
  }

  TensorFunction function_;
  ThreadModes modes_;
  SideEffects effects_;
  /// Among `next_edges`.
  std::unordered_map<Edge, std::uint32_t> places_;
  variable_list samples_;
};

}  // namespace

std::vector<at::Tensor> run_for_recompute(TensorFunction function, const std::vector<at::Tensor>& inputs) {
  if (!at::GradMode::is_enabled()) return function();
  const auto node = make_node<RecomputeBackward>();
  variable_list outputs = node->start(std::move(function), inputs);
  variable_list others = inputs;
  for (at::Tensor& output : outputs) {
    if (!output.requires_grad()) continue;
    // Autograd would not know that it shares its memory with another output, or with something from outside.
    const auto shares = [&](const at::Tensor& other) {
      return output.has_storage() && other.has_storage() && output.is_alias_of(other);
    };
    const bool is_borrowed = output.is_leaf() || std::ranges::any_of(others, shares);
    others.push_back(output);
    output = is_borrowed ? output.detach().clone() : output.variable_data();
    torch::autograd::set_history(output, node);
  }
  return outputs;
}

}  // namespace fulmen::detail
