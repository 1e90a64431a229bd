#pragma once

#include <chrono>
#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string_view>

#include <fulmen/core/error.h>

namespace fulmen {

/// A whole number. Unlike `int64_t`, it does not compile when given 0.25.
class Count {
 public:
  /// Takes any whole number, but no bool and no fraction.
  template <std::integral Integer>
    requires(!std::same_as<Integer, bool>)
  constexpr Count(Integer value) : value_(static_cast<std::int64_t>(value)) {}

  constexpr operator std::int64_t() const { return value_; }

 private:
  std::int64_t value_;
};

/// A part of a loader: `batches(100)` or `fraction(0.25)`.
class BatchAmount {
 public:
  /// A bare number does not compile, as 1 and 1.0 would mean different things.
  template <class Number>
    requires std::is_arithmetic_v<Number>
  BatchAmount(Number /*unused*/) : BatchAmount(std::nullopt, 0) {
    static_assert(sizeof(Number) == 0,
                  "Write fulmen::fraction(0.1) or fulmen::batches(100), not a bare number");
  }

  /// The number given to `batches`, if this came from there.
  constexpr std::optional<std::int64_t> count() const { return count_; }
  /// The number given to `fraction`, if this came from there.
  constexpr std::optional<double> share() const { return count_ ? std::nullopt : std::optional(share_); }

  bool operator==(const BatchAmount&) const = default;

 private:
  constexpr BatchAmount(std::optional<std::int64_t> count, double share) : count_(count), share_(share) {}
  friend constexpr BatchAmount batches(Count count);
  friend constexpr BatchAmount fraction(double share);

  std::optional<std::int64_t> count_;
  double share_;
};

/// That many batches.
constexpr BatchAmount batches(Count count) {
  return {count, 0};
}

/// That share of a loader's batches.
constexpr BatchAmount fraction(double share) {
  return {std::nullopt, share};
}

std::ostream& operator<<(std::ostream& out, const BatchAmount& amount);

/// How often something happens: `batches(100)`, `fraction(0.25)`, or a time such as
/// `std::chrono::minutes(10)`.
class BatchInterval : public BatchAmount {
 public:
  /// Batches, a fraction of an epoch, or a time.
  constexpr BatchInterval(BatchAmount amount) : BatchAmount(amount) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  BatchInterval(Number bare) : BatchAmount(bare) {}
  template <class Rep, class Period>
  constexpr BatchInterval(std::chrono::duration<Rep, Period> time) : BatchAmount(fraction(1)), time_(time) {}

  /// The time, if this came from one. As an amount, it then is `fraction(1)`.
  constexpr std::optional<std::chrono::duration<double>> time() const { return time_; }

  friend bool operator==(const BatchInterval&, const BatchInterval&) = default;
  friend bool operator==(const BatchInterval& interval, const BatchAmount& amount) {
    return interval == BatchInterval(amount);
  }

 private:
  std::optional<std::chrono::duration<double>> time_;
};

namespace detail {

/// Checks the fields of one options struct, with errors in one form.
class OptionCheck {
 public:
  explicit OptionCheck(std::string_view owner) : owner_(owner) {}

  template <class T>
  void that(bool holds, std::string_view field, const T& value, std::string_view expected) const {
    if (!holds) throw Error(concat(owner_, ": ", field, " is ", value, "; it must be ", expected));
  }

  template <class Bound>
  void at_least(Bound least, std::string_view field,
                std::type_identity_t<std::optional<double>> value) const {
    if (value) that(*value >= least, field, *value, concat("at least ", least));
  }

  void above_zero(std::string_view field, std::optional<double> value) const {
    if (value) that(*value > 0, field, *value, "above 0");
  }

  void within_unit(std::string_view field, double value) const {
    that(value >= 0 && value <= 1, field, value, "from 0 to 1");
  }

 private:
  std::string_view owner_;
};

}  // namespace detail
}  // namespace fulmen
