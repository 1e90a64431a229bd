#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include <ATen/core/Tensor.h>
#include <torch/ordered_dict.h>

namespace fulmen {

using StateDict = torch::OrderedDict<std::string, at::Tensor>;

/// Plain data, as a Python checkpoint holds it: nothing, a bool, a number, text, a tensor, or a list, tuple
/// or dictionary of these. Copies share their tensors and nothing else.
class Value {
 public:
  using List = std::vector<Value>;
  /// Keeps the order of insertion.
  using Dict = std::vector<std::pair<Value, Value>>;
  /// A list that Python reads as a tuple.
  struct Tuple {
    List items;
  };

  Value() = default;
  /// Holds what it is given.
  template <std::integral Integer>
  Value(Integer number) {
    using Stored = std::conditional_t<std::same_as<Integer, bool>, bool, std::int64_t>;
    data_.emplace<Stored>(static_cast<Stored>(number));
  }
  Value(double number);
  Value(const char* text);
  Value(std::string text);
  /// An undefined tensor gives nothing.
  Value(at::Tensor tensor);
  Value(List items);
  Value(Tuple tuple);
  Value(Dict entries);

  /// Whether it holds nothing.
  bool is_none() const { return is<std::monostate>(); }
  /// `T` is `bool`, `int64_t`, `double`, `std::string`, `at::Tensor`, `List`, `Tuple` or `Dict`.
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(data_);
  }

  /// Each throws an `Error` if the value is of another kind. A tensor of one element counts as a number.
  bool as_bool() const;
  std::int64_t as_int() const;
  double as_double() const;
  const std::string& as_string() const;
  const at::Tensor& as_tensor() const;
  /// The items of a list or a tuple.
  const List& as_list() const;
  /// The entries of a dictionary.
  const Dict& as_dict() const;

  /// The entry called `key`, or null if there is none or this is not a dictionary.
  const Value* find(std::string_view key) const;
  /// The entry called `key`, which must exist.
  const Value& at(std::string_view key) const;
  /// The entry called `key`, which is added if need be. Nothing becomes a dictionary.
  Value& operator[](std::string_view key);

  /// Calls `visit` on every tensor within; it may replace them.
  void for_each_tensor(const std::function<void(at::Tensor&)>& visit);

  /// Tensors are equal if their types, shapes and elements are. NaN equals NaN.
  bool operator==(const Value& other) const;

 private:
  template <class T>
  const T& expect(std::string_view kind) const;

  std::variant<std::monostate, bool, std::int64_t, double, std::string, at::Tensor, List, Tuple, Dict> data_;
};

/// Writes one line in Python's notation, with a tensor as its type and shape.
std::ostream& operator<<(std::ostream& out, const Value& value);

}  // namespace fulmen
