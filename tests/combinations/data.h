#pragma once

#include <tuple>

#include "combinations/choices.h"
#include "support/subjects.h"

namespace fulmen::testing {

struct Tokens {
  /// `mask` is 1 for each element of `y` that counts as a token.
  torch::Tensor x, y, mask;
  FULMEN_FIELDS(x, y, mask)
};
using TwoParts = std::tuple<Tokens, Tokens>;

Loader<Tokens> plain_training_data(const DataChoices& data, Trainer& trainer);
Loader<TwoParts> combined_training_data(const DataChoices& data);
Loader<Tokens> validation_data(const DataChoices& data);

}  // namespace fulmen::testing
