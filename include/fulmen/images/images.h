#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <fulmen/data/indexed.h>

// JPEG and PNG files. Link `fulmen::images`.
namespace fulmen {

enum class ImageMode : std::uint8_t {
  /// Three channels.
  rgb,
  /// One channel.
  gray,
};

struct ImageOptions {
  /// Whether a file of 16 bits gives float32 from 0 to 1. If not, it gives the high bytes.
  bool deep = false;
  /// An image with more pixels is refused before it is decoded.
  Count max_pixels = 100'000'000;
  /// `rgb` gives three channels and `gray` one, whatever the file has.
  ImageMode mode = ImageMode::rgb;
  /// Whether it is turned as its EXIF orientation says, as a viewer shows it.
  bool upright = true;
};

/// Bytes, by channel, row and column, as Pillow's `convert` gives them. Alpha is dropped, and no colour
/// profile is applied. The format is told by the contents.
at::Tensor read_image(const std::filesystem::path& path, const ImageOptions& options = {});

/// The JPEG and PNG files in a folder and below it, in torchvision's order. Hidden files are left out, and an
/// image of another format is an error.
std::vector<std::filesystem::path> list_images(const std::filesystem::path& folder);

/// A folder that has a folder of images for each class.
struct ImageFolder {
  /// The classes are numbered in the order of their names, or else in that of `known`, such as another
  /// folder's.
  explicit ImageFolder(const std::filesystem::path& root, const std::vector<std::string>& known = {});

  /// The names of the classes, from number 0 on.
  std::vector<std::string> classes;
  /// The images, by class and then by name.
  std::vector<std::filesystem::path> files;
  /// The class number of each file.
  std::vector<std::int64_t> targets;
};

/// Each sample is an image from `read_image` and its class number. If the images differ in size, give them
/// one with `transform_loader`.
Loader<torch::data::Example<>> image_folder_loader(ImageFolder folder, const LoaderOptions& options = {},
                                                   const ImageOptions& images = {});
Loader<torch::data::Example<>> image_folder_loader(const std::filesystem::path& root,
                                                   const LoaderOptions& options = {},
                                                   const ImageOptions& images = {});

}  // namespace fulmen
