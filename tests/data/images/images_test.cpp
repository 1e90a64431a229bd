#include <png.h>

#include <ATen/CPUGeneratorImpl.h>

#include <fulmen/data/image_transforms.h>
#include <fulmen/images/images.h>

#include "support/support.h"

// scripts/test-interop compares every kind of file with Pillow's, and the transforms with torchvision's.
namespace fulmen::testing {
namespace {

using Images = Sandbox;
namespace tf = image_transforms;

/// `image` is bytes by channel, row and column.
void write_png(const fs::path& path, const torch::Tensor& image) {
  fs::create_directories(fs::absolute(path).parent_path());
  png_image png{};
  png.version = PNG_IMAGE_VERSION;
  png.height = image.size(1);
  png.width = image.size(2);
  png.format = image.size(0) == 1 ? PNG_FORMAT_GRAY : PNG_FORMAT_RGB;
  ASSERT_NE(png_image_write_to_file(&png, path.c_str(), 0, image.permute({1, 2, 0}).contiguous().data_ptr(),
                                    0, nullptr),
            0);
}

torch::Tensor gray_image(int shade, std::int64_t width = 4) {
  return torch::full({1, 3, width}, shade, torch::kByte);
}

TEST_F(Images, AFileIsReadWholeOrNamed) {
  const torch::Tensor image = torch::randint(256, {3, 5, 7}, torch::kByte);
  write_png("really-png.jpg", image);
  EXPECT_TRUE(read_image("really-png.jpg").equal(image));
  EXPECT_ERROR("5 by 7 pixels are past the limit of 34", read_image("really-png.jpg", {.max_pixels = 34}));
  const std::string bytes = read_text("really-png.jpg");
  for (std::size_t length = 0; length < bytes.size(); ++length) {
    write_text("cut.png", bytes.substr(0, length));
    if (length + 12 >= bytes.size()) {  // Only the last chunk is missing, which holds nothing.
      EXPECT_TRUE(read_image("cut.png").equal(image));
    } else {
      EXPECT_ERROR("cannot read \"cut.png\"", read_image("cut.png"));
    }
  }
  write_text("bad.jpg", "\xff\xd8\xff\xe0 nothing");
  EXPECT_ERROR("cannot read \"bad.jpg\": it is damaged", read_image("bad.jpg"));
}

TEST_F(Images, AFolderHasAClassForEachOfItsFolders) {
  write_png("pets/cat/b.PNG", gray_image(1));
  write_png("pets/cat/a/z.png", gray_image(2, 9));
  write_png("pets/Dog/x.png", gray_image(3));
  write_png("pets/.ipynb_checkpoints/x.png", gray_image(4));
  for (const char* stray : {".DS_Store", "cat/._b.PNG", "cat/Thumbs.db", "cat/old.bmp"})
    write_text(fs::path("pets") / stray, "?");
  EXPECT_ERROR("neither JPEG nor PNG: \"pets/cat/old.bmp\"", ImageFolder("pets"));
  fs::remove("pets/cat/old.bmp");
  const ImageFolder folder("pets");
  EXPECT_EQ(folder.classes, (std::vector<std::string>{"Dog", "cat"}));
  const auto loader = image_folder_loader(folder, {.batch_size = 3}, {.mode = ImageMode::gray});
  EXPECT_ERROR("resize them with transform_loader", loader.epoch().begin());
  const Example batch =
      *transform_loader(loader,
                        [](const Example& one) { return Example(tf::resize(one.data, {1, 1}), one.target); })
           .epoch()
           .begin();
  EXPECT_TRUE(batch.data.flatten().equal(torch::tensor({3, 1, 2}, torch::kByte)));
  EXPECT_TRUE(batch.target.equal(torch::tensor({0, 1, 1})));

  EXPECT_EQ(ImageFolder("pets", {"ant", "cat", "Dog"}).targets, (std::vector<std::int64_t>{2, 1, 1}));
  EXPECT_ERROR("\"pets/Dog\" is none of the known classes (cat)", ImageFolder("pets", {"cat"}));
  EXPECT_ERROR("has no folders", ImageFolder("pets/Dog"));
  fs::create_directory("pets/eel");
  EXPECT_ERROR("\"pets/eel\" has no JPEG or PNG file", ImageFolder("pets"));
  fs::create_directory_symlink("..", "pets/cat/a/loop");
  EXPECT_ERROR("leads back", ImageFolder("pets"));
}

TEST_F(Images, SplitsAreNoClasses) {
  for (const char* file :
       {"pets/train/cat/a.png", "pets/val/cat/a.png", "things/bus/a.png", "things/train/a.png"})
    write_png(file, gray_image(1));
  EXPECT_ERROR("which would be read as classes", ImageFolder("pets"));
  EXPECT_EQ(ImageFolder("things").classes.back(), "train");
  EXPECT_ERROR("past the limit of 100 million pixels", tf::resize(torch::zeros({3, 1, 30'000}), 256));
}

TEST_F(Images, TransformsCutFlipAndScale) {
  const torch::Tensor image = torch::arange(15, torch::kByte).view({1, 3, 5});
  const at::Generator generator = at::detail::createCPUGenerator(1);
  EXPECT_EQ(tf::resize(image, 6).sizes(), (at::IntArrayRef{1, 6, 10}));
  EXPECT_TRUE(tf::center_crop(image, {1, 3}).flatten().equal(torch::tensor({6, 7, 8}, torch::kByte)));
  EXPECT_EQ(tf::random_horizontal_flip(image, generator, 1).flatten()[0].item<int>(), 4);
  EXPECT_EQ(tf::random_vertical_flip(image, generator, 1).flatten()[0].item<int>(), 10);
  EXPECT_NEAR(tf::normalize(tf::to_float(gray_image(51)), {0.5}, {0.1}).max().item<double>(), -3, 1e-6);
  EXPECT_ERROR("call to_float first", tf::normalize(image, {0.5}, {0.1}));
  EXPECT_ERROR("mean has 3 values", tf::normalize(tf::to_float(image), {0, 0, 0}, {1}));
  EXPECT_ERROR("has no part of 4 by 4", tf::random_crop(image, 4, generator));
  EXPECT_ERROR("it needs channels", tf::resize(image[0], 2));
}

}  // namespace
}  // namespace fulmen::testing
