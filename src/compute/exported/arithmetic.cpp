#include "compute/exported/arithmetic.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <map>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

double real_of(const c10::IValue& number) {
  return number.toScalar().toDouble();
}

std::int64_t whole_of(double real) {
  if (!(std::abs(real) < 9e18)) throw Error("the size ", real, " is too large");
  return static_cast<std::int64_t>(real);
}

std::optional<c10::IValue> of_one(std::string_view name, const c10::IValue& a) {
  if (name == "pos" || name == "integer") return a;
  if (name == "not") return real_of(a) == 0;
  if (name == "float") return real_of(a);
  if (name == "sqrt") return std::sqrt(real_of(a));
  if (name == "log2") return std::log2(real_of(a));
  if (name == "neg") return calculate("sub", std::array{c10::IValue(0), a});
  if (name == "abs") return of_one(real_of(a) < 0 ? "neg" : "pos", a);
  if (a.isInt()) return a;
  if (name == "int" || name == "trunc") return whole_of(real_of(a));
  if (name == "floor") return whole_of(std::floor(real_of(a)));
  if (name == "ceil") return whole_of(std::ceil(real_of(a)));
  if (name == "round") return whole_of(std::nearbyint(real_of(a)));
  return std::nullopt;
}

/// Empty if the result is no integer.
std::optional<c10::IValue> of_integers(std::string_view name, std::int64_t a, std::int64_t b) {
  std::int64_t result = 0;
  const auto checked = [&](bool fails) -> c10::IValue {
    if (fails) throw Error("the sizes ", a, " and ", b, " have no ", name);
    return result;
  };
  if (name == "add") return checked(__builtin_add_overflow(a, b, &result));
  if (name == "sub") return checked(__builtin_sub_overflow(a, b, &result));
  if (name == "mul") return checked(__builtin_mul_overflow(a, b, &result));
  if (name == "floordiv" || name == "mod") {
    checked(b == 0 || a == INT64_MIN);
    const std::int64_t below = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;  // Python rounds down.
    return name == "mod" ? (a % b) + (below * b) : (a / b) - below;
  }
  if (name == "pow" && b >= 0) return whole_of(std::pow(static_cast<double>(a), static_cast<double>(b)));
  if (name == "lshift" || name == "rshift") {
    checked(b < 0 || b > 62);
    return of_integers(name == "lshift" ? "mul" : "floordiv", a, INT64_C(1) << b);
  }
  if (name == "eq") return a == b;
  if (name == "ne") return a != b;
  if (name == "and") return a & b;
  if (name == "or") return a | b;
  return std::nullopt;
}

std::optional<c10::IValue> of_two(std::string_view name, const c10::IValue& left, const c10::IValue& right) {
  const double a = real_of(left);
  const double b = real_of(right);
  if (left.isBool() && right.isBool() && (name == "and" || name == "or")) {
    return name == "and" ? a != 0 && b != 0 : a != 0 || b != 0;
  }
  if (!left.isDouble() && !right.isDouble()) {
    if (auto whole = of_integers(name, left.toScalar().toLong(), right.toScalar().toLong())) return whole;
  }
  if (name == "add") return a + b;
  if (name == "sub") return a - b;
  if (name == "mul") return a * b;
  if (name == "truediv") return a / b;
  if (name == "floordiv") return std::floor(a / b);
  if (name == "mod") return a - (b * std::floor(a / b));
  if (name == "pow") return std::pow(a, b);
  if (name == "max") return a < b ? right : left;
  if (name == "min") return b < a ? right : left;
  if (name == "eq") return a == b;
  if (name == "ne") return a != b;
  if (name == "lt") return a < b;
  if (name == "le") return a <= b;
  if (name == "gt") return a > b;
  if (name == "ge") return a >= b;
  return std::nullopt;
}

}  // namespace

std::string arithmetic_name(std::string_view python_name) {
  static const std::set<std::string> known = {
      "abs",     "add", "and", "ceil", "eq",     "float", "floor",  "floordiv", "ge",  "gt",      "int",
      "integer", "ite", "le",  "log2", "lshift", "lt",    "max",    "min",      "mod", "mul",     "ne",
      "neg",     "not", "or",  "pos",  "pow",    "round", "rshift", "sqrt",     "sub", "truediv", "trunc"};
  std::string name = lower_case(std::string(python_name));
  for (const std::string_view prefix :
       {"_operator.", "builtins.", "math.", "torch.sym_", "torch._sym_", "python"}) {
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
  }
  if (name.ends_with('_')) name.pop_back();
  return known.contains(name) ? name : "";
}

c10::IValue calculate(std::string_view name, std::span<const c10::IValue> numbers) {
  std::optional<c10::IValue> result;
  if (name == "ite" && numbers.size() == 3) return real_of(numbers[0]) != 0 ? numbers[1] : numbers[2];
  if (!numbers.empty()) result = of_one(numbers.size() == 1 ? name : "pos", numbers[0]);
  for (std::size_t i = 1; result && i < numbers.size(); ++i) result = of_two(name, *result, numbers[i]);
  if (!result) throw Error("it is damaged: ", name, " is given ", numbers.size(), " numbers");
  return *result;
}

