#include "base/formats/json.h"

#include <iomanip>

#include "base/core/text.h"
#include "base/formats/limits.h"

namespace fulmen::detail {
namespace {

using Json = nlohmann::json;

class PathTracker final : public Json::json_sax_t {
 public:
  explicit PathTracker(const JsonVisitor& visit) : visit_(visit) {}

  bool null() override { return emit(nullptr); }
  bool boolean(bool value) override { return emit(value); }
  bool number_integer(std::int64_t value) override { return emit(value); }
  bool number_unsigned(std::uint64_t value) override { return emit(value); }
  bool number_float(double value, const std::string& /*text*/) override { return emit(value); }
  bool string(std::string& value) override { return emit(std::move(value)); }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return enter(object_); }
  bool start_array(std::size_t /*size*/) override { return enter(array_); }
  bool end_object() override { return end_array(); }

  bool end_array() override {
    path_.pop_back();
    return true;
  }

  bool key(std::string& name) override {
    path_.back() = name;
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view fault = error.what();
    throw Error("it is damaged: its JSON fails at byte ", position, ':',
                printable(fault.substr(fault.find(':') + 1, 160)));
  }

 private:
  bool emit(const Json& value) {
    visit_(path_, value);
    return true;
  }

  bool enter(const Json& container) {
    if (path_.size() >= limits::nesting) limits::too_deep();
    visit_(path_, container);
    path_.emplace_back();
    return true;
  }

  const JsonVisitor& visit_;
  const Json object_ = Json::object();
  const Json array_ = Json::array();
  JsonPath path_;
};

}  // namespace

void visit_json(std::string text, const JsonVisitor& visit) {
  // The parser would take a zero byte for the end.
  if (text.find('\0') != std::string::npos) throw Error("it is damaged: its JSON has a zero byte");
  // Its errors spell out each line break since the last token, which for a file of them takes gigabytes.
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); i += text[i] == '\\' ? 2 : 1) {
    quoted = quoted != (text[i] == '"');
    if (!quoted && (text[i] == '\n' || text[i] == '\r' || text[i] == '\t')) text[i] = ' ';
  }
  PathTracker tracker(visit);
  Json::sax_parse(text, &tracker);
}

Json parse_json(std::string_view text) {
  visit_json(std::string(text), [](const JsonPath&, const Json&) {});
  return Json::parse(text);
}

nlohmann::ordered_json to_json(const Value& value) {
  using Ordered = nlohmann::ordered_json;
  if (value.is_none()) return nullptr;
  if (value.is<bool>()) return value.as_bool();
  if (value.is<std::int64_t>()) return value.as_int();
  if (value.is<std::string>()) return value.as_string();
  if (value.is<double>()) return value.as_double();
  if (value.is<at::Tensor>()) {
    const bool is_number = value.as_tensor().numel() == 1 && !value.as_tensor().is_complex();
    return is_number ? Ordered(value.as_double()) : Ordered(concat(value));
  }
  if (value.is<Value::Dict>()) {
    Ordered object = Ordered::object();
    for (const auto& [key, item] : value.as_dict()) object[plain_text(key)] = to_json(item);
    return object;
  }
  Ordered array = Ordered::array();
  for (const Value& item : value.as_list()) array.push_back(to_json(item));
  return array;
}

Value from_json(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<std::int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array()) {
    Value::List items;
    for (const Json& item : json) items.push_back(from_json(item));
    return items;
  }
  if (!json.is_object()) return {};
  Value::Dict entries;
  for (const auto& [key, item] : json.items()) entries.emplace_back(key, from_json(item));
  return entries;
}

std::string dump_json(const nlohmann::ordered_json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string json_text(const std::string& text) {
  if (!is_utf8(text)) throw Error("the name ", std::quoted(printable(text)), " is not UTF-8; rename it");
  return Json(text).dump();
}

}  // namespace fulmen::detail
