#pragma once

#include <map>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "compute/exported/arithmetic.h"

namespace fulmen::detail {

/// The keys of the children of a node in an export's tree of inputs or outputs. A tuple or a list has none.
nlohmann::json child_keys(const nlohmann::json& spec);

/// The types and sizes that an export holds for. On others, its graph would fail or, worse, be wrong.
class InputCheck {
 public:
  struct Input {
    std::string name;
    at::ScalarType type;
    std::vector<Formula> sizes;
    /// As in "[?, 28, 28]".
    std::string shape;
    /// Whether it is an integer in Python, and so a tensor without dimensions here.
    bool is_number = false;
  };

  InputCheck() = default;
  explicit InputCheck(const nlohmann::json& program);

  const std::vector<Input>& inputs() const { return inputs_; }
  bool has_guards() const { return !guards_.empty(); }
  /// The conditions of the export that cannot be checked.
  const std::vector<std::string>& unread_guards() const { return unread_guards_; }

  /// `types` are those that the inputs must have now.
  void check(const std::vector<at::Tensor>& given, const std::vector<at::ScalarType>& types) const;

  /// Whether the sizes of the first `count` inputs settle those of the others.
  bool can_complete(std::size_t count) const;
  /// The shape of the input that follows the `given` ones.
  std::vector<std::int64_t> next_shape(const std::vector<at::Tensor>& given) const;

 private:
  using Symbols = std::map<std::string, std::int64_t>;
  struct Guard {
    std::string text;
    Formula formula;
    /// The input and the dimension of each variable.
    std::map<std::string, std::pair<std::size_t, std::int64_t>> sources;
  };

  void add_input(const nlohmann::json& argument, const nlohmann::json& graph);
  void add_guard(const std::string& text, const std::map<std::string, std::size_t>& paths);
  Symbols check_sizes(const std::vector<at::Tensor>& given) const;
  /// Checks one size, and learns a symbol from it if it has one that is new.
  void check_size(std::size_t input, std::size_t dimension, const at::Tensor& given, Symbols& symbols) const;

  std::vector<Input> inputs_;
  std::map<std::string, std::pair<std::int64_t, std::int64_t>> ranges_;
  std::vector<Guard> guards_;
  std::vector<std::string> unread_guards_;
};

}  // namespace fulmen::detail
