#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace fulmen::detail {

/// A library that is opened at run time. It stays loaded, as such libraries start threads.
class SharedLibrary {
 public:
  /// `flags` are those of `dlopen`. The `remedy` ends each error about this library.
  SharedLibrary(const std::filesystem::path& file, int flags, std::string remedy);

  /// The file of the library with that soname, if this process has loaded one.
  static std::optional<std::filesystem::path> loaded(const std::string& soname);

  /// Throws if neither the library nor one that it needs has the symbol.
  template <class Signature>
  Signature* function(const char* symbol) const {
    return reinterpret_cast<Signature*>(address_of(symbol));
  }

 private:
  void* address_of(const char* symbol) const;

  std::filesystem::path file_;
  std::string remedy_;
  void* handle_;
};

}  // namespace fulmen::detail
