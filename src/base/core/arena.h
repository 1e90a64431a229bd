#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

namespace fulmen::detail {

/// Cuts blocks out of large mappings, and joins them again when they are freed. Its pages stay in memory
/// while they are within a bound. It has no lock.
class Arena {
 public:
  /// Null if the system has no more.
  void* allocate(std::size_t size);
  /// Returns false if the block is not from here.
  bool free(void* block);
  /// The same, and the system gets its pages.
  bool free_for_good(void* block);
  /// Gives the system all free pages, and forgets how much has been needed.
  void trim();
  bool is_empty() const { return used_.empty(); }

 private:
  struct Mapping {
    /// For each huge page's worth, whether it may be in memory.
    std::vector<bool> is_touched;
  };
  using Mappings = std::map<char*, Mapping>;

  bool add_mapping(std::size_t size);
  Mappings::iterator mapping_of(char* address);
  void add_free(char* start, std::size_t size);
  void remove_free(char* start, std::size_t size);
  void touch(char* start, std::size_t size);
  /// All pages of a free block, and its mapping if that has nothing else.
  void give_away(char* start, std::size_t size);
  void shrink_to(std::size_t bytes);

  Mappings mappings_;
  std::unordered_map<void*, std::size_t> used_;
  std::map<char*, std::size_t> free_;
  std::set<std::pair<std::size_t, char*>> free_by_size_;

  std::size_t used_bytes_ = 0;
  std::size_t touched_bytes_ = 0;
  /// The most that has been in use, in this period and in the last. A period has many steps' allocations.
  std::size_t peak_ = 0;
  std::size_t last_peak_ = 0;
  std::size_t allocated_in_period_ = 0;
};

}  // namespace fulmen::detail
