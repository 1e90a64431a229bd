#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <fulmen/core/convert.h>
#include <fulmen/core/metrics.h>
#include <fulmen/devices/accelerator.h>

// Ties an option's name to a member. A config's scalars stay text until the member's type says what they are.
namespace fulmen::detail {

struct Binding {
  std::string name;
  std::function<Value()> get = {};
  std::function<void(const Value&)> set = {};
  /// Whether a dotted name can change a part of what those two hold.
  bool has_parts = false;
  /// For a struct, in place of all that.
  std::vector<Binding> members = {};
};

/// An option that takes one name, or a list of them.
struct NameList {
  std::vector<std::string> names;
  bool operator==(const NameList&) const = default;
};

NameList parse_names(const Value& given);
bool parse_bool(const Value& given);
std::int64_t parse_integer(const Value& given, std::int64_t least, std::int64_t most);
double parse_real(const Value& given);
std::string parse_text(const Value& given);
std::filesystem::path parse_path(const Value& given);
std::size_t parse_choice(const Value& given, const std::vector<std::string>& names);
std::chrono::duration<double> parse_duration(const Value& given);
BatchAmount parse_amount(const Value& given);
BatchInterval parse_interval(const Value& given);
Value show_interval(const BatchInterval& interval);
Monitor parse_monitor(const Value& given);
Devices parse_devices(const Value& given);
/// The items of a list, which on the command line is still text such as "[1, 2]".
Value::List parse_list(const Value& given);
Value::Dict parse_map(const Value& given);
bool is_null(const Value& given);
/// Sets the members that `given` mentions. `path` starts each error.
void apply_options(const std::vector<Binding>& members, const Value& given, const std::string& path);

/// An enum goes by name if `option_names(value)` is found beside it and lists them, and by number otherwise.
template <class T>
concept NamedEnum = std::is_enum_v<T> && requires(T value) { option_names(value); };

template <class T>
Binding bind_option(std::string name, T& member);

template <class T>
T parse(const Value& given) {
  if constexpr (std::same_as<T, bool>) {
    return parse_bool(given);
  } else if constexpr (std::integral<T>) {
    return static_cast<T>(parse_integer(
        given, std::numeric_limits<T>::min(),
        static_cast<std::int64_t>(std::min<std::uint64_t>(std::numeric_limits<T>::max(), INT64_MAX))));
  } else if constexpr (NamedEnum<T>) {
    return static_cast<T>(parse_choice(given, option_names(T{})));
  } else if constexpr (Integer<T>) {
    return static_cast<T>(parse<std::int64_t>(given));
  } else if constexpr (std::floating_point<T>) {
    return static_cast<T>(parse_real(given));
  } else if constexpr (std::same_as<T, std::filesystem::path>) {
    return parse_path(given);
  } else if constexpr (std::same_as<T, std::string> || std::same_as<T, AcceleratorChoice>) {
    return parse_text(given);
  } else if constexpr (std::same_as<T, NameList>) {
    return parse_names(given);
  } else if constexpr (Duration<T>) {
    return std::chrono::duration_cast<T>(parse_duration(given));
  } else if constexpr (std::same_as<T, BatchAmount>) {
    return parse_amount(given);
  } else if constexpr (std::same_as<T, BatchInterval>) {
    return parse_interval(given);
  } else if constexpr (std::same_as<T, Monitor>) {
    return parse_monitor(given);
  } else if constexpr (std::same_as<T, Devices>) {
    return parse_devices(given);
  } else if constexpr (OptionalLike<T>) {
    return is_null(given) ? T() : T(parse<typename T::value_type>(given));
  } else if constexpr (HasFields<T>) {
    T object{};
    apply_options(detail::bind_option("", object).members, parse_map(given), "");
    return object;
  } else if constexpr (MapLike<T>) {
    T map;
    for (const auto& [key, item] : parse_map(given)) {
      map.insert_or_assign(parse<typename T::key_type>(key), parse<typename T::mapped_type>(item));
    }
    return map;
  } else if constexpr (TupleLike<T>) {
    const Value items = parse_list(given);
    auto item = list_of_size(items, std::tuple_size_v<T>).begin();
    T tuple{};
    std::apply([&]<class... Parts>(Parts&... parts) { ((parts = parse<Parts>(*item++)), ...); }, tuple);
    return tuple;
  } else {
    T items;
    for (const Value& item : parse_list(given)) {
      items.insert(items.end(), parse<typename T::value_type>(item));
    }
    return items;
  }
}

Value show_members(const std::vector<Binding>& members);

/// What `parse` reads back as `member`.
template <class T>
Value show(const T& member) {
  if constexpr (NamedEnum<T>) {
    return std::string(option_names(member).at(static_cast<std::size_t>(member)));
  } else if constexpr (std::same_as<T, NameList>) {
    return member.names.size() == 1 ? Value(member.names.front()) : to_value(member.names);
  } else if constexpr (Duration<T>) {
    return std::chrono::duration<double>(member).count();
  } else if constexpr (std::same_as<T, BatchAmount>) {
    return member.count() ? to_value(member.count()) : to_value(member.share());
  } else if constexpr (std::same_as<T, BatchInterval>) {
    return show_interval(member);
  } else if constexpr (std::same_as<T, Monitor>) {
    return concat(member.maximizes() ? "maximize(" : "minimize(", member.name(), ')');
  } else if constexpr (std::same_as<T, Devices>) {
    return member.indices().empty() ? to_value(member.count()) : to_value(member.indices());
  } else if constexpr (std::same_as<T, AcceleratorChoice>) {
    return member.name();
  } else if constexpr (OptionalLike<T>) {
    return member ? show(*member) : Value();
  } else if constexpr (HasFields<T>) {
    T copy = member;
    return show_members(detail::bind_option("", copy).members);
  } else if constexpr (MapLike<T>) {
    Value::Dict entries;
    for (const auto& [key, item] : member) entries.emplace_back(show(key), show(item));
    return entries;
  } else if constexpr (TupleLike<T>) {
    return std::apply([](const auto&... items) { return Value::Tuple{{show(items)...}}; }, member);
  } else if constexpr (Sequence<T> && !std::same_as<T, std::filesystem::path>) {
    Value::List items;
    for (const typename T::value_type& item : member) items.push_back(show(item));
    return items;
  } else {
    return to_value(member);
  }
}

template <class T>
Binding bind_option(std::string name, T& member) {
  Binding binding{.name = std::move(name)};
  if constexpr (HasFields<T>) {
    for_each_field(member, [&](auto field, auto& inner) {
      binding.members.push_back(detail::bind_option(std::string(field), inner));
    });
  } else {
    binding.get = [&member] { return show(member); };
    binding.set = [&member](const Value& given) { member = parse<T>(given); };
    binding.has_parts = MapLike<T> || OptionalLike<T>;
  }
  return binding;
}

}  // namespace fulmen::detail
