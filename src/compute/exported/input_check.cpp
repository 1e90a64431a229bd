#include "compute/exported/input_check.h"

#include <algorithm>
#include <iomanip>

#include <ATen/autocast_mode.h>

#include "base/core/text.h"
#include "base/formats/json.h"
#include "compute/exported/archive.h"

namespace fulmen::detail {
namespace {

using Json = nlohmann::json;

/// Adds how Python reaches each leaf of a nested input, as in "L['batch']['ids']".
void add_leaf_paths(const Json& spec, const std::string& path, std::vector<std::string>& paths) {
  if (spec.at("type").is_null()) paths.push_back(path);
  const Json keys = child_keys(spec);
  for (std::size_t i = 0; const Json& child : spec.at("children_spec")) {
    const Json key = i < keys.size() ? keys[i] : Json(i);
    add_leaf_paths(child,
                   concat(path, '[', key.is_string() ? "'" + key.get<std::string>() + "'" : key.dump(), ']'),
                   paths);
    ++i;
  }
}

/// For each flattened input, the spellings that a guard may have for it.
std::vector<std::vector<std::string>> input_paths(const Json& signature) {
  const Json spec = parse_json(signature.at("in_spec").get<std::string>()).at(1).at("children_spec");
  const Json names = signature.value("forward_arg_names", Json());
  std::vector<std::vector<std::string>> paths;
  const auto add = [&](const Json& tree, const std::vector<std::string>& starts) {
    std::vector<std::string> leaves;
    add_leaf_paths(tree, "", leaves);
    for (const std::string& leaf : leaves) {
      paths.push_back({concat("L['flat_args'][", paths.size(), ']')});
      for (const std::string& start : starts) paths.back().push_back(start + leaf);
    }
  };
  for (std::size_t i = 0; const Json& argument : spec.at(0).at("children_spec")) {
    const std::string name = i < names.size() ? names.at(i).get<std::string>() : "";
    const std::size_t bar =
        std::min(name.rfind('_'), name.size());  // The items of *args are args_0 and so on.
    add(argument, {"L['" + name + "']", concat("L['", name.substr(0, bar), "'][",
                                               name.substr(std::min(bar + 1, name.size())), ']')});
    ++i;
  }
  add(spec.at(1), {"L", "L['kwargs']"});
  return paths;
}

Formula size_formula(const Json& size) {
  return Formula::parse(size.contains("as_int") ? size.at("as_int").dump()
                                                : size.at("as_expr").at("expr_str").get<std::string>());
}

std::int64_t size_of(const at::Tensor& tensor, std::int64_t dimension) {
  return tensor.dim() == 0 ? tensor.item<std::int64_t>() : tensor.size(dimension);
}

std::string type_text(at::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}

}  // namespace

Json child_keys(const Json& spec) {
  const Json& context = spec.at("context");
  return context.is_string() && context.get<std::string>().starts_with('[')
             ? parse_json(context.get<std::string>())
             : Json::array();
}

InputCheck::InputCheck(const Json& program) {
  const Json& module = program.at("graph_module");
  const Json guards = program.value("guards_code", Json::array());
  const auto paths = guards.empty() ? std::vector<std::vector<std::string>>()
                                    : input_paths(module.at("module_call_graph").at(0).at("signature"));
  std::map<std::string, std::size_t> input_at;
  for (std::size_t leaf = 0; const Json& spec : module.at("signature").at("input_specs")) {
    if (!is_argument(spec)) continue;
    const std::size_t before = inputs_.size();
    if (spec.contains("user_input")) add_input(spec.at("user_input").at("arg"), module.at("graph"));
    if (inputs_.size() > before && leaf < paths.size()) {
      for (const std::string& path : paths[leaf]) input_at[path] = before;
    }
    ++leaf;
  }
  for (const auto& [symbol, range] : program.at("range_constraints").items()) {
    const Json& least = range.at("min_val");
    const Json& most = range.at("max_val");
    // An export says 2 where it means any size, and Python too then takes 0 and 1.
    ranges_[symbol] = {least.is_null() || least <= 2 ? INT64_MIN : least.get<std::int64_t>(),
                       most.is_null() ? INT64_MAX : most.get<std::int64_t>()};
  }
  for (const Json& guard : guards) add_guard(guard, input_at);
}

void InputCheck::add_input(const Json& argument, const Json& graph) {
  if (is_free_number(argument)) {
    const std::string name = argument.at("as_sym_int").at("as_name");
    inputs_.push_back({.name = printable(name),
                       .type = at::kLong,
                       .sizes = {size_formula(graph.at("sym_int_values").at(name))},
                       .shape = "[]",
                       .is_number = true});
  }
  if (!argument.contains("as_tensor")) return;
  const std::string name = argument.at("as_tensor").at("name");
  const Json& meta = graph.at("tensor_values").at(name);
  Input input{.name = printable(name), .type = element_type_of(meta.at("dtype")), .sizes = {}, .shape = ""};
  std::vector<std::string> shown;
  for (const Json& size : meta.at("sizes")) {
    input.sizes.push_back(size_formula(size));
    shown.push_back(size.contains("as_int") ? size.at("as_int").dump() : "?");
  }
  input.shape = "[" + join(shown, shown.size()) + "]";
  inputs_.push_back(std::move(input));
}

void InputCheck::add_guard(const std::string& text, const std::map<std::string, std::size_t>& paths) {
  // The layout of an input is free, as `view` is read as `reshape`.
  if (text.find(".stride()") != std::string::npos || text.find(".storage_offset()") != std::string::npos)
    return;
  try {
    Guard guard{.text = printable(text), .formula = Formula::parse(text), .sources = {}};
    for (const std::string& variable : guard.formula.variables()) {
      constexpr std::string_view size = ".size()[";
      const std::size_t at = variable.find(size);
      const auto input = paths.find(variable.substr(0, at));
      const std::optional<std::size_t> dimension =
          at == std::string::npos ? 0
                                  : parse_number<std::size_t>(variable.substr(
                                        at + size.size(), variable.size() - at - size.size() - 1));
      if (input == paths.end() || !dimension || *dimension >= inputs_[input->second].sizes.size()) {
        throw Error("it is no size of an input");
      }
      guard.sources[variable] = {input->second, *dimension};
    }
    guards_.push_back(std::move(guard));
  } catch (const Error&) {
    unread_guards_.push_back(printable(text.substr(0, 200)));
  }
}

void InputCheck::check(const std::vector<at::Tensor>& given, const std::vector<at::ScalarType>& types) const {
  if (given.size() != inputs_.size()) {
    std::vector<std::string> names;
    std::ranges::transform(inputs_, std::back_inserter(names), &Input::name);
    throw Error("it takes (", join(names), "), and the number of inputs given is ", given.size());
  }
  for (std::size_t i = 0; i < given.size(); ++i) {
    const Input& input = inputs_[i];
    const at::Tensor& tensor = given[i];
    if (!tensor.defined()) throw Error("the input ", std::quoted(input.name), " is an undefined tensor");
    const bool autocast = tensor.scalar_type() != types[i] && tensor.is_floating_point() &&
                          at::isFloatingType(types[i]) &&
                          at::autocast::is_autocast_available(tensor.device().type()) &&
                          at::autocast::is_autocast_enabled(tensor.device().type());
    if (tensor.scalar_type() != types[i] && !autocast) {
      throw Error("the input ", std::quoted(input.name), " is ", tensor_text(tensor), ", and must be ",
                  type_text(types[i]), "; convert it, or export the model with an example of that type");
    }
  }
  check_sizes(given);
  for (const Guard& guard : guards_) {
    const auto size = [&](const std::string& variable) {
      const auto [input, dimension] = guard.sources.at(variable);
      return size_of(given[input], dimension);
    };
    if (guard.formula.value(size).toScalar().toBool()) continue;
    const std::size_t input = guard.sources.empty() ? 0 : guard.sources.begin()->second.first;
    throw Error("the input ", std::quoted(inputs_.at(input).name), " is ", tensor_text(given[input]),
                ", and the export holds only where ", guard.text,
                "; export it with an example of such a size, and dynamic_shapes that cover it");
  }
}

bool InputCheck::can_complete(std::size_t count) const {
  std::set<std::string> known;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    for (const Formula& size : inputs_[i].sizes) {
      const std::set<std::string> own = size.variables();
      if (i < count && own.size() == 1) known.insert(*own.begin());
      if (i >= count && (inputs_[i].is_number || !std::ranges::includes(known, own))) return false;
    }
  }
  return true;
}

