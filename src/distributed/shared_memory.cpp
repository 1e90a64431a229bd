#include <array>
#include <atomic>
#include <cstring>
#include <fcntl.h>
#include <linux/futex.h>
#include <random>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <torch/types.h>

#include <fulmen/core/error.h>

#include "core/files.h"
#include "distributed/backends.h"
#include "distributed/cores.h"

namespace fulmen::detail {
namespace {

using namespace std::chrono_literals;

/// Small enough that what one rank wrote is still in the cache when the others read it.
constexpr std::size_t slot_size = 1U << 20U;
/// From here on, moving the bytes costs more than meeting.
constexpr std::size_t large = 32U << 10U;

struct Header {
  std::uint64_t token;
  alignas(64) std::atomic<std::uint32_t> arrivals;
  alignas(64) std::atomic<std::uint32_t> sleepers;
};

/// Memory that has no name, so nothing is left of it however the ranks end. It holds two sets of one slot for
/// each rank: while slow ranks read one set, fast ones may fill the other.
class Arena {
 public:
  static std::size_t size_for(int ranks) {
    return sizeof(Header) + (2 * slot_size * static_cast<std::size_t>(ranks));
  }

  Arena(const Descriptor& file, int ranks) : size_(size_for(ranks)), ranks_(ranks) {
    struct stat status{};
    if (fstat(file.get(), &status) == 0 && std::cmp_equal(status.st_size, size_)) {
      memory_ = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    }
  }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() {
    if (mapped()) munmap(memory_, size_);
  }

  bool mapped() const { return memory_ != MAP_FAILED; }
  Header& header() const { return *static_cast<Header*>(memory_); }
  char* slot(int set, int rank) const {
    return static_cast<char*>(memory_) + sizeof(Header) +
           (slot_size * static_cast<std::size_t>((set * ranks_) + rank));
  }

 private:
  void* memory_ = MAP_FAILED;
  std::size_t size_;
  int ranks_;
};

at::Tensor view(char* bytes, std::size_t size, at::ScalarType type) {
  return at::from_blob(bytes, static_cast<std::int64_t>(size / c10::elementSize(type)), type);
}

class DeferredWork final : public c10d::Work {
 public:
  explicit DeferredWork(std::function<void()> run) : run_(std::move(run)) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    if (const auto run = std::exchange(run_, nullptr)) run();
    return true;
  }

 private:
  std::function<void()> run_;
};

class SharedMemory final : public c10d::Backend {
 public:
  SharedMemory(const Placement& place, std::unique_ptr<Arena> arena, std::function<void()> idle)
      : c10d::Backend(place.rank, place.world_size),
        arena_(std::move(arena)),
        idle_(std::move(idle)),
        spin_(place.world_size <= usable_cores() ? 2ms : 0ms) {}

  // NOLINTNEXTLINE(*-const-return-type)
  const std::string getBackendName() const override { return "shared memory"; }

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors,
                                           const c10d::AllreduceOptions& options) override {
    return in_rounds(tensors.front(), [this, tensor = tensors.front(), op = options.reduceOp.op_](
                                          std::size_t at, std::size_t size) {
      char* mine = static_cast<char*>(tensor.data_ptr()) + at;
      std::memcpy(slot(rank_), mine, size);
      meet();
      if (size_ == 2 && op == c10d::ReduceOp::SUM) {  // A sum of two has no order.
        view(mine, size, tensor.scalar_type()).add_(view(slot(1 - rank_), size, tensor.scalar_type()));
        return;
      }
      if (size < large) {
        combine(mine, 0, size, tensor.scalar_type(), op);
        return;
      }
      // Each rank combines one part, in rank 0's slot, and all copy the whole.
      const auto edge = [&](int part) { return part == size_ ? size : size / 64 * part / size_ * 64; };
      combine(slot(0) + edge(rank_), edge(rank_), edge(rank_ + 1) - edge(rank_), tensor.scalar_type(), op);
      meet();
      std::memcpy(mine, slot(0), size);
    });
  }

  c10::intrusive_ptr<c10d::Work> broadcast(std::vector<at::Tensor>& tensors,
                                           const c10d::BroadcastOptions& options) override {
    return in_rounds(tensors.front(), [this, tensor = tensors.front(), root = options.rootRank](
                                          std::size_t at, std::size_t size) {
      char* mine = static_cast<char*>(tensor.data_ptr()) + at;
      if (rank_ == root) std::memcpy(slot(0), mine, size);
      meet();
      if (rank_ != root) std::memcpy(mine, slot(0), size);
    });
  }

