#pragma once

#include <cstddef>
#include <string_view>
#include <tuple>
#include <type_traits>

/// Lists a struct's members, so that it can be a batch, registered state or hyperparameters:
///
///     struct Transition {
///       torch::Tensor state, action, reward;
///       FULMEN_FIELDS(state, action, reward)
///     };
#define FULMEN_FIELDS(...)                                 \
  auto fulmen_fields() {                                   \
    return std::tie(__VA_ARGS__);                          \
  }                                                        \
  auto fulmen_fields() const {                             \
    return std::tie(__VA_ARGS__);                          \
  }                                                        \
  static constexpr std::string_view fulmen_field_names() { \
    return #__VA_ARGS__;                                   \
  }

namespace fulmen::detail {

template <class T>
concept HasFields = requires(T& value) { value.fulmen_fields(); };

template <class T>
concept TupleLike = requires { std::tuple_size<std::remove_const_t<T>>::value; };

template <class T>
concept OptionalLike = requires(T& value) {
  value.has_value();
  *value;
};

template <class T>
concept MapLike = requires { typename T::mapped_type; };

template <class T>
concept Sequence = !std::is_convertible_v<T, std::string_view> && !MapLike<T> && requires(T& items) {
  typename T::value_type;
  items.begin();
  items.size();
};

/// Calls `visit(name, member)` for each member that `FULMEN_FIELDS` lists.
template <HasFields T, class Visit>
void for_each_field(T& object, const Visit& visit) {
  std::string_view names = T::fulmen_field_names();
  const auto next_name = [&names] {
    names.remove_prefix(names.find_first_not_of(", "));
    const std::string_view name = names.substr(0, names.find_first_of(", "));
    names.remove_prefix(name.size());
    return name;
  };
  std::apply([&](auto&... members) { (visit(next_name(), members), ...); }, object.fulmen_fields());
}

}  // namespace fulmen::detail
