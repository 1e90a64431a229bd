#include "plugins/object_store/split_store.h"

#include <random>
#include <sstream>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view list_heading = "Fulmen has split this file. Join these, in order:\n";
constexpr std::string_view piece_ending = ".piece";

/// "folder/.NAME.UPLOAD-NUMBER.piece". Each upload has names of its own, and so leaves the last one whole.
std::string piece_name(const fs::path& file, unsigned upload, std::size_t number) {
  return file.parent_path() / concat('.', file.filename().string(), '.', upload, '-', number, piece_ending);
}

/// The file of which this is a piece, or "" if it is none.
std::string file_of_piece(const fs::path& piece) {
  const std::string hidden = piece.stem().stem();
  if (piece.extension() != piece_ending || !hidden.starts_with('.')) return {};
  return piece.parent_path() / hidden.substr(1);
}

}  // namespace

RemoteStore::Listing SplitStore::list(const std::string& folder) {
  const std::string prefix = folder.empty() ? "" : folder + '/';
  Listing listing;
  std::map<std::string, std::map<std::string, std::uint64_t>> sizes_by_upload;
  for (const auto& [name, listed] : objects_->list(folder)) {
    const std::string file = file_of_piece(name);
    if (file.empty()) {
      listing[name] = listed;
    } else {
      pieces_[prefix + file].insert(prefix + name);
      sizes_by_upload[file][name.substr(0, name.rfind('-'))] += listed.size;
    }
  }
  // With the pieces of several uploads, the size stays that of the list. The uploader then sends the file
  // again.
  for (const auto& [file, sizes] : sizes_by_upload) {
    if (sizes.size() == 1 && listing.contains(file)) listing.at(file).size = sizes.begin()->second;
  }
  return listing;
}

bool SplitStore::read(const std::string& name, const std::function<void(std::string_view)>& sink) {
  std::string list;
  bool is_start = true;
  const bool is_there = objects_->read(name, [&](std::string_view part) {
    if (std::exchange(is_start, false) ? part.starts_with(list_heading) : !list.empty()) {
      list += part;
    } else {
      sink(part);
    }
  });
  if (list.empty()) return is_there;
  std::istringstream lines(list.substr(list_heading.size()));
  for (std::string line; std::getline(lines, line);) {
    const std::string piece = fs::path(name).parent_path() / line;
    if (file_of_piece(piece) != name || !objects_->read(piece, sink)) {
      throw Error(name, " lacks its piece ", printable(line),
                  "; if a job is still writing the run, try again");
    }
  }
  return true;
}

void SplitStore::write(const std::string& name, const FileRange& contents) {
  if (contents.size > largest_object_) {
    remove_pieces(name, write_pieces(name, contents));
  } else {
    objects_->write(name, contents);
    remove_pieces(name, {});
  }
}

void SplitStore::remove(const std::string& name) {
  objects_->remove(name);
  remove_pieces(name, {});
}

SplitStore::Names SplitStore::write_pieces(const std::string& name, const FileRange& contents) {
  const unsigned upload = std::random_device()();
  Names written;
  std::string list(list_heading);
  for (std::uint64_t done = 0; done < contents.size; done += largest_object_) {
    const std::string piece = piece_name(name, upload, written.size());
    pieces_[name].insert(piece);
    objects_->write(
        piece, {*contents.file, contents.offset + done, std::min(largest_object_, contents.size - done)});
    written.insert(piece);
    list += fs::path(piece).filename().string() + '\n';
  }
  objects_->write(name, InputFile(file_in_memory("the list of pieces", list)));
  return written;
}

void SplitStore::remove_pieces(const std::string& name, const Names& kept) {
  for (const std::string& piece : pieces_[name]) {
    if (!kept.contains(piece)) objects_->remove(piece);
  }
  pieces_[name] = kept;
}

}  // namespace fulmen::detail
