#include "train/optim/custom_state.h"

#include <algorithm>
#include <sstream>

#include <torch/optim.h>
#include <torch/serialize/archive.h>

#include <fulmen/core/state.h>

#include "base/core/binary.h"
#include "base/core/text.h"
#include "train/optim/parameters.h"

// An archive is a TorchScript module, and loading one can run code. So a checkpoint holds only its data,
// and the archives that are loaded here were all built here.
namespace fulmen::detail {
namespace {

namespace optim = torch::optim;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

InputArchive reopen(OutputArchive& written, std::optional<at::Device> device) {
  std::stringstream bytes;
  written.save_to(bytes);
  InputArchive archive;
  archive.load_from(bytes, device);
  return archive;
}

Value to_data(const c10::IValue& item) {
  if (item.isNone()) return {};
  if (item.isBool()) return item.toBool();
  if (item.isInt()) return item.toInt();
  if (item.isDouble()) return item.toDouble();
  if (item.isString()) return item.toStringRef();
  if (item.isTensor()) return item.toTensor();
  if (!item.isList() && !item.isTuple()) throw Error("cannot save an optimizer's ", item.tagKind());
  Value::List items;
  for (const c10::IValue& part :
       item.isList() ? item.toListRef() : item.toTupleRef().elements().asArrayRef()) {
    items.push_back(to_data(part));
  }
  return item.isList() ? Value(items) : Value(Value::Tuple{items});
}

Value to_data(InputArchive& archive) {
  Value::Dict entries;
  for (const std::string& key : archive.keys()) {
    if (key == "training") continue;
    InputArchive nested;
    c10::IValue item;
    archive.read(key, item);
    entries.emplace_back(key, archive.try_read(key, nested) ? to_data(nested) : to_data(item));
  }
  return entries;
}

c10::IValue to_item(const Value& value) {
  if (value.is_none()) return {};
  if (value.is<bool>()) return value.as_bool();
  if (value.is<std::int64_t>()) return value.as_int();
  if (value.is<double>()) return value.as_double();
  if (value.is<std::string>()) return value.as_string();
  if (value.is<at::Tensor>()) return value.as_tensor();
  std::vector<c10::IValue> items;
  for (const Value& part : value.as_list()) items.push_back(to_item(part));
  if (value.is<Value::Tuple>()) return c10::ivalue::Tuple::create(items);
  c10::impl::GenericList list(items.empty() ? c10::TensorType::get()
                                            : c10::unshapedType(items.front().type()));
  for (const c10::IValue& item : items) list.push_back(item);
  return list;
}

void fill(OutputArchive& archive, const Value& data) {
  for (const auto& [name, value] : data.as_dict()) {
    const std::string& key = name.as_string();
    // Keys become part of TorchScript source.
    const auto plain = [](unsigned char c) {
      return std::isalnum(c) != 0 || c == '_' || c == '/' || c == '-' || c == ' ';
    };
    if (!std::ranges::all_of(key, plain)) {
      throw Error("its key ", name, " may hold letters, digits, spaces and _/- only");
    }
    if (value.is<Value::Dict>()) {
      OutputArchive nested(archive.compilation_unit());
      fill(nested, value);
      archive.write(key, nested);
    } else if (value.is<at::Tensor>()) {
      archive.write(key, value.as_tensor(), /*is_buffer=*/true);
    } else {
      archive.write(key, to_item(value));
    }
  }
}

}  // namespace

Value save_custom_state(const optim::Optimizer& optimizer, bool covered) {
  if (is_element_wise(optimizer) || typeid(optimizer) == typeid(optim::LBFGS)) return {};
  if (const auto* stateful = dynamic_cast<const Stateful*>(&optimizer)) {
    return Value::Dict{{"registered", stateful->save_state()}};
  }
  OutputArchive written(std::make_shared<torch::jit::CompilationUnit>());
  optimizer.save(written);
  InputArchive archive = reopen(written, at::kCPU);
  Value data = to_data(archive);
  if (!data.as_dict().empty()) return Value::Dict{{"archive", std::move(data)}};
  if (!covered && !optimizer.state().empty()) {
    throw Error(class_name(typeid(optimizer)),
                " has state that no checkpoint would hold; override its save and load, "
                "or derive it from fulmen::Stateful as well");
  }
  return {};
}

void load_custom_state(optim::Optimizer& optimizer, const Value& saved) {
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  const at::Device device = parameters.empty() ? at::kCPU : parameters.front().device();
  auto* stateful = dynamic_cast<Stateful*>(&optimizer);
  if (saved.find("registered") != nullptr && stateful != nullptr) {
    Value registered = saved.at("registered");
    registered.for_each_tensor([&](at::Tensor& tensor) {
      if (is_fractional(tensor)) tensor = tensor.to(device);
    });
    stateful->load_state(registered);
    return;
  }
  OutputArchive written(std::make_shared<torch::jit::CompilationUnit>());
  fill(written, saved.at("archive"));
  InputArchive archive = reopen(written, device);
  optimizer.load(archive);
}

}  // namespace fulmen::detail
