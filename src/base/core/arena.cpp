#include "base/core/arena.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <ranges>
#include <sys/mman.h>
#include <unistd.h>

namespace fulmen::detail {
namespace {

constexpr std::size_t cache_line = 64;
constexpr std::size_t huge_page = 2U << 20U;
/// Only the pages that are touched take memory.
constexpr std::size_t usual_mapping = 256U << 20U;
/// A period ends once its allocations add up to that many times the peak.
constexpr std::size_t peaks_in_a_period = 256;

std::size_t whole(std::size_t size, std::size_t unit) {
  return (size + unit - 1) / unit * unit;
}

}  // namespace

void* Arena::allocate(std::size_t size) {
  if (size > PTRDIFF_MAX) return nullptr;
  size = whole(size, cache_line);
  auto best = free_by_size_.lower_bound({size, nullptr});
  if (best == free_by_size_.end()) {
    if (!add_mapping(size)) return nullptr;
    best = free_by_size_.lower_bound({size, nullptr});
  }
  const auto [room, start] = *best;
  remove_free(start, room);
  if (room > size) add_free(start + size, room - size);
  used_.emplace(start, size);
  used_bytes_ += size;
  peak_ = std::max(peak_, used_bytes_);
  allocated_in_period_ += size;
  if (allocated_in_period_ / peaks_in_a_period > peak_) {
    last_peak_ = std::exchange(peak_, used_bytes_);
    allocated_in_period_ = 0;
  }
  touch(start, size);
  const std::size_t needed = std::max(peak_, last_peak_);
  shrink_to(needed + (needed / 16) + (2 * huge_page));
  return start;
}

bool Arena::free(void* block) {
  const auto entry = used_.extract(block);
  if (!entry) return false;
  auto* start = static_cast<char*>(block);
  std::size_t size = entry.mapped();
  used_bytes_ -= size;
  if (const auto after = free_.find(start + size);
      after != free_.end() && !mappings_.contains(after->first)) {
    size += after->second;
    remove_free(after->first, after->second);
  }
  if (const auto next = free_.lower_bound(start); next != free_.begin() && !mappings_.contains(start)) {
    if (const auto [before, length] = *std::prev(next); before + length == start) {
      remove_free(before, length);
      start = before;
      size += length;
    }
  }
  add_free(start, size);
  return true;
}

bool Arena::free_for_good(void* block) {
  if (!free(block)) return false;
  const auto [start, size] = *std::prev(free_.upper_bound(static_cast<char*>(block)));
  give_away(start, size);
  return true;
}

void Arena::trim() {
  for (const auto& [start, size] : std::map(free_)) give_away(start, size);
  peak_ = used_bytes_;
  last_peak_ = allocated_in_period_ = 0;
}

void Arena::give_away(char* start, std::size_t size) {
  const auto mapping = mapping_of(start);
  std::vector<bool>& is_touched = mapping->second.is_touched;
  const auto offset = static_cast<std::size_t>(start - mapping->first);
  for (std::size_t i = whole(offset, huge_page) / huge_page; i < (offset + size) / huge_page; ++i) {
    if (is_touched[i]) touched_bytes_ -= huge_page;
    is_touched[i] = false;
  }
  const auto page = static_cast<std::size_t>(getpagesize());
  if (size == is_touched.size() * huge_page) {
    remove_free(start, size);
    munmap(start, size);
    mappings_.erase(mapping);
  } else if (void* first = start; std::align(page, page, first, size) != nullptr) {
    madvise(first, size / page * page, MADV_DONTNEED);
  }
}

bool Arena::add_mapping(std::size_t size) {
  // Those that are all free have proved too small.
  for (auto next = mappings_.begin(); next != mappings_.end();) {
    const auto& [start, mapping] = *next++;
    const std::size_t length = mapping.is_touched.size() * huge_page;
    if (free_by_size_.contains({length, start})) give_away(start, length);
  }
  size = whole(std::max(size, usual_mapping), huge_page);
  void* const given =
      mmap(nullptr, size + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (given == MAP_FAILED) return false;
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(given) % huge_page;
  char* const start = static_cast<char*>(given) + lead;
  if (lead > 0) munmap(given, lead);
  munmap(start + size, huge_page - lead);
  madvise(start, size, MADV_HUGEPAGE);
  mappings_[start].is_touched.resize(size / huge_page);
  add_free(start, size);
  return true;
}

Arena::Mappings::iterator Arena::mapping_of(char* address) {
  return std::prev(mappings_.upper_bound(address));
}

void Arena::add_free(char* start, std::size_t size) {
  free_.emplace(start, size);
  free_by_size_.emplace(size, start);
}

void Arena::remove_free(char* start, std::size_t size) {
  free_.erase(start);
  free_by_size_.erase({size, start});
}

void Arena::touch(char* start, std::size_t size) {
  auto& [base, mapping] = *mapping_of(start);
  const auto offset = static_cast<std::size_t>(start - base);
  for (std::size_t page = offset / huge_page; page * huge_page < offset + size; ++page) {
    if (!mapping.is_touched[page]) touched_bytes_ += huge_page;
    mapping.is_touched[page] = true;
  }
}

// The end of the largest free block is the last to be used again.
void Arena::shrink_to(std::size_t bytes) {
  for (const auto& [size, start] : free_by_size_ | std::views::reverse) {
    if (touched_bytes_ <= bytes || size < huge_page) return;
    auto& [base, mapping] = *mapping_of(start);
    const auto offset = static_cast<std::size_t>(start - base);
    const std::size_t first = whole(offset, huge_page) / huge_page;
    for (std::size_t end = (offset + size) / huge_page; end > first && touched_bytes_ > bytes; --end) {
      if (!mapping.is_touched[end - 1]) continue;
      madvise(base + ((end - 1) * huge_page), huge_page, MADV_DONTNEED);
      mapping.is_touched[end - 1] = false;
      touched_bytes_ -= huge_page;
    }
  }
}

}  // namespace fulmen::detail
