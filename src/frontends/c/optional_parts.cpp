#include "frontends/c/optional_parts.h"

#include <dlfcn.h>

#include "compute/runtimes/shared_library.h"
#include "train/runs/remote_store.h"

namespace fulmen::detail {
namespace {

const std::filesystem::path& parts_folder() {
  static const std::filesystem::path folder = [] {
    Dl_info own{};
    dladdr(reinterpret_cast<void*>(&parts_folder), &own);
    std::error_code ignored;
    return std::filesystem::weakly_canonical(own.dli_fname, ignored).parent_path() / "fulmen";
  }();
  return folder;
}

template <class Target>
Target& from_part(const std::string& part, const char* pointer, const char* need) {
  const SharedLibrary library(
      parts_folder() / ("libfulmen_" + part + ".so"), RTLD_NOW | RTLD_LOCAL,
      concat(need, ", so install a Fulmen that was built with that, with its folder lib/fulmen"));
  return **library.function<Target*>(pointer);
}

[[gnu::constructor]] void prepare_parts() {
  parts_folder();  // The library's path may be relative to a working folder that the solver will leave.
  load_remote_store = [] {
    open_remote_store = from_part<decltype(open_remote_store)>("object_store", "store_opener_for_fulmen",
                                                               "remote_dir needs Apache Arrow");
  };
}

}  // namespace

Value parse_yaml(const std::string& text) {
  return from_part<ParseYaml>("yaml", "yaml_parser_for_fulmen", "a config needs yaml-cpp")(text);
}

std::vector<ComponentKind> mlflow_kinds() {
  const auto make = [] {
    return from_part<ListKinds>("mlflow", "mlflow_kinds_for_fulmen", "MLFlowLogger needs libcurl")()
        .front()
        .make();
  };
  return {{.name = "MLFlowLogger", .make = make}};
}

}  // namespace fulmen::detail
