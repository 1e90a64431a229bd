#include "frontends/recipe/data/data_readers.h"

#include <iomanip>

#include "base/core/text.h"

namespace fulmen::detail {

std::vector<std::string> DataRequest::model_inputs() const {
  std::vector<std::string> names;
  std::ranges::transform(model.inputs(), std::back_inserter(names), &ExportedModule::Input::name);
  return names;
}

void DataRequest::expect_hidden_targets(const std::vector<std::string>& inputs,
                                        const std::vector<std::string>& targets) const {
  const auto shown = std::ranges::find_first_of(targets, inputs);
  if (shown == targets.end() || has_loss(Loss::output) || predicts ||
      std::ranges::is_permutation(inputs, targets))
    return;
  throw Error("the target ", std::quoted(printable(*shown)),
              " is among data.inputs, so the model would see its answer; take it out there");
}

void DataRequest::expect_logit_for_each(const std::vector<std::string>& classes,
                                        std::optional<std::int64_t> logits) {
  if (!logits || *logits < 2 || *logits >= std::ssize(classes)) return;
  throw Error("the model gives ", *logits, " logits, so it has none for the label ",
              std::quoted(printable(classes[*logits])), " of the classes ", printable(join(classes)),
              "; give it ", classes.size(), " outputs, or mend the labels");
}

}  // namespace fulmen::detail
