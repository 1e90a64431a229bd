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
  static const std::set<std::string> extensions = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jp2",
                                                   ".jxl",  ".pgm", ".ppm", ".tif",  ".tiff", ".webp"};
  return extensions.contains(detail::extension_of(file));
}

/// Throws if the `folders` under `root` are those of the data's splits, and not of its classes.
void expect_no_splits(const fs::path& root, const std::vector<fs::path>& folders) {
  std::vector<fs::path> splits = folders;
  std::erase_if(splits,
                [](const fs::path& folder) { return detail::split_named(folder.filename()).empty(); });
  const bool has_inner = std::ranges::any_of(splits, [](const fs::path& folder) {
    return std::ranges::any_of(detail::visible_entries(folder),
                               [](const fs::path& entry) { return fs::is_directory(entry); });
  });
  if (splits.size() < folders.size() && (splits.size() < 2 || !has_inner)) return;
  throw Error("the folder ", root, " has the splits ", detail::join(splits),
              ", which would be read as classes; name one of them, or list the classes if they are that");
}

}  // namespace

std::vector<fs::path> list_images(const fs::path& folder) {
  std::vector<fs::path> files = detail::files_under(folder);
  std::vector<fs::path> others;
  std::ranges::copy_if(files, std::back_inserter(others), is_other_image);
  if (!others.empty())
    throw Error("these images are neither JPEG nor PNG: ", detail::join(others, 3),
                "; convert them, or remove them");
  std::erase_if(files, std::not_fn(is_readable_image));
  if (files.empty()) throw Error("the folder ", folder, " has no JPEG or PNG file; add some, or remove it");
  return files;
}

ImageFolder::ImageFolder(const fs::path& root, const std::vector<std::string>& known) : classes(known) {
  std::vector<fs::path> folders;
  std::vector<fs::path> of_no_class;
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
    std::ranges::move(list_images(entry), std::back_inserter(files));
    targets.resize(files.size(), found - classes.begin());
  }
  if (files.empty()) throw Error("the folder ", root, " has no folders; put the images of each class in one");
  if (known.empty()) expect_no_splits(root, folders);
  if (!of_no_class.empty())
    rank_zero_warn("images are left out, as they are in no class's folder: " + detail::join(of_no_class, 3));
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
