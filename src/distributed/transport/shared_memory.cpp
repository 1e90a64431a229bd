#include "distributed/transport/shared_memory.h"

#include <array>
#include <atomic>
#include <cstring>
#include <fcntl.h>
#include <linux/futex.h>
#include <random>
#include <sched.h>
#include <span>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <torch/types.h>

#include <fulmen/core/error.h>

#include "base/core/files.h"
#include "distributed/transport/tree.h"

namespace fulmen::detail {
namespace {

using namespace std::chrono_literals;

/// Small enough that what one rank wrote is still in the cache when the others read it.
constexpr std::size_t slot_size = 1U << 20U;
/// From here on, moving the bytes costs more than a barrier.
constexpr std::size_t large = 32U << 10U;

/// Two sets of one slot for each rank follow this. While slow ranks read one set, fast ones fill the other.
struct Header {
  alignas(64) std::atomic<std::uint32_t> arrivals;
  alignas(64) std::atomic<std::uint32_t> sleepers;
};

at::Tensor view(char* bytes, std::size_t size, at::ScalarType type) {
  return at::from_blob(bytes, static_cast<std::int64_t>(size / c10::elementSize(type)), type);
}

char* bytes_at(const at::Tensor& tensor, std::size_t offset) {
  return static_cast<char*>(tensor.data_ptr()) + offset;
}

/// As many of the tensor's bytes from `offset` on as fit a slot. It may have none.
std::span<char> slotful(const at::Tensor& tensor, std::size_t offset) {
  if (offset >= tensor.nbytes()) return {};
  return {bytes_at(tensor, offset), std::min(slot_size, tensor.nbytes() - offset)};
}

void fill(std::span<char> bytes, const char* from) {
  std::copy_n(from, bytes.size(), bytes.begin());
}

/// Work that runs when it is awaited.
c10::intrusive_ptr<c10d::Work> defer(std::function<void()> task) {
  struct Deferred final : c10d::Work {
    bool wait(std::chrono::milliseconds /*timeout*/) override {
      if (const auto run = std::exchange(pending, nullptr)) run();
      return true;
    }
    std::function<void()> pending;
  };
  auto work = c10::make_intrusive<Deferred>();
  work->pending = std::move(task);
  return work;
}

class SharedMemory final : public c10d::Backend {
  using ReduceOp = c10d::ReduceOp::RedOpType;
  using Tensors = std::vector<at::Tensor>;
  using Work = c10::intrusive_ptr<c10d::Work>;

 public:
  SharedMemory(int rank, int size, std::shared_ptr<Header> memory, bool spins, std::function<void()> poll)
      : c10d::Backend(rank, size),
        memory_(std::move(memory)),
        poll_(std::move(poll)),
        spin_(spins ? 2ms : 0ms) {}

  // NOLINTNEXTLINE(*-const-return-type)
  const std::string getBackendName() const override { return "shared memory"; }

  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return defer([this, tensor = tensors.front(), op = options.reduceOp.op_] {
      in_rounds(tensor.nbytes(), slot_size, [&](std::size_t at, std::size_t size) {
        all_reduce_round(bytes_at(tensor, at), size, tensor.scalar_type(), op);
      });
    });
  }

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return defer([this, tensor = tensors.front(), root = options.rootRank] {
      in_rounds(tensor.nbytes(), slot_size, [&](std::size_t at, std::size_t size) {
        if (rank_ == root) std::memcpy(slot(0), bytes_at(tensor, at), size);
        await_all();
        if (rank_ != root) std::memcpy(bytes_at(tensor, at), slot(0), size);
      });
    });
  }

