#include "compute/runtimes/gaudi.h"

#include <dlfcn.h>

#include <ATen/ops/zeros.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/StringUtil.h>
#include <torch/version.h>

#include "base/core/backward_thread.h"
#include "base/core/environment.h"
#include "base/core/files.h"
#include "base/core/random.h"
#include "compute/runtimes/python_packages.h"
#include "compute/runtimes/shared_library.h"

namespace fulmen::detail {
namespace {

/// Intel's management library, which knows the machine's cards without taking one.
class Hlml {
 public:
  struct Card {
    void* handle = nullptr;
    /// What the bridge knows it by.
    unsigned module = 0;
  };

  /// Throws if it cannot count the cards.
  static const Hlml& get() {
    static const Hlml instance;
    return instance;
  }

  /// Those that the process may use.
  const std::vector<Card>& cards() const { return cards_; }

  Metrics stats_of(const Card& card) const {
    std::array<unsigned long long, 8> free_total_used{};  // Later versions may add fields.
    std::array<unsigned, 8> percent{};
    call("hlml_device_get_memory_info", card.handle, free_total_used.data());
    call("hlml_device_get_utilization_rates", card.handle, percent.data());
    return {{"memory_mb", static_cast<double>(free_total_used[2]) / 1e6},
            {"total_memory_mb", static_cast<double>(free_total_used[1]) / 1e6},
            {"utilization_percent", percent[0]}};
  }

 private:
  Hlml() {
    unsigned count = 0;
    call("hlml_init");
    call("hlml_device_get_count", &count);
    const std::string listed = variable("HLS_MODULE_ID").value_or(raw_variable("HABANA_VISIBLE_MODULES"));
    const std::vector<std::string_view> modules = c10::split(listed, ',');
    for (unsigned index = 0; index < count; ++index) {
      Card card;
      call("hlml_device_get_handle_by_index", index, &card.handle);
      call("hlml_device_get_module_id", card.handle, &card.module);
      if (listed.empty() || std::ranges::count(modules, concat(card.module)) > 0) cards_.push_back(card);
    }
    std::ranges::sort(cards_, {}, &Card::module);
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (const int status = library_.function<int(Arguments...)>(name)(arguments...); status != 0)
      throw Error("libhlml's ", name, " fails with the code ", status, "; check the driver with hl-smi");
  }

  SharedLibrary library_{"libhlml.so", RTLD_NOW,
                         "it counts the Gaudi cards, so install Intel's habanalabs-firmware-tools"};
  std::vector<Card> cards_;
};

constexpr const char* install_bridge = "install Intel's habana-torch-plugin for PyTorch " TORCH_VERSION;

bool has_bridge() {
  return c10::impl::hasDeviceGuardImpl(at::kHPU);
}

std::optional<std::string> why_no_bridge() {
  if (has_bridge()) return std::nullopt;
  const std::optional<std::filesystem::path> package = find_package("habana_frameworks/torch");
  if (!package || is_within_pytorch())
    return concat("Gaudi's bridge is not installed; ", install_bridge, ". ", where_packages_go);
  // Another release's would not be refused by the loader.
  const std::string required = contents_of(*package / "required_version.txt");
  if (required.starts_with(concat(TORCH_VERSION_MAJOR, '.', TORCH_VERSION_MINOR, '.'))) return std::nullopt;
  return concat("the bridge in ", *package, " is for PyTorch ",
                required.empty() ? "of an unknown version" : required.substr(0, required.find('\n')), "; ",
                install_bridge, ", or build Fulmen against the bridge's");
}

void load_bridge() {
  const SharedLibrary bridge(*find_package("habana_frameworks/torch") / "lib/libhabana_pytorch2_plugin.so",
                             RTLD_NOW | RTLD_GLOBAL,
                             concat(install_bridge, ", with its libpython on the library path"));
  if (!has_bridge()) throw Error("Gaudi's bridge has added no device to LibTorch; ", install_bridge);
}

/// A process takes one card, which it knows as hpu:0. The bridge runs each operator as it comes.
class Gaudi final : public Accelerator {
 public:
  Gaudi() : Accelerator(at::kHPU) {}

  std::optional<std::string> why_unavailable() const override try {
    if (std::optional<std::string> why = why_no_bridge()) return why;
    if (!Hlml::get().cards().empty()) return std::nullopt;
    return "libhlml finds no Gaudi card; check hl-smi and HABANA_VISIBLE_MODULES";
  } catch (const Error& error) {
    return error.what();
  }

  int auto_device_count() const override try {
    return static_cast<int>(Hlml::get().cards().size());
  } catch (const Error&) {  // `why_unavailable` tells.
    return 0;
  }

  void prepare(const DeviceRequest& request) override {
    card_ = Hlml::get().cards().at(request.index);
    const ScopedVariable module("HLS_MODULE_ID", concat(card_->module));
    const bool is_new = !has_bridge();
    if (is_new) load_bridge();
    at::zeros({1}, type());  // The bridge takes the card at its first use.
    if (auto own = generator({type(), 0}); own && is_new) own->set_current_seed(global_seed());
  }

  at::Device select_device(int index) override {
    if (!card_) prepare({.index = index});  // The program's own call.
    return Accelerator::select_device(0);
  }

  std::shared_ptr<void> enter() override { return std::make_shared<BackwardOnThisThread>(); }

  Metrics device_stats(const at::Device& /*device*/) override {
    return card_ ? Hlml::get().stats_of(*card_) : Metrics();
  }

 private:
  std::optional<Hlml::Card> card_;
};

}  // namespace

std::shared_ptr<Accelerator> make_gaudi() {
  return std::make_shared<Gaudi>();
}

}  // namespace fulmen::detail
