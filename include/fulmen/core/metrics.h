#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <iomanip>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include <ATen/core/Tensor.h>

#include <fulmen/core/error.h>

namespace fulmen {

/// Values by name, in alphabetical order. Asking for an unknown name is an error that lists the known ones.
template <class T>
class Named {
 public:
  using Map = std::map<std::string, T, std::less<>>;
  using key_type = std::string;
  using mapped_type = T;

  Named() = default;
  /// Takes pairs of a name and a value.
  Named(std::initializer_list<typename Map::value_type> values) : values_(values) {}

  /// The value called `name`. `asker` starts the message of the error if there is none.
  const T& at(std::string_view name, std::string_view asker = {}) const {
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    std::string known;
    for (const auto& entry : values_) known += (known.empty() ? "" : ", ") + entry.first;
    const char* verb = std::is_arithmetic_v<T> ? "logged" : "collected";
    throw Error(asker, asker.empty() ? "" : ": ", "nothing ", verb, ' ', std::quoted(name), "; ", verb,
                " so far: ", known.empty() ? "nothing" : known);
  }

  T& operator[](const std::string& name) { return values_[name]; }
  /// These are as in a `std::map`.
  bool contains(std::string_view name) const { return values_.contains(name); }
  bool empty() const { return values_.empty(); }
  std::size_t size() const { return values_.size(); }
  auto begin() const { return values_.begin(); }
  auto end() const { return values_.end(); }

  bool operator==(const Named&) const = default;

 private:
  Map values_;
};

/// What was logged.
using Metrics = Named<double>;

/// What was collected, in dataset order and on the CPU.
using Outputs = Named<at::Tensor>;

/// How values are combined across batches and ranks. Means of logged values are weighted by batch size.
enum class Reduce : std::uint8_t {
  /// The mean of the values.
  mean,
  /// Their sum.
  sum,
  /// The least of them.
  min,
  /// The greatest of them.
  max,
};

/// A metric and the direction in which it improves: `minimize("val_loss")` or `maximize("val_acc")`.
class Monitor {
 public:
  /// A bare name does not compile, as it lacks the direction.
  template <std::convertible_to<std::string_view> Text>
  Monitor(const Text& /*unused*/) : Monitor({}, false) {
    static_assert(sizeof(Text) == 0,
                  "Write fulmen::minimize(name) or fulmen::maximize(name), not a bare name");
  }

  /// The metric.
  const std::string& name() const { return name_; }
  /// Whether a higher value is better.
  bool maximizes() const { return maximizes_; }

  /// Whether `score` beats `other` by more than `margin`. NaN beats nothing.
  bool better(double score, double other, double margin = 0) const;
  /// The score that every finite one beats.
  double worst() const;

 private:
  Monitor(std::string name, bool maximizes);
  friend Monitor minimize(std::string name);
  friend Monitor maximize(std::string name);

  std::string name_;
  bool maximizes_;
};

/// A metric for which lower is better.
Monitor minimize(std::string name);
/// A metric for which higher is better.
Monitor maximize(std::string name);

namespace detail {
Monitor required_monitor(const std::string& owner, const std::optional<Monitor>& monitor);
}

}  // namespace fulmen
