#pragma once

#include <chrono>
#include <filesystem>
#include <sstream>
#include <string>
#include <utility>

#include <ATen/core/Generator.h>

#include <fulmen/core/error.h>
#include <fulmen/core/fields.h>
#include <fulmen/core/options.h>
#include <fulmen/core/value.h>

namespace fulmen {

namespace detail {

template <class T>
concept RandomEngine = requires(T& engine, std::iostream& stream) {
  engine.discard(1);
  stream >> engine;
};

template <class T>
concept Duration = std::same_as<T, std::chrono::duration<typename T::rep, typename T::period>>;

template <class T>
concept Integer = std::integral<T> || std::is_enum_v<T> || std::same_as<T, Count>;

void assign_tensor(const Value& value, at::Tensor& tensor);
void assign_generator(const Value& value, at::Generator& generator);
const Value::List& list_of_size(const Value& value, std::size_t size);

}  // namespace detail

/// Converts numbers, enums, text, paths, durations, tensors, `at::Generator`, the standard random engines,
/// structs with `FULMEN_FIELDS`, and optionals, sequences, tuples and maps of all these.
template <class T>
Value to_value(const T& object) {
  if constexpr (std::same_as<T, std::filesystem::path>) {
    return object.string();
  } else if constexpr (std::is_enum_v<T> || std::same_as<T, Count>) {
    return static_cast<std::int64_t>(object);
  } else if constexpr (std::is_convertible_v<T, Value>) {
    return object;
  } else if constexpr (detail::Duration<T>) {
    return object.count();
  } else if constexpr (std::same_as<T, at::Generator>) {
    return object.defined() ? object.get_state() : at::Tensor();
  } else if constexpr (detail::RandomEngine<T>) {
    return detail::concat(object);
  } else if constexpr (detail::HasFields<T>) {
    Value fields = Value::Dict();
    detail::for_each_field(object, [&](auto name, const auto& member) { fields[name] = to_value(member); });
    return fields;
  } else if constexpr (detail::OptionalLike<T>) {
    return object ? to_value(*object) : Value();
  } else if constexpr (detail::MapLike<T>) {
    Value::Dict entries;
    for (const auto& [key, item] : object) entries.emplace_back(to_value(key), to_value(item));
    return entries;
  } else if constexpr (detail::Sequence<T>) {
    Value::List items;
    for (const typename T::value_type& item : object) items.push_back(to_value(item));
    return items;
  } else {
    static_assert(detail::TupleLike<T>, "Fulmen cannot save this type; list its members with FULMEN_FIELDS");
    return std::apply([](const auto&... items) { return Value::Tuple{{to_value(items)...}}; }, object);
  }
}

/// The reverse of `to_value`. Members that `value` does not mention keep what they hold.
template <class T>
void from_value(const Value& value, T& object) {
  if constexpr (std::same_as<T, Value>) {
    object = value;
  } else if constexpr (std::same_as<T, bool>) {
    object = value.as_bool();
  } else if constexpr (detail::Integer<T>) {
    object = static_cast<T>(value.as_int());
  } else if constexpr (std::floating_point<T>) {
    object = static_cast<T>(value.as_double());
  } else if constexpr (std::same_as<T, std::string> || std::same_as<T, std::filesystem::path>) {
    object = value.as_string();
  } else if constexpr (std::same_as<T, at::Tensor>) {
    detail::assign_tensor(value, object);
  } else if constexpr (std::same_as<T, at::Generator>) {
    detail::assign_generator(value, object);
  } else if constexpr (detail::Duration<T>) {
    typename T::rep ticks{};
    from_value(value, ticks);
    object = T(ticks);
  } else if constexpr (detail::RandomEngine<T>) {
    std::istringstream text(value.as_string());
    text.imbue(std::locale::classic());
    if (!(text >> object)) throw Error("expected the state of a random engine, found other text");
  } else if constexpr (detail::HasFields<T>) {
    value.as_dict();
    detail::for_each_field(object, [&](auto name, auto& member) {
      if (const Value* saved = value.find(name)) from_value(*saved, member);
    });
  } else if constexpr (detail::OptionalLike<T>) {
    if (value.is_none()) {
      object.reset();
    } else if constexpr (std::same_as<typename T::value_type, Count>) {
      object = value.as_int();
    } else {
      from_value(value, object ? *object : object.emplace());
    }
  } else if constexpr (detail::MapLike<T>) {
    object = T();
    for (const auto& [saved_key, saved] : value.as_dict()) {
      typename T::key_type key{};
      from_value(saved_key, key);
      from_value(saved, object[key]);
    }
  } else if constexpr (detail::TupleLike<T>) {
    auto saved = detail::list_of_size(value, std::tuple_size_v<T>).begin();
    std::apply([&](auto&... items) { (from_value(*saved++, items), ...); }, object);
  } else if constexpr (std::same_as<T, std::vector<bool>>) {
    object.clear();
    for (const Value& saved : value.as_list()) object.push_back(saved.as_bool());
  } else if constexpr (requires { object.resize(0); }) {
    object.resize(value.as_list().size());
    auto saved = value.as_list().begin();
    for (auto& item : object) from_value(*saved++, item);
  } else {
    object.clear();
    for (const Value& saved : value.as_list()) {
      typename T::value_type item{};
      from_value(saved, item);
      object.insert(object.end(), std::move(item));
    }
  }
}

/// A `T` with the contents of `value`.
template <class T>
T from_value(const Value& value) {
  T object{};
  from_value(value, object);
  return object;
}

}  // namespace fulmen