  c10::intrusive_ptr<c10d::Work> allgather(std::vector<std::vector<at::Tensor>>& outputs,
                                           std::vector<at::Tensor>& inputs,
                                           const c10d::AllgatherOptions& /*options*/) override {
    return in_rounds(inputs.front(),
                     [this, input = inputs.front(), all = outputs.front()](std::size_t at, std::size_t size) {
                       std::memcpy(slot(rank_), static_cast<const char*>(input.const_data_ptr()) + at, size);
                       meet();
                       for (int rank = 0; const at::Tensor& output : all) {
                         std::memcpy(static_cast<char*>(output.data_ptr()) + at, slot(rank++), size);
                       }
                     });
  }

 private:
  // The slots go round, so that a rank writes to memory that it has just read. Writing to what another core
  // has in its cache takes twice as long.
  char* slot(int rank) const { return arena_->slot(set_, (rank + turns_.at(set_)) % size_); }

  template <class Round>
  c10::intrusive_ptr<c10d::Work> in_rounds(const at::Tensor& tensor, Round round) {
    return c10::make_intrusive<DeferredWork>([this, total = tensor.nbytes(), round = std::move(round)] {
      for (std::size_t at = 0; at < total; at += slot_size) {
        round(at, std::min(slot_size, total - at));
        if (total > large) turns_.at(set_) = (turns_.at(set_) + 1) % size_;
        set_ = 1 - set_;
      }
    });
  }

  // Always in the order of the ranks, so that every rank and every run gets the same bits.
  void combine(char* into, std::size_t at, std::size_t size, at::ScalarType type,
               c10d::ReduceOp::RedOpType op) const {
    at::Tensor result = view(into, size, type);
    for (int rank = 1; rank < size_; ++rank) {
      const at::Tensor so_far = rank == 1 ? view(slot(0) + at, size, type) : result;
      const at::Tensor next = view(slot(rank) + at, size, type);
      if (op == c10d::ReduceOp::MIN) {
        at::minimum_out(result, so_far, next);
      } else if (op == c10d::ReduceOp::MAX) {
        at::maximum_out(result, so_far, next);
      } else {
        at::add_out(result, so_far, next);
      }
    }
  }

  void meet() {
    Header& header = arena_->header();
    goal_ += static_cast<std::uint32_t>(size_);
    if (++header.arrivals == goal_ && header.sleepers > 0) {
      syscall(SYS_futex, &header.arrivals, FUTEX_WAKE, std::numeric_limits<int>::max());
    }
    const auto start = std::chrono::steady_clock::now();
    for (std::uint32_t seen = header.arrivals; static_cast<std::int32_t>(seen - goal_) < 0;
         seen = header.arrivals) {
      if (std::chrono::steady_clock::now() - start < spin_) {
        sched_yield();  // The rank that is awaited may need this very core.
        continue;
      }
      const timespec nap{.tv_sec = 0, .tv_nsec = std::chrono::nanoseconds(50ms).count()};
      ++header.sleepers;
      const bool woken = syscall(SYS_futex, &header.arrivals, FUTEX_WAIT, seen, &nap) == 0 || errno == EAGAIN;
      --header.sleepers;
      if (!woken && header.arrivals == seen) idle_();
    }
  }

  std::unique_ptr<Arena> arena_;
  std::function<void()> idle_;
  std::chrono::milliseconds spin_;
  std::uint32_t goal_ = 0;
  int set_ = 0;
  std::array<int, 2> turns_{};
};

Descriptor create_memory(std::size_t size) {
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  Descriptor file(memfd_create("fulmen", MFD_CLOEXEC));
  // Reserved now, so that a shortage shows here and not as a signal in mid-run.
  const bool reserved =
      size <= limit.rlim_cur && posix_fallocate(file.get(), 0, static_cast<off_t>(size)) == 0;
  return reserved ? std::move(file) : Descriptor();
}

}  // namespace

Backend make_shared_memory(const Store& store, const Placement& place, std::function<void()> idle) {
  Descriptor file;
  std::unique_ptr<Arena> arena;
  std::uint64_t token = 0;
  if (place.rank == 0) {
    file = create_memory(Arena::size_for(place.world_size));
    arena = std::make_unique<Arena>(file, place.world_size);
    token = std::random_device()();
    if (arena->mapped()) arena->header().token = token;
    store->set("memory", concat(token, " /proc/", getpid(), "/fd/", file.get()));
  } else {
    std::string path;
    std::istringstream(store->get_to_str("memory")) >> token >> path;
    // In another container that path is some other process's, hence the look before it is opened.
    std::error_code ignored;
    if (std::filesystem::read_symlink(path, ignored).string().starts_with("/memfd:fulmen")) {
      file = Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC));
    }
    arena = std::make_unique<Arena>(file, place.world_size);
  }
  store->set(concat("mapped/", place.rank), arena->mapped() && arena->header().token == token ? "yes" : "no");
  bool all = true;
  for (int rank = 0; rank < place.world_size; ++rank) {
    all = store->get_to_str(concat("mapped/", rank)) == "yes" && all;
  }
  return all ? c10::make_intrusive<SharedMemory>(place, std::move(arena), std::move(idle)) : nullptr;
}

}  // namespace fulmen::detail
