#include <fulmen/exported/exported_module.h>

#include "compute/exported/program_module.h"

namespace fulmen {

at::Tensor ExportedModule::forward(const at::Tensor& input) {
  const std::vector<at::Tensor> outputs = run({input});
  if (outputs.empty()) throw Error("ExportedModule: the model has no output");
  return outputs.front();
}

std::shared_ptr<ExportedModule> load_exported(const std::filesystem::path& path,
                                              const ExportedOptions& options) {
  auto module = std::make_shared<detail::ProgramModule>(path, options, /*counts_losses=*/false);
  for (const std::string& fault : {module->pitfalls().lost_input, module->pitfalls().lost_backward}) {
    if (!fault.empty()) throw Error("cannot use ", path, ": ", fault);
  }
  return module;
}

}  // namespace fulmen
