#pragma once

#include <cstring>
#include <sys/mman.h>
#include <sys/wait.h>

#include <fulmen/c/fulmen.h>

#include "support/support.h"

// Ranks that a test starts by itself, as a solver would.
namespace fulmen::testing {

struct SharedTable {
  pthread_barrier_t barrier;
  std::array<char, 4096> bytes;
};

/// Forks `size` ranks. Returns what each has returned or thrown, or nothing for one that has died.
inline std::vector<std::string> on_ranks(int size,
                                         const std::function<std::string(const fulmen_communicator&)>& body) {
  auto* table = static_cast<SharedTable*>(
      mmap(nullptr, sizeof(SharedTable), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&table->barrier, &shared, static_cast<unsigned>(size));
  struct Seat {
    SharedTable* table;
    std::size_t rank, size;
  };
  const auto all_gather = [](void* context, const void* own, void* all, std::size_t bytes) {
    const Seat& seat = *static_cast<Seat*>(context);
    std::memcpy(&seat.table->bytes.at(seat.rank * bytes), own, bytes);
    pthread_barrier_wait(&seat.table->barrier);
    std::memcpy(all, seat.table->bytes.data(), seat.size * bytes);
    pthread_barrier_wait(&seat.table->barrier);
    return 0;
  };
  std::vector<pid_t> ranks;
  for (int rank = 0; rank < size; ++rank) {
    write_text("said" + std::to_string(rank), "");
    if (ranks.emplace_back(fork()) != 0) continue;
    alarm(60);
    Seat seat{table, static_cast<std::size_t>(rank), static_cast<std::size_t>(size)};
    std::string said;
    const std::string error = error_of([&] { said = body({rank, size, all_gather, &seat}); });
    write_text("said" + std::to_string(rank), said.empty() ? error : said);
    _exit(0);
  }
  std::vector<std::string> all;
  for (const pid_t rank : ranks) {
    waitpid(rank, nullptr, 0);
    all.push_back(read_text("said" + std::to_string(all.size())));
  }
  munmap(table, sizeof(SharedTable));
  return all;
}

}  // namespace fulmen::testing
