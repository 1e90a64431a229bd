#include "train/runs/run_index.h"

#include <algorithm>
#include <array>
#include <fcntl.h>
#include <iomanip>
#include <sstream>
#include <unistd.h>

#include <fulmen/core/error.h>

#include "base/core/files.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 5> entry_kinds = {"checkpoint", "weights", "replaced", "done",
                                                         "stopped"};

// A file outside the folder may later move with it, or stay behind. So it is listed in both ways.
std::string index_text(const fs::path& folder, const std::vector<IndexEntry>& entries) {
  std::string text;
  for (const IndexEntry& entry : entries) {
    const fs::path relative = entry.path.lexically_relative(folder);
    const bool outside = !relative.empty() && *relative.begin() == "..";
    text += concat(entry_kinds.at(static_cast<std::size_t>(entry.kind)), ' ', entry.step, ' ', relative, ' ',
                   outside ? entry.path : fs::path(), ' ', std::quoted(entry.note), '\n');
  }
  return text;
}

}  // namespace

std::vector<IndexEntry> read_index(const fs::path& folder) {
  const fs::path home = normal_path(folder);
  std::istringstream text(contents_of(home / index_name));
  text.imbue(std::locale::classic());
  std::vector<IndexEntry> entries;
  fs::path relative;
  while ((text >> std::ws).peek() == '"' && text >> relative) {  // Release 0.1's form, newest first.
    entries.push_back({.kind = IndexEntry::Kind::checkpoint, .path = (home / relative).lexically_normal()});
  }
  std::ranges::reverse(entries);
  if (!entries.empty()) entries.emplace_back();

  std::string kind;
  fs::path absolute;
  for (IndexEntry entry; text >> kind >> entry.step >> relative >> absolute >> std::quoted(entry.note);) {
    entry.kind = static_cast<IndexEntry::Kind>(std::ranges::find(entry_kinds, kind) - entry_kinds.begin());
    entry.path = relative.empty() ? fs::path() : (home / relative).lexically_normal();
    std::error_code ignored;
    if (!absolute.empty() && !fs::exists(entry.path.parent_path(), ignored)) entry.path = absolute;
    if (entry.kind <= IndexEntry::Kind::stopped) entries.push_back(entry);
  }
  return entries;
}

void write_index(const fs::path& folder, const std::vector<IndexEntry>& entries) {
  write_file(folder / index_name, index_text(folder, entries));
}

void append_to_index(const fs::path& folder, const std::vector<IndexEntry>& entries) {
  create_folder(folder);
  const Descriptor file(open((folder / index_name).c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666));
  if (!file || !write_all(file, index_text(folder, entries)) || fdatasync(file.get()) != 0) {
    throw_errno(concat("write ", folder / index_name));
  }
}

}  // namespace fulmen::detail
