#include "compute/runtimes/tpu_slice.h"

#include <fstream>
#include <iomanip>
#include <map>
#include <numeric>
#include <ranges>
#include <set>

#include <c10/util/StringUtil.h>

#include "base/core/environment.h"
#include "base/core/random.h"
#include "base/core/text.h"
#include "compute/runtimes/torch_tpu.h"
#include "distributed/transport/sockets.h"

namespace fulmen::detail {
namespace {

struct TpuGeneration {
  const char* name;
  /// For each number of devices that can work together on one machine, their layout as libtpu wants it.
  std::map<int, std::string> topologies;
  int devices_per_chip = 1;
};

/// Null if the PCI device with that id is no TPU that TorchTPU knows.
const TpuGeneration* generation_of(const std::string& id) {
  static const std::map<std::string, TpuGeneration> all = {
      {"0x005e", {"v4", {{1, "1,1,1"}, {2, "1,2,1"}, {4, "2,2,1"}, {8, "2,2,2"}}}},
      {"0x0062", {"v5p", {{1, "1,1,1"}, {2, "1,2,1"}, {4, "2,2,1"}, {8, "2,2,2"}}}},
      {"0x0063", {"v5e", {{1, "1,1,1"}, {4, "2,2,1"}, {8, "2,4,1"}}}},
      {"0x006f", {"v6e", {{1, "1,1,1"}, {4, "2,2,1"}, {8, "2,4,1"}}}},
      {"0x0076", {"v7", {{1, "1,1,1,1"}, {2, "1,1,1,2"}, {4, "1,2,1,2"}, {8, "2,2,1,2"}}, 2}}};
  return all.contains(id) ? &all.at(id) : nullptr;
}

struct AttachedChips {
  int count = 0;
  const TpuGeneration* generation = nullptr;
};

std::string word_in(const std::filesystem::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

/// A container sees all of the machine's chips on the bus, and only its own under /dev/vfio.
const AttachedChips& attached_chips() {
  static const AttachedChips chips = [] {
    namespace fs = std::filesystem;
    constexpr std::string_view google = "0x1ae0";
    AttachedChips found;
    std::error_code absent;
    for (const fs::path& device : fs::directory_iterator("/sys/bus/pci/devices", absent)) {
      if (word_in(device / "vendor") != google) continue;
      const TpuGeneration* const generation = generation_of(word_in(device / "device"));
      const fs::path group = fs::read_symlink(device / "iommu_group", absent).filename();
      if (generation != nullptr && !group.empty() && fs::exists("/dev/vfio" / group, absent))
        found = {.count = found.count + 1, .generation = generation};
    }
    return found;
  }();
  return chips;
}

/// The chip that Fulmen has started TorchTPU on.
std::optional<int> held_chip;
/// The user's TPU_VISIBLE_DEVICES. TorchTPU overwrites it if the program starts it, as Python may at any
/// time.
std::optional<std::string> listed_chips = variable("TPU_VISIBLE_DEVICES");  // NOLINT(*-throwing-static-init*)

std::vector<int> numbers_in(const char* variable_name, const std::string& text, char separator) {
  std::vector<int> numbers;
  for (const std::string_view part : c10::split(text, separator)) {
    const std::optional<int> number = parse_number<int>(std::string(part));
    OptionCheck("the environment")
        .that(number >= 0, variable_name, std::quoted(text),
              concat("whole numbers with '", separator, "' between"));
    numbers.push_back(*number);
  }
  return numbers;
}

/// A pod's shape is known only to whoever has made it. Kubernetes tells it in TPU_TOPOLOGY.
std::string topology_of_pod(int ranks) {
  const std::optional<std::string> given = variable("TPU_TOPOLOGY");
  if (!given) {
    throw Error(
        "Trainer: a TPU slice of several machines needs its shape; set TPU_TOPOLOGY on each, as in "
        "TPU_TOPOLOGY=4x4");
  }
  std::vector<int> sides = numbers_in("TPU_TOPOLOGY", *given, 'x');
  sides.resize(std::max<std::size_t>(sides.size(), 3), 1);
  if (const int devices = attached_chips().generation->devices_per_chip; devices > 1)
    sides.push_back(devices);
  if (const int devices = std::accumulate(sides.begin(), sides.end(), 1, std::multiplies());
      devices != ranks) {
    throw Error("Trainer: TPU_TOPOLOGY is ", *given, ", which has ", devices, " devices, but the job has ",
                ranks, " ranks; set num_nodes and devices so that it uses the whole slice");
  }
  return c10::Join(",", sides);
}

std::string topology_for(const DeviceRequest& request) {
  if (request.local_size < request.world_size) return topology_of_pod(request.world_size);
  const TpuGeneration& generation = *attached_chips().generation;
  if (const auto found = generation.topologies.find(request.world_size); found != generation.topologies.end())
    return found->second;
  std::vector<int> counts;
  std::ranges::copy_if(generation.topologies | std::views::keys, std::back_inserter(counts),
                       [](int count) { return count <= attached_chips().count; });
  throw Error("Trainer: ", request.world_size, " chips of a TPU ", generation.name,
              " cannot work together; set devices to one of ", join(counts));
}

/// `addresses` has, for each rank, where its libtpu is to listen.
void start_on(int chip, const DeviceRequest& request, const std::vector<std::string>& addresses) {
  // TorchTPU's own variables count, where the user has set them for a job of several ranks.
  const auto given = [&](const char* name) { return request.world_size > 1 ? variable(name) : std::nullopt; };
  const std::optional<std::string> shape = given("TORCH_TPU_TOPOLOGY");
  const ScopedVariable topology("TORCH_TPU_TOPOLOGY", shape ? *shape : topology_for(request));
  const ScopedVariable peers("TORCH_TPU_SLICEBUILDER_ADDRESSES",
                             given("TORCH_TPU_SLICEBUILDER_ADDRESSES").value_or(c10::Join(",", addresses)));
  // It expects torchrun's variables, and makes no use of the last two. Left in place, they would make the
  // next Trainer think that a launcher has started this process.
  const ScopedVariable size("WORLD_SIZE", concat(request.world_size));
  const ScopedVariable rank("RANK", concat(request.rank));
  const ScopedVariable local_rank("LOCAL_RANK", concat(chip));
  const ScopedVariable host("MASTER_ADDR", "localhost");
  const ScopedVariable port("MASTER_PORT", "29500");
  const ScopedVariable visible("TPU_VISIBLE_DEVICES", concat(chip));
  torch_tpu::start();
  held_chip = chip;
  // Until now, there was no generator to seed.
  default_generator(torch_tpu::device())->set_current_seed(global_seed());
}

/// Collective. Where each rank's libtpu can listen.
std::vector<std::string> gather_addresses(const DeviceRequest& request) {
  // It is open until all have chosen, so that the ranks of a machine get different ports.
  Descriptor listener = listen_on(request.address, 0);
  const bool is_v6 = request.address.find(':') != std::string::npos;
  const std::string host = is_v6 ? '[' + request.address + ']' : request.address;
  std::vector<std::string> all = request.all_gather(concat(host, ':', local_end(listener).port));
  listener = Descriptor();
  request.all_gather("closed");  // Or a quick rank's libtpu could connect to a slow rank's listener.
  return all;
}

/// For a process whose TorchTPU has `started` with that many ranks. Empty if it can serve the request.
std::string why_cannot_join(const DeviceRequest& request, int chip, int started) {
  if (started == 1 && request.world_size > 1) {
    return concat("Trainer: rank ", request.rank,
                  " has used the TPU on its own, and can no longer join the other chips; leave the TPU alone "
                  "until the first call on several chips. In Python, any backward pass uses it, even on the "
                  "CPU. So does torch.manual_seed: call fulmen.seed_everything in its place");
  }
  if (started != request.world_size) {
    return concat("Trainer: the TPU's slice keeps its ", started,
                  " chips until the process ends, and cannot change to ", request.world_size,
                  "; start a new process");
  }
  const int held =
      held_chip
          ? *held_chip
          : numbers_in("TPU_VISIBLE_DEVICES", variable("TPU_VISIBLE_DEVICES").value_or("0"), ',').front();
  if (held == chip) return {};
  return concat("Trainer: this process holds TPU chip ", held, " until it ends, and cannot change to chip ",
                chip, "; choose the chips with TPU_VISIBLE_DEVICES");
}

}  // namespace

std::vector<int> visible_tpu_chips() {
  std::vector<int> chips(attached_chips().count);
  std::iota(chips.begin(), chips.end(), 0);
  if (chips.empty()) return chips;
  if (held_chip || torch_tpu::started_ranks() == 0) listed_chips = variable("TPU_VISIBLE_DEVICES");
  if (!listed_chips) return chips;
  std::vector<int> listed = numbers_in("TPU_VISIBLE_DEVICES", *listed_chips, ',');
  const std::set<int> distinct(listed.begin(), listed.end());
  OptionCheck("the environment")
      .that(distinct.size() == listed.size() && std::ranges::includes(chips, distinct), "TPU_VISIBLE_DEVICES",
            std::quoted(*listed_chips), concat("different chips from 0 to ", chips.back()));
  return listed;
}

void start_tpu_slice(const DeviceRequest& request) {
  const int chip = visible_tpu_chips().at(request.index);
  torch_tpu::load();
  const int started = torch_tpu::started_ranks();
  // A rank of a slice keeps its own chip for work that it does alone.
  if (started > 1 && request.world_size == 1) return;
  const std::string obstacle = started > 0 ? why_cannot_join(request, chip, started) : "";
  if (request.world_size > 1) {
    for (const std::string& any : request.all_gather(obstacle)) {
      if (!any.empty()) throw Error(any);
    }
  } else if (!obstacle.empty()) {
    throw Error(obstacle);
  }
  if (started == 0) start_on(chip, request, gather_addresses(request));
}

}  // namespace fulmen::detail
