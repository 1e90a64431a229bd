#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/ivalue.h>

// Python's arithmetic on integers, floats and booleans, as an export uses it for sizes.
namespace fulmen::detail {

/// Our name for a function of Python, `torch` or SymPy, such as "floordiv". Empty if there is none.
std::string arithmetic_name(std::string_view python_name);

c10::IValue calculate(std::string_view name, std::span<const c10::IValue> numbers);

/// A formula in Python's syntax, such as "Mul(Integer(2), Symbol('s0'))" or "L['x'].size()[1] % 4 == 0".
class Formula {
 public:
  /// Throws if it uses more of Python than numbers, variables, operators and `calculate`'s functions.
  static Formula parse(std::string_view text);

  c10::IValue value(const std::function<std::int64_t(const std::string&)>& variable) const;
  std::set<std::string> variables() const;

 private:
  class Parser;

  /// A function if there are operands, else a variable, or else empty for a constant.
  std::string name_;
  std::vector<Formula> operands_;
  c10::IValue constant_;
};

}  // namespace fulmen::detail
