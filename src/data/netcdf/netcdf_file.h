#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// netCDF-C takes one call at a time in a process. Hold this for all that has to do with a `NetcdfFile`.
std::unique_lock<std::recursive_mutex> lock_netcdf();

/// A variable, for as long as its file is open.
class NetcdfVariable {
 public:
  struct Dimension {
    std::string name;
    std::int64_t size;
    bool is_unlimited;
  };

  NetcdfVariable(int group, int id);

  const std::string& name() const { return name_; }
  const std::vector<Dimension>& dimensions() const { return dimensions_; }
  /// The variable that has a dimension's values, if there is one.
  std::optional<NetcdfVariable> coordinate_of(const Dimension& dimension) const;
  bool has_numbers() const;
  /// It is empty if there is no such attribute, or if that is no text.
  std::string text(const char* attribute) const;

  /// Its values, unpacked and with NaN for those that are missing, in float32 if that holds them and else in
  /// float64. Along the `dimension`, if there is one, they are the `count` from `first` on.
  at::Tensor read(std::optional<std::size_t> dimension = {}, std::int64_t first = 0,
                  std::int64_t count = 0) const;

 private:
  std::vector<double> numbers(const char* attribute) const;
  /// `stored` is in the file's own type.
  at::Tensor decoded(const at::Tensor& stored) const;

  int group_;
  int id_;
  int type_ = 0;
  std::string name_;
  std::vector<Dimension> dimensions_;
};

/// A local file, open for reading. Its errors do not name it.
class NetcdfFile {
 public:
  explicit NetcdfFile(const std::filesystem::path& path);
  NetcdfFile(const NetcdfFile&) = delete;
  NetcdfFile& operator=(const NetcdfFile&) = delete;
  ~NetcdfFile();

  /// Throws, with the names that there are, if it has none of numbers.
  NetcdfVariable variable(const std::string& path) const;

 private:
  int id_ = -1;
};

}  // namespace fulmen::detail