class Formula::Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  Formula whole() {
    if (rest_.size() > longest) fail();
    Formula formula = expression(0);
    if (!rest_.empty()) fail();
    return formula;
  }

 private:
  struct Infix {
    std::string_view sign;
    const char* name;
    int precedence;
  };
  // A sign comes before those that it starts with.
  static constexpr auto infixes = std::to_array<Infix>({{"or ", "or", 1},
                                                        {"and ", "and", 2},
                                                        {"<<", "lshift", 7},
                                                        {">>", "rshift", 7},
                                                        {"==", "eq", 4},
                                                        {"!=", "ne", 4},
                                                        {"<=", "le", 4},
                                                        {">=", "ge", 4},
                                                        {"<", "lt", 4},
                                                        {">", "gt", 4},
                                                        {"|", "or", 5},
                                                        {"&", "and", 6},
                                                        {"+", "add", 8},
                                                        {"-", "sub", 8},
                                                        {"**", "pow", 11},
                                                        {"*", "mul", 9},
                                                        {"//", "floordiv", 9},
                                                        {"/", "truediv", 9},
                                                        {"%", "mod", 9}});
  /// This also bounds the depth of the recursion.
  static constexpr std::size_t longest = 4000;

  [[noreturn]] void fail() const {
    throw Error("a formula cannot be read from ", std::quoted(printable(rest_.substr(0, 40))), " on");
  }

  bool take(std::string_view sign) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (!rest_.starts_with(sign)) return false;
    rest_.remove_prefix(sign.size());
    return true;
  }

  /// Up to and including the next `last`.
  std::string take_through(char last) {
    const std::size_t end = rest_.find(last);
    if (end == std::string_view::npos) fail();
    return std::string(std::exchange(rest_, rest_.substr(end + 1)).substr(0, end + 1));
  }

  std::string word() {
    const auto* end = std::ranges::find_if_not(rest_, [](char c) {
      return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
             c == '.';
    });
    return {std::exchange(rest_, {end, rest_.end()}).begin(), end};
  }

  static Formula call(std::string name, std::vector<Formula> operands, c10::IValue constant = {}) {
    Formula formula;
    formula.name_ = std::move(name);
    formula.operands_ = std::move(operands);
    formula.constant_ = std::move(constant);
    return formula;
  }

  Formula expression(int least) {
    Formula left = operand();
    while (true) {
      const std::string_view before = rest_;
      const auto* infix = std::ranges::find_if(infixes, [&](const Infix& one) { return take(one.sign); });
      if (infix == infixes.end()) return left;
      if (infix->precedence < least) {
        rest_ = before;
        return left;
      }
      Formula joined = call(infix->name, {});
      joined.operands_.push_back(std::move(left));
      joined.operands_.push_back(expression(infix->precedence + (infix->sign == "**" ? 0 : 1)));
      left = std::move(joined);
    }
  }

  Formula operand() {
    if (take("-")) return call("neg", {expression(10)});
    if (take("not ")) return call("not", {expression(3)});
    if (take("(")) {
      Formula inner = expression(0);
      if (!take(")")) fail();
      return inner;
    }
    std::string name = word();
    if (name.empty()) fail();
    if (const auto integer = parse_number<std::int64_t>(name)) return call("", {}, *integer);
    if (const auto real = parse_number<double>(name)) return call("", {}, *real);
    if (name == "True" || name == "False") return call("", {}, name == "True");
    if (name == "Symbol" && take("('")) {
      name = word();
      take_through(')');
    } else if (take("(")) {
      return arguments(arithmetic_name(name));
    }
    while (rest_.starts_with('[') || rest_.starts_with('.')) name += take_through(']');  // L['x'].size()[0]
    return call(name, {});
  }

  Formula arguments(const std::string& name) {
    if (name.empty()) fail();
    Formula formula = call(name, {expression(0)});
    while (take(",")) formula.operands_.push_back(expression(0));
    if (!take(")")) fail();
    return formula;
  }

  std::string_view rest_;
};

Formula Formula::parse(std::string_view text) {
  return Parser(text).whole();
}

c10::IValue Formula::value(const std::function<std::int64_t(const std::string&)>& variable) const {
  if (operands_.empty()) return name_.empty() ? constant_ : variable(name_);
  c10::SmallVector<c10::IValue, 2> numbers;
  for (const Formula& operand : operands_) numbers.push_back(operand.value(variable));
  return calculate(name_, numbers);
}

std::set<std::string> Formula::variables() const {
  std::set<std::string> names;
  if (operands_.empty() && !name_.empty()) names.insert(name_);
  for (const Formula& operand : operands_) names.merge(operand.variables());
  return names;
}

}  // namespace fulmen::detail
