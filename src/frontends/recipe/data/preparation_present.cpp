#include <iomanip>
#include <numeric>

#include "base/core/text.h"
#include "frontends/recipe/data/preparation.h"
#include "frontends/recipe/model/standardization.h"

namespace fulmen::detail {
namespace {

constexpr std::size_t most_categories = 256;

at::Tensor finite_numbers(const Table& table, const std::string& column) {
  at::Tensor numbers;
  try {
    numbers = table.numbers({column}, {.allow_missing = true, .dtype = at::kDouble});
  } catch (const Error& error) {
    throw Error(error.what(), "; data.table has those options, and data.categories takes a column as text");
  }
  if (const at::Tensor rows = numbers.isinf().any(1).nonzero(); rows.numel() > 0) {
    throw Error("the column ", std::quoted(printable(column)), " is infinite in sample ",
                rows[0].item<std::int64_t>() + 1, "; mend it, or list inf in data.table.missing_values");
  }
  return numbers;
}

std::vector<std::string> frequent_values(const Table& table, const std::string& column,
                                         const at::Tensor& training_rows) {
  const Classes found = table.categories(column);
  const at::Tensor tally = found.numbers.index_select(0, training_rows).bincount({}, std::ssize(found.names));
  const auto count_of = [counts = tally.const_data_ptr<std::int64_t>()](std::size_t place) {
    return counts[place];
  };
  std::vector<std::size_t> places(found.names.size());
  std::iota(places.begin(), places.end(), 0);
  std::erase_if(places, [&](std::size_t place) { return count_of(place) == 0; });
  if (const std::size_t all = places.size(); all > most_categories) {
    std::ranges::stable_sort(places, std::greater(), count_of);
    places.resize(most_categories);
    std::erase_if(places, [&](std::size_t place) { return count_of(place) == 1; });
    std::ranges::sort(places);
    rank_zero_info(concat("the column ", std::quoted(printable(column)), " has ", all, " different texts, ",
                          places.empty()
                              ? "and none recurs, so the model gets nothing of it"
                              : concat("so only the ", places.size(), " that recur most are told apart")));
  }
  std::vector<std::string> values;
  values.reserve(places.size());
  for (const std::size_t place : places) values.push_back(found.names[place]);
  return values;
}

}  // namespace

ColumnEncoding fit_encoding(const Table& table, const std::string& column, bool is_text,
                            const at::Tensor& training_rows) {
  if (is_text || !table.has_numbers(column))
    return {.categories = frequent_values(table, column, training_rows), .mean = {}, .deviation = {}};
  const at::Tensor numbers = finite_numbers(table, column).index_select(0, training_rows);
  ScaleMeter meter;
  meter.add(numbers);
  const Scale scale = meter.scale();
  return {.categories = std::nullopt,
          .mean = scale.mean,
          .deviation = scale.deviation,
          .flags_missing = numbers.isnan().any().item<bool>()};
}

at::Tensor encoded(const Table& table, const std::string& column, const ColumnEncoding& encoding,
                   bool is_training_data) {
  if (!encoding.categories) {
    at::Tensor numbers = finite_numbers(table, column);
    if (encoding.is_raw()) return numbers;
    const at::Tensor filled =
        Scale{encoding.mean, encoding.deviation}.standardized(numbers).nan_to_num(0).to(at::kFloat);
    return encoding.flags_missing ? torch::cat({filled, numbers.isnan().to(at::kFloat)}, 1) : filled;
  }
  const std::vector<std::string>& known = *encoding.categories;
  const Classes found = table.categories(column);
  std::vector<std::int64_t> places;
  places.reserve(found.names.size());
  for (const std::string& name : found.names)
    places.push_back(std::ranges::find(known, name) - known.begin());
  std::vector<std::string> unseen = found.names;
  std::erase_if(unseen,
                [&](const std::string& name) { return name.empty() || std::ranges::count(known, name) > 0; });
  if (!is_training_data && !unseen.empty()) {
    rank_zero_warn(concat("the model knows nothing of these values in the column ",
                          std::quoted(printable(column)), ": ", printable(join(unseen, 3))));
  }
  const at::Tensor of_rows = torch::tensor(places, at::kLong).index_select(0, found.numbers);
  if (!encoding.is_raw())
    return of_rows.unsqueeze(1).eq(torch::arange(std::ssize(known), at::kLong)).to(at::kFloat);
  std::vector<double> codes = encoding.category_codes();
  double unknown = -1;
  while (std::ranges::count(codes, unknown) > 0) --unknown;
  codes.push_back(unknown);
  return torch::tensor(codes, at::kDouble).index_select(0, of_rows).unsqueeze(1);
}

}  // namespace fulmen::detail
