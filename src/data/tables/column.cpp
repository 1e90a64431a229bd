#include "data/tables/column.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_map>

#include <ATen/Parallel.h>
#include <arrow/array.h>
#include <arrow/compute/cast.h>
#include <arrow/extension_type.h>
#include <arrow/scalar.h>
#include <arrow/util/parallel.h>
#include <torch/types.h>

#include "data/tables/arrow_results.h"
#include "data/tables/cell_text.h"

namespace fulmen::detail {
namespace {

constexpr double missing = std::numeric_limits<double>::quiet_NaN();

/// A title with as many cells as the table has columns is taken for the header.
std::string hint_at_later_header(const TableFile& file, const std::string& name) {
  constexpr std::int64_t searched_rows = 20;
  for (std::int64_t row = 0; row < std::min(file.cells->num_rows(), searched_rows); ++row) {
    for (const auto& column : file.cells->columns()) {
      if (lower_case(name_in(value_of(column->GetScalar(row))->ToString())) != name) continue;
      return concat("; if row ", file.row_number(row), " is the header, set skip_rows to ",
                    file.row_number(row) - 1);
    }
  }
  return {};
}

std::size_t find_column(const TableFile& file, const std::string& given) {
  const std::string name = name_in(given);
  const std::string lowered = lower_case(name);
  std::vector<std::size_t> found;
  for (auto [entry, end] = file.places.equal_range(lowered); entry != end; ++entry)
    found.push_back(entry->second);
  const auto is_exact = [&](std::size_t place) { return file.names[place] == name; };
  if (std::ranges::any_of(found, is_exact)) std::erase_if(found, std::not_fn(is_exact));
  if (found.size() == 1) return found.front();
  if (!found.empty())
    throw Error("the table ", file.path, " has ", found.size(), " columns called ", shown_cell(name),
                "; rename all but one");
  throw Error("the table ", file.path, " has no column ", shown_cell(name), " among (",
              printable(join(file.names, 100)), ")",
              file.blank_rows.empty() ? "" : hint_at_later_header(file, lowered));
}

/// The type of the values, however they are stored.
std::shared_ptr<arrow::DataType> plain_type(std::shared_ptr<arrow::DataType> type) {
  if (type->id() == arrow::Type::DICTIONARY)
    return plain_type(static_cast<const arrow::DictionaryType&>(*type).value_type());
  if (type->id() == arrow::Type::EXTENSION)
    return plain_type(static_cast<const arrow::ExtensionType&>(*type).storage_type());
  return type;
}

bool holds_numbers(const std::shared_ptr<arrow::DataType>& type) {
  const arrow::Type::type id = plain_type(type)->id();
  return arrow::is_numeric(id) || arrow::is_decimal(id) || id == arrow::Type::BOOL || id == arrow::Type::NA;
}

bool holds_text(const std::shared_ptr<arrow::DataType>& type) {
  const arrow::Type::type id = plain_type(type)->id();
  return arrow::is_base_binary_like(id) || arrow::is_binary_view_like(id);
}

bool holds_lists_of_numbers(const std::shared_ptr<arrow::DataType>& type) {
  const std::shared_ptr<arrow::DataType> plain = plain_type(type);
  return arrow::is_list(plain->id()) && holds_numbers(plain->field(0)->type());
}

std::string_view text_at(const arrow::StringArray& cells, std::int64_t place) {
  return cells.IsNull(place) ? std::string_view() : unpadded(cells.GetView(place));
}

}  // namespace

Column::Column(const TableFile& file, const std::string& name)
    : file_(file), index_(find_column(file, name)), cells_(file.cells->column(static_cast<int>(index_))) {
  const std::shared_ptr<arrow::DataType> type = plain_type(cells_->type());
  const bool is_float32 =
      (holds_lists_of_numbers(type) ? plain_type(type->field(0)->type()) : type)->id() == arrow::Type::FLOAT;
  for (const std::string& text : file.options.missing_values) {
    if (const std::optional<double> number = number_in(text))
      missing_numbers_.push_back(is_float32 ? static_cast<float>(*number) : *number);
  }
}

template <class Array, class Visit>
void Column::for_each_cell(const std::shared_ptr<arrow::DataType>& type, Threads threads,
                           const Visit& visit) const {
  // A safe cast would refuse the whole numbers that a float64 rounds.
  arrow::compute::CastOptions casting;
  casting.allow_float_truncate = true;
  const std::vector<std::int64_t>& blanks = file_.blank_rows;
  std::vector<std::int64_t> first_rows = {0};
  for (const auto& chunk : cells_->chunks()) first_rows.push_back(first_rows.back() + chunk->length());
  const auto visit_chunk = [&](std::int64_t chunk) {
    const auto cast = std::static_pointer_cast<Array>(
        value_of(arrow::compute::Cast(*cells_->chunks()[chunk], type, casting)));
    auto blank = std::ranges::lower_bound(blanks, first_rows[chunk]);
    for (std::int64_t row = first_rows[chunk]; row < first_rows[chunk + 1]; ++row) {
      if (blank != blanks.end() && *blank == row) {
        ++blank;
      } else {
        visit(*cast, Place{row - first_rows[chunk], row, row - (blank - blanks.begin())});
      }
    }
  };
  std::vector<std::exception_ptr> errors(cells_->chunks().size());
  const bool is_worth_threads =
      threads == Threads::all && cells_->length() > 10'000 && at::get_num_threads() > 1;
  expect_ok(arrow::internal::OptionalParallelFor(is_worth_threads, cells_->num_chunks(), [&](int chunk) {
    try {
      visit_chunk(chunk);
    } catch (...) {
      errors[chunk] = std::current_exception();
    }
    return arrow::Status::OK();
  }));
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

std::int64_t Column::width() const {
  if (!holds_lists_of_numbers(cells_->type())) return 1;
  for (std::int64_t row = 0; row < cells_->length(); ++row) {
    const auto cell = value_of(arrow::compute::Cast(
        cells_->Slice(row, 1), arrow::large_list(arrow::float64()), arrow::compute::CastOptions::Unsafe()));
    const auto list =
        std::static_pointer_cast<arrow::BaseListScalar>(value_of(cell.chunked_array()->GetScalar(0)));
    if (list->is_valid) return list->value->length();
  }
  refuse(0, "it and all other lists are missing, so their length is not known; leave the column out");
}

template <class Number>
void Column::write(const at::Tensor& into, const NumberOptions& options) const {
  auto* const first = into.data_ptr<Number>();
  const at::IntArrayRef strides = into.strides();
  const auto put = [&](const Place& place, std::int64_t item, double number, std::string_view text = {}) {
    first[(place.sample * strides[0]) + (item * strides[1])] =
        static_cast<Number>(checked(number, text, place.row, options));
  };
  const auto number_at = [](const arrow::DoubleArray& cells, std::int64_t i) {
    return cells.IsNull(i) ? missing : cells.Value(i);
  };
  if (holds_numbers(cells_->type())) {
    for_each_cell<arrow::DoubleArray>(
        arrow::float64(), Threads::all,
        [&](const auto& cells, const Place& place) { put(place, 0, number_at(cells, place.in_chunk)); });
  } else if (holds_text(cells_->type())) {
    // Most cells are plain numbers, which need none of the checks of the others.
    const bool is_plain = file_.options.missing_values.empty() && file_.options.decimal_point != "," &&
                          !file_.has_decimal_commas;
    for_each_cell<arrow::StringArray>(
        arrow::utf8(), Threads::all, [&](const auto& cells, const Place& place) {
          std::string_view text = cells.GetView(place.in_chunk);
          const std::optional<double> plain =
              is_plain && cells.IsValid(place.in_chunk) ? number_in(text) : std::nullopt;
          if (!plain) text = text_at(cells, place.in_chunk);
          put(place, 0, plain ? *plain : parsed(text, place.row), text);
        });
    expect_no_thousands_points();
  } else if (holds_lists_of_numbers(cells_->type())) {
    for_each_cell<arrow::LargeListArray>(
        arrow::large_list(arrow::float64()), Threads::all, [&](const auto& cells, const Place& place) {
          const bool is_there = cells.IsValid(place.in_chunk);
          if (const std::int64_t length = cells.value_length(place.in_chunk);
              is_there && length != into.size(1)) {
            refuse(place.row, concat("the list has ", length, " numbers, and those before it have ",
                                     into.size(1), "; make them equally long"));
          }
          const auto& items = static_cast<const arrow::DoubleArray&>(*cells.values());
          for (std::int64_t item = 0; item < into.size(1); ++item) {
            put(place, item,
                is_there ? number_at(items, cells.value_offset(place.in_chunk) + item) : missing);
          }
        });
  } else {
    refuse_type("numbers or lists of numbers");
  }
}

void Column::write_numbers(const at::Tensor& into, const NumberOptions& options) const {
  if (into.size(1) != 1 && !holds_lists_of_numbers(cells_->type()))
    refuse_type("lists, as in the first file");
  if (into.scalar_type() == at::kLong) {
    write_whole_numbers(into);
  } else if (into.scalar_type() == at::kFloat) {
    write<float>(into, options);
  } else {
    write<double>(into, options);
  }
}

void Column::write_whole_numbers(const at::Tensor& into) const {
  constexpr double most_exact = 9007199254740992.0;
  const at::Tensor rounded = torch::empty(into.sizes(), at::kDouble);
  write<double>(rounded, {.dtype = at::kLong});
  const bool is_list = holds_lists_of_numbers(cells_->type());
  if (is_list && (rounded.ne(rounded.round()) | rounded.abs().ge(most_exact)).any().item<bool>())
    refuse_type("whole numbers below 2^53, or to one column for each");
  into.copy_(rounded);
  if (is_list) return;
  const auto reals = rounded.accessor<double, 2>();
  auto wholes = into.accessor<std::int64_t, 2>();
  for_each_cell<arrow::StringArray>(arrow::utf8(), Threads::all, [&](const auto& cells, const Place& place) {
    const double real = reals[place.sample][0];
    if (real == std::round(real) && std::abs(real) < most_exact) return;
    const std::string text(text_at(cells, place.in_chunk));
    const std::optional<std::int64_t> exact = parse_number<std::int64_t>(text);
    if (!exact) refuse(place.row, shown_cell(text) + " is no whole number that int64 holds exactly; mend it");
    wholes[place.sample][0] = exact.value_or(0);
  });
}

void Column::expect_no_thousands_points() const {
  if (!file_.may_group_thousands) return;
  std::optional<std::pair<std::int64_t, std::string>> pointed;
  bool has_bare = false;
  for_each_cell<arrow::StringArray>(arrow::utf8(), Threads::one, [&](const auto& cells, const Place& place) {
    const std::string_view text = text_at(cells, place.in_chunk);
    const bool has_point = text.find('.') != std::string_view::npos;
    has_bare = has_bare || (!has_point && number_in(text));
    if (has_point && (!pointed || (text.ends_with('0') && !pointed->second.ends_with('0'))))
      pointed.emplace(place.row, text);
  });
  // Programs write tabs too, but none writes both 950 and 1.250.
  if (!pointed || (file_.delimiter == '\t' && (!has_bare || !pointed->second.ends_with('0')))) return;
  refuse(
      pointed->first,
      shown_cell(pointed->second) +
          R"( may have a point between its thousands; if so, set decimal_point to ",", and otherwise to ".")");
}

bool Column::has_numbers() const {
  if (!holds_text(cells_->type()))
    return holds_numbers(cells_->type()) || holds_lists_of_numbers(cells_->type());
  constexpr std::size_t enough = 1000;
  std::set<std::string, std::less<>> numbers;
  std::set<std::string, std::less<>> words;
  for_each_cell<arrow::StringArray>(arrow::utf8(), Threads::one, [&](const auto& cells, const Place& place) {
    if (numbers.size() + words.size() >= enough) return;
    const std::string_view text = text_at(cells, place.in_chunk);
    if (numbers.contains(text) || words.contains(text) || is_declared_missing(text) || spells_missing(text))
      return;
    (is_written_as_number(text) || truth_in(text) ? numbers : words).emplace(text);
  });
  if (words.empty() || numbers.empty()) return words.empty();
  const auto is_sign = [](const std::string& word) {
    return !has_letters(word) && word.find_first_of("0123456789") == std::string::npos;
  };
  return std::ranges::all_of(words, is_sign) || numbers.size() > 10 * words.size();
}

std::vector<std::string> Column::text() const {
  if (arrow::is_nested(plain_type(cells_->type())->id())) refuse_type("text or numbers");
  std::vector<std::string> all(static_cast<std::size_t>(file_.num_rows()));
  for_each_cell<arrow::StringArray>(arrow::utf8(), Threads::all, [&](const auto& cells, const Place& place) {
    if (cells.IsValid(place.in_chunk)) all[place.sample] = cells.GetView(place.in_chunk);
  });
  return all;
}

double Column::parsed(std::string_view text, std::int64_t row) const {
  if (is_declared_missing(text)) return missing;
  const std::string& point = file_.options.decimal_point;
  if (const std::optional<double> number = number_in(text, point.empty() ? '.' : point.front())) {
    if (point.empty() && file_.has_decimal_commas && may_have_thousands_point(text)) {
      refuse(row, shown_cell(text) +
                      " may have a point between its thousands, as other cells have decimal commas; "
                      "remove it, or set decimal_point to \".\"");
    }
    return *number;
  }
  if (const std::optional<double> grouped = point == "," ? number_with_thousands_points(text) : std::nullopt)
    return *grouped;
  if (const std::optional<bool> truth = truth_in(text)) return *truth ? 1 : 0;
  if (spells_missing(text)) return missing;
  if (point.empty() && has_decimal_comma(text)) {
    refuse(
        row,
        shown_cell(text) +
            R"( is not a number; for decimal commas set decimal_point to ",", and remove commas between thousands)");
  }
  refuse(row, shown_cell(text) +
                  " is not a number; mend it, list it in missing_values, or read the column as classes");
}

inline double Column::checked(double number, std::string_view text, std::int64_t row,
                              const NumberOptions& options) const {
  if (std::ranges::count(missing_numbers_, number) > 0) number = missing;
  if (std::isnan(number) && !options.allow_missing) {
    refuse(row, concat(text.empty() ? "the value" : shown_cell(text), " is missing; fill it in, ",
                       options.dtype == at::kLong ? "as whole numbers have no NaN"
                                                  : "or set allow_missing to get NaN"));
  }
  if (options.dtype == at::kFloat && std::abs(number) > std::numeric_limits<float>::max() &&
      std::isfinite(number)) {
    refuse(row, number_text(number) + " is too large for float32; set dtype to torch::kDouble");
  }
  return number;
}

at::Tensor Column::classes(const std::function<std::int64_t(std::string_view)>& number_of,
                           const std::string& unknown, bool allow_missing) const {
  const arrow::Type::type id = plain_type(cells_->type())->id();
  if (arrow::is_nested(id)) refuse_type("text or numbers");
  at::Tensor numbers = torch::empty({file_.num_rows()}, at::kLong);
  auto* classes = numbers.data_ptr<std::int64_t>();
  std::unordered_map<std::string, std::int64_t> seen;
  for_each_cell<arrow::StringArray>(arrow::utf8(), Threads::one, [&](const auto& cells, const Place& place) {
    const auto [entry, is_new] = seen.try_emplace(std::string(text_at(cells, place.in_chunk)));
    auto& [text, number] = *entry;
    const bool is_missing =
        is_new && (is_declared_missing(text) || (arrow::is_floating(id) && text == "nan"));
    if (is_missing && !allow_missing) {
      refuse(place.row, concat(text.empty() ? "the class" : shown_cell(text),
                               " is missing; fill it in, or remove the row"));
    }
    if (is_new) number = number_of(is_missing ? "" : text);
    if (number < 0) refuse(place.row, shown_cell(text) + unknown);
    classes[place.sample] = number;
  });
  return numbers;
}

bool Column::is_declared_missing(std::string_view text) const {
  return text.empty() || std::ranges::count(file_.options.missing_values, text) > 0 ||
         (!missing_numbers_.empty() &&
          std::ranges::count(missing_numbers_, number_in(text).value_or(missing)) > 0);
}

void Column::refuse(std::int64_t row, const std::string& fault) const {
  throw Error("in ", file_.path, ", row ", file_.row_number(row), ", column ",
              shown_cell(file_.names[index_]), ": ", fault);
}

void Column::refuse_type(std::string_view wanted) const {
  throw Error("in ", file_.path, ", the column ", shown_cell(file_.names[index_]), " has the type ",
              printable(cells_->type()->ToString()), "; convert it to ", wanted);
}

}  // namespace fulmen::detail