std::vector<std::int64_t> InputCheck::next_shape(const std::vector<at::Tensor>& given) const {
  const Symbols symbols = check_sizes(given);
  std::vector<std::int64_t> shape;
  for (const Formula& size : inputs_.at(given.size()).sizes)
    shape.push_back(
        size.value([&](const std::string& name) { return symbols.at(name); }).toScalar().toLong());
  return shape;
}

InputCheck::Symbols InputCheck::check_sizes(const std::vector<at::Tensor>& given) const {
  for (std::size_t i = 0; i < given.size(); ++i) {
    const Input& input = inputs_[i];
    const at::Tensor& tensor = given[i];
    if (std::cmp_not_equal(tensor.dim(), input.is_number ? 0 : input.sizes.size())) {
      throw Error("the input ", std::quoted(input.name), " is ", tensor_text(tensor),
                  ", and must have the shape ", input.shape,
                  "; reshape it, or export the model with an example of ", tensor.dim(), " dimensions");
    }
  }
  Symbols symbols;
  const auto check_each = [&] {
    for (std::size_t i = 0; i < given.size(); ++i) {
      for (std::size_t dimension = 0; dimension < inputs_[i].sizes.size(); ++dimension) {
        check_size(i, dimension, given[i], symbols);
      }
    }
  };
  check_each();
  if (symbols.size() > 1) check_each();  // A size with two new symbols had to wait for others to give them.
  return symbols;
}

