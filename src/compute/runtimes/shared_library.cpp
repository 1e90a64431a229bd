#include "compute/runtimes/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include <c10/util/Type.h>

#include <fulmen/core/error.h>

namespace fulmen::detail {

SharedLibrary::SharedLibrary(const std::filesystem::path& file, int flags, std::string remedy)
    : file_(file), remedy_(std::move(remedy)), handle_(dlopen(file.c_str(), flags)) {
  if (handle_ == nullptr) throw Error("cannot load ", file_, " (", dlerror(), "); ", remedy_);
}

std::optional<std::filesystem::path> SharedLibrary::loaded(const std::string& soname) {
  void* const handle = dlopen(soname.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return std::nullopt;
  link_map* entry = nullptr;
  dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&entry));
  dlclose(handle);
  return std::filesystem::weakly_canonical(entry->l_name);
}

void* SharedLibrary::address_of(const char* symbol) const {
  void* const address = dlsym(handle_, symbol);
  if (address == nullptr) throw Error("the library ", file_, " lacks ", c10::demangle(symbol), "; ", remedy_);
  return address;
}

}  // namespace fulmen::detail
