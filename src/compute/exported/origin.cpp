#include "compute/exported/origin.h"

#include <algorithm>
#include <sstream>

namespace fulmen::detail {
namespace {

/// A frame of a Python stack trace. An export keeps those of functions that are called `forward`.
struct Frame {
  std::string place;
  std::string code = {};
};

bool has_part(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

std::vector<Frame> forward_frames(const std::string& trace) {
  std::vector<Frame> frames;
  std::istringstream lines(trace);
  for (std::string line; std::getline(lines, line);) {
    has_part(line, "File \"") || frames.empty() ? frames.push_back({.place = line})
                                                : void(frames.back().code += line);
  }
  std::erase_if(frames, [](const Frame& frame) { return !frame.place.ends_with(", in forward"); });
  return frames;
}

/// Each of the `modules` around a call explains one frame. A frame beyond those is the `forward` of an
/// autograd function, unless the code shows it to be something else.
Node::LostBackward lost_backward_in(const std::string& trace, std::ptrdiff_t modules) {
  const std::vector<Frame> frames = forward_frames(trace);
  const auto is_checkpoint = [](const Frame& frame) {
    return has_part(frame.place, "torch/utils/checkpoint.py");
  };
  if (std::ranges::any_of(frames, is_checkpoint)) return Node::LostBackward::checkpoint;
  if (has_part(trace, "_functorch/autograd_function.py")) return Node::LostBackward::function;

  // These call a frame by name, as in `super().forward(x)`, or are wrappers, or are generated for `cond`.
  const auto adds_a_frame = [](const Frame& frame) {
    if (has_part(frame.code, ".apply(")) return false;
    return has_part(frame.code, ".forward(") || has_part(frame.code, "(*args, **kwargs)") ||
           has_part(frame.place, "<eval_with_key>");
  };
  const std::ptrdiff_t explained = modules + std::ranges::count_if(frames, adds_a_frame);
  for (std::ptrdiff_t i = explained; i < std::ssize(frames); ++i) {
    // A module that is made within `forward`, as a loss often is, is missing from the modules.
    const bool is_module = has_part(frames[i].place, "torch/nn/modules/") ||
                           has_part(frames[i].code, "self.") || has_part(frames[i - 1].code, ")(");
    if (!is_module || has_part(frames[i - 1].code, ".apply(")) return Node::LostBackward::function;
  }
  return Node::LostBackward::none;
}

/// Autograd makes this call on what a function returns untouched.
bool views_itself(const Node& node) {
  return node.name == "aten::view_as" && node.inputs[0].is_computed() && node.inputs[1].is_computed() &&
         node.inputs[0].slot == node.inputs[1].slot;
}

}  // namespace

void read_origin(const nlohmann::json& metadata, Node& node,
                 std::map<std::string, std::string>& foreign_modules) {
  // The stack reads "key,name,class;key,name,class", from the outermost module in.
  std::istringstream stack(metadata.value("nn_module_stack", ""));
  std::ptrdiff_t modules = 0;
  for (std::string entry; std::getline(stack, entry, ';'); ++modules) {
    std::istringstream parts(entry);
    std::string full_class;
    for (std::string* part : {&node.module, &node.module, &full_class}) std::getline(parts, *part, ',');
    node.module_class = full_class.substr(full_class.rfind('.') + 1);
    // The export gives the nodes that it adds a name that is no class, or one of its own classes.
    if (has_part(full_class, ".") && !full_class.starts_with("torch.nn.") &&
        !full_class.starts_with("torch.fx.")) {
      foreign_modules.try_emplace(node.module, node.module_class);
    }
  }
  const std::string call = metadata.value("torch_fn", "");
  node.python_call = call.substr(call.rfind('.') + 1);
  if (modules > 0) node.lost_backward = lost_backward_in(metadata.value("stack_trace", ""), modules);
  if (views_itself(node)) node.lost_backward = Node::LostBackward::function;
}

}  // namespace fulmen::detail
