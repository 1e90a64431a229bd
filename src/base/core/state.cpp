#include <algorithm>
#include <iomanip>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>

#include <fulmen/core/state.h>

#include "base/core/messages.h"
#include "base/core/text.h"

namespace fulmen {

void detail::assign_tensor(const Value& value, at::Tensor& tensor) {
  if (value.is_none()) {
    tensor.reset();
    return;
  }
  const at::Tensor& saved = value.as_tensor();
  const at::NoGradGuard no_grad;
  const at::Tensor copy =
      tensor.defined() ? saved.to(tensor.device(), saved.scalar_type(), false, true) : saved.clone();
  if (tensor.defined() && tensor.is_leaf() && tensor.requires_grad()) {
    tensor.set_data(copy);  // An optimizer may hold this very tensor.
  } else {
    tensor = copy;
  }
}

void detail::assign_generator(const Value& value, at::Generator& generator) {
  if (value.is_none()) return;
  if (!generator.defined()) generator = at::detail::createCPUGenerator();
  generator.set_state(value.as_tensor());
}

const Value::List& detail::list_of_size(const Value& value, std::size_t size) {
  const Value::List& items = value.as_list();
  if (items.size() != size) throw Error("expected ", size, " items, found ", items.size());
  return items;
}

Value Stateful::save_state() const {
  return save_entries(false);
}

void Stateful::load_state(const Value& state) {
  load_entries(state, false);
}

std::string Stateful::state_key() const {
  return detail::class_name(typeid(*this));
}

void Stateful::add_state(Entry entry) {
  if (std::ranges::count(entries_, entry.name, &Entry::name) > 0) {
    throw Error("register_state: ", std::quoted(entry.name),
                " is registered already; register each member once, in the constructor");
  }
  entries_.push_back(std::move(entry));
}

Value Stateful::save_entries(bool per_rank) const {
  Value::Dict state;
  for (const Entry& entry : entries_) {
    if (entry.per_rank == per_rank) state.emplace_back(entry.name, entry.save());
  }
  return state;
}

void Stateful::load_entries(const Value& state, bool per_rank) {
  for (const Entry& entry : entries_) {
    const Value* saved = state.find(entry.name);
    if (entry.per_rank != per_rank) continue;
    if (saved == nullptr) {
      rank_zero_warn(detail::concat(state_key(), ": the checkpoint has nothing for ", std::quoted(entry.name),
                                    ", which keeps its present value"));
      continue;
    }
    try {
      entry.load(*saved);
    } catch (const std::exception&) {
      throw Error(state_key(), ": cannot restore ", std::quoted(entry.name), ": ",
                  detail::describe(std::current_exception()));
    }
  }
}

}  // namespace fulmen