  Work allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::AllgatherOptions& /*options*/) override {
    return defer([this, all = outputs.front(), own = inputs.front()] {
      in_rounds(own.nbytes(), slot_size, [&](std::size_t at, std::size_t size) {
        share(bytes_at(own, at), size);
        for (int rank = 0; rank < size_; ++rank) {
          if (!all[rank].is_same(own)) std::memcpy(bytes_at(all[rank], at), slot(rank), size);
        }
      });
    });
  }

  Work _reduce_scatter_base(at::Tensor& own, at::Tensor& rows,
                            const c10d::ReduceScatterOptions& options) override {
    return defer([this, own, rows, op = options.reduceOp.op_] {
      const std::size_t part = slot_size / 64 / size_ * 64;  // A slot has a part of each row.
      in_rounds(own.nbytes(), part, [&](std::size_t at, std::size_t size) {
        for (int rank = 0; rank < size_; ++rank) {
          std::memcpy(slot(rank_) + (rank * part), bytes_at(rows, (rank * own.nbytes()) + at), size);
        }
        await_all();
        combine(bytes_at(own, at), rank_ * part, size, own.scalar_type(), op);
      });
    });
  }

  Work gather(std::vector<Tensors>& outputs, Tensors& inputs,
              const c10d::GatherOptions& /*options*/) override {
    return defer([this, own = inputs.front(), all = rank_ == 0 ? outputs.front() : Tensors()] {
      in_rounds(longest(own), slot_size, [&](std::size_t at, std::size_t /*size*/) {
        std::ranges::copy(slotful(own, at), slot(rank_));
        await_all();
        for (int rank = 0; const at::Tensor& theirs : all) fill(slotful(theirs, at), slot(rank++));
      });
    });
  }

  Work scatter(Tensors& outputs, std::vector<Tensors>& inputs,
               const c10d::ScatterOptions& /*options*/) override {
    return defer([this, own = outputs.front(), all = rank_ == 0 ? inputs.front() : Tensors()] {
      in_rounds(longest(own), slot_size, [&](std::size_t at, std::size_t /*size*/) {
        for (int rank = 0; const at::Tensor& theirs : all)
          std::ranges::copy(slotful(theirs, at), slot(rank++));
        await_all();
        fill(slotful(own, at), slot(rank_));
      });
    });
  }

 private:
  // The slots go round, so that a rank writes to memory that it has just read. Writing to what another core
  // has in its cache takes twice as long.
  char* slot(int rank) const {
    const int index = (set_ * size_) + ((rank + turns_.at(set_)) % size_);
    return reinterpret_cast<char*>(memory_.get() + 1) + (slot_size * static_cast<std::size_t>(index));
  }

  /// Calls `round` for each piece of `total` bytes.
  void in_rounds(std::size_t total, std::size_t piece, const auto& round) {
    for (std::size_t at = 0; at < total; at += piece) {
      round(at, std::min(piece, total - at));
      if (total > large) turns_.at(set_) = (turns_.at(set_) + 1) % size_;
      set_ = 1 - set_;
    }
  }

  /// The bytes in the largest of the ranks' tensors.
  std::size_t longest(const at::Tensor& own) {
    auto bytes = static_cast<std::int64_t>(own.nbytes());
    in_rounds(sizeof bytes, slot_size, [&](std::size_t /*at*/, std::size_t size) {
      all_reduce_round(reinterpret_cast<char*>(&bytes), size, at::kLong, c10d::ReduceOp::MAX);
    });
    return static_cast<std::size_t>(bytes);
  }

  /// Afterwards each rank's slot has that rank's bytes.
  void share(const char* mine, std::size_t size) {
    std::memcpy(slot(rank_), mine, size);
    await_all();
  }

  void all_reduce_round(char* mine, std::size_t size, at::ScalarType type, ReduceOp op) {
    share(mine, size);
    if (size_ == 2 && op == c10d::ReduceOp::SUM) {  // A sum of two has no order.
      view(mine, size, type).add_(view(slot(1 - rank_), size, type));
    } else if (size < large) {
      combine(mine, 0, size, type, op);
    } else {  // Each rank combines one part, in rank 0's slot, and all copy the whole.
      const auto edge = [&](int part) { return part == size_ ? size : size / 64 * part / size_ * 64; };
      combine(slot(0) + edge(rank_), edge(rank_), edge(rank_ + 1) - edge(rank_), type, op);
      await_all();
      std::memcpy(mine, slot(0), size);
    }
  }

  // Always in the order of the ranks, so that every rank and every run gets the same bits.
  void combine(char* into, std::size_t at, std::size_t size, at::ScalarType type, ReduceOp op) const {
    const at::Tensor result = view(into, size, type);
    for (int rank = 1; rank < size_; ++rank) {
      reduce_pair(result, rank == 1 ? view(slot(0) + at, size, type) : result,
                  view(slot(rank) + at, size, type), op);
    }
  }

  void await_all() {
    Header& header = *memory_;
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
      if (!woken && header.arrivals == seen) poll_();
    }
  }

  std::shared_ptr<Header> memory_;
  std::function<void()> poll_;
  std::chrono::milliseconds spin_;
  std::uint32_t goal_ = 0;
  int set_ = 0;
  std::array<int, 2> turns_{};
};

/// It is in no folder, so nothing is left of it however the ranks end.
Descriptor create_memory(const std::string& label, std::size_t size) {
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  Descriptor file(memfd_create(label.c_str(), MFD_CLOEXEC));
  // Reserved now, so that a shortage shows here and not as a signal in mid-run.
  const bool reserved =
      size <= limit.rlim_cur && posix_fallocate(file.get(), 0, static_cast<off_t>(size)) == 0;
  return reserved ? std::move(file) : Descriptor();
}

/// Maps what `create_memory` made, by its label and its path under /proc. Null if that fails.
std::shared_ptr<Header> attach_memory(const std::string& label, const std::string& path, std::size_t size) {
  // In another container that path is some other process's, hence the look before it is opened.
  std::error_code ignored;
  if (!std::filesystem::read_symlink(path, ignored).string().starts_with("/memfd:" + label)) return nullptr;
  const Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return nullptr;
  return {static_cast<Header*>(memory), [size](Header* header) { munmap(header, size); }};
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_shared_memory(c10d::Store& store, int rank, int size, bool spins,
                                                     std::function<void()> poll) {
  const std::size_t bytes = sizeof(Header) + (2 * slot_size * static_cast<std::size_t>(size));
  Descriptor file;
  if (rank == 0) {
    const std::string label = concat("fulmen-", std::random_device()(), "-ranks");
    file = create_memory(label, bytes);
    store.set("label", label);
    store.set("path", concat("/proc/", getpid(), "/fd/", file.get()));
  }
  std::shared_ptr<Header> memory = attach_memory(store.get_to_str("label"), store.get_to_str("path"), bytes);
  store.set(concat("mapped/", rank), memory ? "yes" : "no");
  bool all = true;
  for (int other = 0; other < size; ++other) all = store.get_to_str(concat("mapped/", other)) == "yes" && all;
  return all ? c10::make_intrusive<SharedMemory>(rank, size, std::move(memory), spins, std::move(poll))
             : nullptr;
}

}  // namespace fulmen::detail
