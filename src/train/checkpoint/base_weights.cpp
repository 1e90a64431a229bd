#include "train/checkpoint/base_weights.h"

#include <iomanip>

#include <fulmen/core/messages.h>

#include "base/core/binary.h"
#include "base/core/text.h"
#include "base/formats/tensors.h"

namespace fulmen::detail {
namespace {

/// Reads each tensor once.
class Checksums {
 public:
  const std::string& of(const at::Tensor& tensor) {
    const auto [entry, is_new] = known_.try_emplace(tensor.unsafeGetTensorImpl());
    if (is_new) {
      const std::uint32_t crc = crc32(bytes_of(plain_tensor(tensor).cpu().contiguous()));
      entry->second =
          concat(tensor_text(tensor), " with CRC-32 ", std::hex, std::setw(8), std::setfill('0'), crc);
    }
    return entry->second;
  }

 private:
  std::map<const void*, std::string> known_;
};

/// Returns the record of what it took out of `contents`.
Value::Dict take_out(Value& contents, const std::map<std::string, std::string>& unwanted,
                     Checksums& checksums) {
  Value::Dict kept;
  Value::Dict record;
  for (auto [key, item] : contents.as_dict()) {
    const auto base = key.is<std::string>() ? unwanted.find(key.as_string()) : unwanted.end();
    if (base != unwanted.end() && item.is<at::Tensor>() && checksums.of(item.as_tensor()) == base->second) {
      record.emplace_back(key, base->second);
      continue;
    }
    if (key.is<std::string>() && item.is<Value::Dict>()) {
      if (Value::Dict inner = take_out(item, unwanted, checksums); !inner.empty())
        record.emplace_back(key, inner);
    }
    kept.emplace_back(std::move(key), std::move(item));
  }
  contents = std::move(kept);
  return record;
}

class GapFiller {
 public:
  explicit GapFiller(const StateDict& weights) : weights_(weights) {}

  /// Loading a `state_dict` only reads it. Whoever gets another part may keep its tensors.
  void fill(Value& contents, const Value& left_out, bool copies) {
    for (const auto& [key, item] : left_out.as_dict()) {
      const std::string& name = key.as_string();
      if (item.is<Value::Dict>()) {
        if (contents.find(name) != nullptr) fill(contents[name], item, name != "state_dict");
      } else if (const at::Tensor* own = weights_.find(name);
                 own != nullptr && checksums_.of(*own) == item.as_string()) {
        contents[name] = copies ? copy_of(*own) : *own;
      } else if (differing_.insert(name).second && example_.empty()) {
        example_ = concat(printable(name), " was ", printable(item.as_string()), ", and is ",
                          own != nullptr ? checksums_.of(*own) : "missing");
      }
    }
  }

  std::string faults() const {
    if (differing_.empty()) return {};
    return concat("it leaves out frozen weights, and ", differing_.size(),
                  " of them differ in the model: ", example_);
  }

 private:
  const at::Tensor& copy_of(const at::Tensor& weight) {
    at::Tensor& copy = copies_[weight.unsafeGetTensorImpl()];
    if (!copy.defined()) copy = weight.detach().to(at::kCPU, weight.scalar_type(), false, /*copy=*/true);
    return copy;
  }

  const StateDict& weights_;
  Checksums checksums_;
  std::map<const void*, at::Tensor> copies_;
  std::set<std::string> differing_;
  std::string example_;
};

}  // namespace

BaseWeights::BaseWeights(const torch::nn::Module& model) {
  Checksums checksums;
  for (const auto& parameter : model.named_parameters())
    checksums_[parameter.key()] = checksums.of(*parameter);
}

void BaseWeights::leave_out(Checkpoint& checkpoint, const torch::nn::Module& model) {
  std::map<std::string, std::string> frozen;
  std::vector<std::string> thawed;
  for (const auto& parameter : model.named_parameters()) {
    const auto base = checksums_.find(parameter.key());
    if (base != checksums_.end() && !parameter->requires_grad()) frozen.insert(*base);
    if (parameter->requires_grad() && left_out_.erase(parameter.key()) > 0) thawed.push_back(parameter.key());
  }
  if (!thawed.empty()) {
    rank_zero_warn(
        concat("earlier checkpoints leave out ", join(thawed),
               ", which is now trained; to load one of those, build the model on its base weights again"));
  }
  for (const auto& entry : frozen) left_out_.insert(entry.first);
  if (frozen.empty()) return;
  Checksums checksums;
  Value::Dict record;
  checkpoint.edit([&](Value& file) { record = take_out(file, frozen, checksums); });
  if (!record.empty()) checkpoint.left_out = std::move(record);
}

std::string put_back(Value& contents, const Value& left_out, const StateDict& weights) {
  GapFiller filler(weights);
  filler.fill(contents, left_out, /*copies=*/false);
  return filler.faults();
}

}  // namespace fulmen::detail
