#include <algorithm>
#include <cmath>
#include <iomanip>
#include <ostream>

#include <fulmen/core/error.h>
#include <fulmen/core/value.h>

#include "base/core/binary.h"
#include "base/core/text.h"

namespace fulmen {
namespace {

bool is_single_number(const Value& value) {
  return value.is<at::Tensor>() && value.as_tensor().numel() == 1;
}

bool same_tensor(const at::Tensor& a, const at::Tensor& b) {
  if (a.scalar_type() != b.scalar_type() || a.sizes() != b.sizes()) return false;
  if (detail::is_packed(a.scalar_type())) {  // These have no `equal`.
    const at::ScalarType plain = a.element_size() == 1 ? at::kByte : at::kShort;
    return a.view(plain).equal(b.view(plain));
  }
  return a.equal(b) || a.eq(b).logical_or(a.isnan().logical_and(b.isnan())).all().item<bool>();
}

}  // namespace

Value::Value(double number) : data_(number) {}
Value::Value(const char* text) : data_(std::string(text)) {}
Value::Value(std::string text) : data_(std::move(text)) {}
Value::Value(List items) : data_(std::move(items)) {}
Value::Value(Tuple tuple) : data_(std::move(tuple)) {}
Value::Value(Dict entries) : data_(std::move(entries)) {}

Value::Value(at::Tensor tensor) {
  if (tensor.defined()) data_ = std::move(tensor);
}

template <class T>
const T& Value::expect(std::string_view kind) const {
  if (const T* held = std::get_if<T>(&data_)) return *held;
  constexpr std::size_t longest = 60;
  const std::string found = detail::concat(*this);
  throw Error("expected ", kind, ", found ", found.substr(0, longest), found.size() > longest ? "..." : "");
}

bool Value::as_bool() const {
  return expect<bool>("a bool");
}

std::int64_t Value::as_int() const {
  return is_single_number(*this) ? as_tensor().item<std::int64_t>() : expect<std::int64_t>("an integer");
}

double Value::as_double() const {
  if (is<std::int64_t>()) return static_cast<double>(as_int());
  return is_single_number(*this) ? as_tensor().item<double>() : expect<double>("a number");
}

const std::string& Value::as_string() const {
  return expect<std::string>("text");
}

const at::Tensor& Value::as_tensor() const {
  return expect<at::Tensor>("a tensor");
}

const Value::List& Value::as_list() const {
  return is<Tuple>() ? std::get<Tuple>(data_).items : expect<List>("a list");
}

const Value::Dict& Value::as_dict() const {
  return expect<Dict>("a dictionary");
}

const Value* Value::find(std::string_view key) const {
  if (!is<Dict>()) return nullptr;
  for (const auto& [name, value] : as_dict()) {
    if (name.is<std::string>() && name.as_string() == key) return &value;
  }
  return nullptr;
}

const Value& Value::at(std::string_view key) const {
  if (const Value* value = find(key)) return *value;
  List keys;
  for (const auto& entry : as_dict()) keys.push_back(entry.first);
  throw Error("there is no entry ", std::quoted(key), "; the entries are: ", detail::join(keys));
}

Value& Value::operator[](std::string_view key) {
  if (is_none()) data_ = Dict();
  as_dict();
  if (const Value* value = find(key)) return const_cast<Value&>(*value);
  return std::get<Dict>(data_).emplace_back(std::string(key), Value()).second;
}

void Value::for_each_tensor(const std::function<void(at::Tensor&)>& visit) {
  if (auto* tensor = std::get_if<at::Tensor>(&data_)) {
    visit(*tensor);
  } else if (auto* entries = std::get_if<Dict>(&data_)) {
    for (auto& entry : *entries) entry.second.for_each_tensor(visit);
  } else if (is<List>() || is<Tuple>()) {
    for (Value& item : const_cast<List&>(as_list())) item.for_each_tensor(visit);
  }
}

bool Value::operator==(const Value& other) const {
  if (data_.index() != other.data_.index()) return false;
  if (is<bool>()) return as_bool() == other.as_bool();
  if (is<std::int64_t>()) return as_int() == other.as_int();
  if (is<double>()) {
    return as_double() == other.as_double() || (std::isnan(as_double()) && std::isnan(other.as_double()));
  }
  if (is<std::string>()) return as_string() == other.as_string();
  if (is<at::Tensor>()) return same_tensor(as_tensor(), other.as_tensor());
  if (is<Dict>()) return as_dict() == other.as_dict();
  return is_none() || as_list() == other.as_list();
}

std::ostream& operator<<(std::ostream& out, const Value& value) {
  if (value.is_none()) return out << "None";
  if (value.is<bool>()) return out << (value.as_bool() ? "True" : "False");
  if (value.is<std::int64_t>()) return out << value.as_int();
  if (value.is<double>()) return out << detail::number_text(value.as_double());
  if (value.is<std::string>()) return out << std::quoted(value.as_string());
  if (value.is<at::Tensor>()) return out << detail::tensor_text(value.as_tensor());
  if (value.is<Value::Dict>()) {
    out << '{';
    const char* separator = "";
    for (const auto& [key, item] : value.as_dict()) {
      out << std::exchange(separator, ", ") << key << ": " << item;
    }
    return out << '}';
  }
  const bool tuple = value.is<Value::Tuple>();
  const Value::List& items = value.as_list();
  return out << (tuple ? '(' : '[') << detail::join(items, items.size()) << (tuple ? ')' : ']');
}

}  // namespace fulmen
