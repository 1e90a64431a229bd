#include "compute/runtimes/python_packages.h"

#include <dlfcn.h>
#include <vector>

#include <c10/util/StringUtil.h>

#include "base/core/environment.h"
#include "base/core/files.h"
#include "compute/runtimes/shared_library.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

/// Those of the environment whose libraries are in `lib`.
void add_site_folders(const fs::path& lib, std::vector<fs::path>& sites) {
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(lib, absent)) {
    if (entry.path().filename().string().starts_with("python3"))
      sites.push_back(entry.path() / "site-packages");
  }
}

std::vector<fs::path> site_folders() {
  std::vector<fs::path> sites;
  const std::string listed = raw_variable("PYTHONPATH");
  for (const std::string_view folder : c10::split(listed, ':')) {
    if (!folder.empty()) sites.emplace_back(folder);
  }
  if (const auto libtorch = SharedLibrary::loaded("libtorch_cpu.so")) {
    const fs::path lib = libtorch->parent_path();
    sites.push_back(lib.parent_path().parent_path());  // pip's is site-packages/torch/lib.
    add_site_folders(lib, sites);
  }
  for (const char* name : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const auto prefix = variable(name)) add_site_folders(fs::path(*prefix) / "lib", sites);
  }
  return sites;
}

}  // namespace

std::optional<fs::path> find_package(const std::string& name) {
  for (const fs::path& site : site_folders()) {
    if (std::error_code unreadable; fs::exists(site / name / "__init__.py", unreadable))
      return normal_path(site) / name;
  }
  return std::nullopt;
}

std::string version_of_package(const fs::path& folder) {
  const std::string start = folder.filename().string() + '-';
  for (const fs::path& entry : visible_entries(folder.parent_path())) {
    const std::string stem = entry.stem();
    if (entry.extension() == ".dist-info" && stem.starts_with(start)) return stem.substr(start.size());
  }
  return "unknown";
}

bool is_within_pytorch() {
  return dlsym(RTLD_DEFAULT, "Py_IsInitialized") != nullptr && SharedLibrary::loaded("libtorch_python.so");
}

}  // namespace fulmen::detail
