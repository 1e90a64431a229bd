#include <algorithm>
#include <set>

#include <fulmen/core/messages.h>
#include <fulmen/images/images.h>

#include "base/core/files.h"
#include "base/core/text.h"

namespace fulmen {
namespace {

namespace fs = std::filesystem;

bool is_readable_image(const fs::path& file) {
  static const std::set<std::string> extensions = {".jfif", ".jpeg", ".jpg", ".png"};
  return extensions.contains(detail::extension_of(file));
}

bool is_other_image(const fs::path& file) {
  static const std::set<std::string> extensions = {".avif", ".bmp", ".gif",  ".heic", ".pgm",
                                                   ".ppm",  ".tif", ".tiff", ".webp"};
  return extensions.contains(detail::extension_of(file));
}

/// The images that can be read. The others are added to `left_out`.
std::vector<fs::path> images_under(const fs::path& folder, std::vector<fs::path>& left_out) {
  std::vector<fs::path> files = detail::files_under(folder);
  std::ranges::copy_if(files, std::back_inserter(left_out), is_other_image);
  std::erase_if(files, std::not_fn(is_readable_image));
  if (files.empty()) throw Error("the folder ", folder, " has no JPEG or PNG file; add some, or remove it");
  return files;
}

void warn_of_left_out(const std::vector<fs::path>& files, std::string_view why) {
  if (!files.empty())
    rank_zero_warn(detail::concat("images are left out, as ", why, ": ", detail::join(files, 3)));
}

constexpr std::string_view other_format = "they are neither JPEG nor PNG";

}  // namespace

std::vector<fs::path> list_images(const fs::path& folder) {
  std::vector<fs::path> left_out;
  std::vector<fs::path> files = images_under(folder, left_out);
  warn_of_left_out(left_out, other_format);
  return files;
}

ImageFolder::ImageFolder(const fs::path& root, const std::vector<std::string>& known) : classes(known) {
  std::vector<fs::path> folders;
  std::vector<fs::path> of_no_class;
  std::vector<fs::path> unreadable;
  for (const fs::path& entry : detail::visible_entries(root)) {
    if (!fs::is_directory(entry)) {
      if (is_readable_image(entry)) of_no_class.push_back(entry);
      continue;
    }
    const std::string name = folders.emplace_back(entry).filename();
    if (known.empty()) classes.push_back(name);
    const auto found = std::ranges::find(classes, name);
    if (found == classes.end()) {
      throw Error("the folder ", entry, " is none of the known classes (", detail::join(known),
                  "); rename it or remove it");
    }
    std::ranges::move(images_under(entry, unreadable), std::back_inserter(files));
    targets.resize(files.size(), found - classes.begin());
  }
  if (files.empty()) throw Error("the folder ", root, " has no folders; put the images of each class in one");
  detail::warn_if_splits_are_joined(root, folders);
  warn_of_left_out(of_no_class, "they are in no class's folder");
  warn_of_left_out(unreadable, other_format);
}

Loader<torch::data::Example<>> image_folder_loader(ImageFolder folder, const LoaderOptions& options,
                                                   const ImageOptions& images) {
  const auto shared = std::make_shared<const ImageFolder>(std::move(folder));
  const auto get = [shared, images](std::int64_t index) {
    return torch::data::Example<>(read_image(shared->files.at(index), images),
                                  at::scalar_tensor(shared->targets.at(index), at::kLong));
  };
  return dataset_loader(shared->files.size(), get, options);
}

Loader<torch::data::Example<>> image_folder_loader(const fs::path& root, const LoaderOptions& options,
                                                   const ImageOptions& images) {
  return image_folder_loader(ImageFolder(root), options, images);
}

}  // namespace fulmen