void InputCheck::check_size(std::size_t input, std::size_t dimension, const at::Tensor& given,
                            Symbols& symbols) const {
  const Formula& formula = inputs_[input].sizes[dimension];
  const std::int64_t size = size_of(given, static_cast<std::int64_t>(dimension));
  const std::string& name = inputs_[input].name;
  const auto fail = [&](const auto&... reason) {
    const std::string remedy =
        formula.variables().empty()
            ? concat("to let that size vary, export with dynamic_shapes={", std::quoted(name), ": {",
                     dimension, ": torch.export.Dim.DYNAMIC}", inputs_.size() > 1 ? ", ...}" : "}",
                     " and an example in which it is 2 or more")
            : "the model or its dynamic_shapes ask for that, so change the input, or export with an example "
              "of such a size";
    throw Error("the input ", std::quoted(name), " is ", tensor_text(given), ", and its dimension ",
                dimension, reason..., "; ", remedy);
  };
  std::set<std::string> unknown;
  const auto value_at = [&](std::int64_t guess) {
    return formula
        .value([&](const std::string& symbol) {
          const auto known = symbols.find(symbol);
          if (known == symbols.end()) unknown.insert(symbol);
          return known == symbols.end() ? guess : known->second;
        })
        .toScalar()
        .toLong();
  };
  const std::int64_t at_one = value_at(1);
  if (unknown.empty() && at_one != size) {
    fail(" must be ", at_one, formula.variables().empty() ? "" : ", to fit the other sizes");
  }
  if (unknown.size() != 1) return;
  // A size that brings a new symbol is a multiple of it, plus a constant.
  const std::int64_t step = std::max<std::int64_t>(value_at(2) - at_one, 1);
  const std::int64_t value = ((size - at_one) / step) + 1;
  if (value_at(value) != size) {
    fail(" must be ", at_one % step == 0 ? "" : concat(at_one % step, " more than "), "a multiple of ", step);
  }
  if (const auto range = ranges_.find(*unknown.begin()); range != ranges_.end()) {
    const auto [least, most] = range->second;
    if (value < least) fail(" must be at least ", value_at(least));
    if (value > most) fail(" must be at most ", value_at(most));
  }
  symbols[*unknown.begin()] = value;
}

}  // namespace fulmen::detail
