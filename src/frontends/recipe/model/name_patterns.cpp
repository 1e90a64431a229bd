#include "frontends/recipe/model/name_patterns.h"

#include <fnmatch.h>
#include <iomanip>

#include "base/core/text.h"

namespace fulmen::detail {

std::vector<at::Tensor> parameters_matching(const StateDict& parameters,
                                            const std::vector<std::string>& patterns,
                                            std::string_view option) {
  std::vector<at::Tensor> found;
  for (const std::string& pattern : patterns) {
    const std::size_t before = found.size();
    for (const auto& parameter : parameters) {
      const char* name = parameter.key().c_str();
      if (fnmatch(pattern.c_str(), name, 0) == 0 || fnmatch((pattern + ".*").c_str(), name, 0) == 0)
        found.push_back(*parameter);
    }
    if (found.size() > before) continue;
    throw Error(option, " has ", std::quoted(printable(pattern)),
                ", which matches no parameter; the model has ", printable(join(parameters.keys(), 20)));
  }
  return found;
}

}  // namespace fulmen::detail
