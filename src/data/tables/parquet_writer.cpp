#include <arrow/builder.h>
#include <arrow/io/memory.h>
#include <arrow/table.h>
#include <parquet/arrow/writer.h>

#include <fulmen/arrow/table.h>

#include "base/core/files.h"
#include "data/tables/arrow_results.h"

namespace fulmen {
namespace {

template <class Builder>
std::shared_ptr<arrow::Array> array_of(const at::Tensor& numbers) {
  using Number = Builder::value_type;
  const at::Tensor plain = numbers.to(at::kCPU, c10::CppTypeToScalarType<Number>::value).contiguous();
  Builder builder;
  detail::expect_ok(builder.AppendValues(plain.const_data_ptr<Number>(), plain.numel()));
  return detail::value_of(builder.Finish());
}

std::shared_ptr<arrow::Array> array_of(const TableColumn& column) {
  if (!column.numbers.defined()) {
    arrow::StringBuilder builder;
    detail::expect_ok(builder.AppendValues(column.text));
    return detail::value_of(builder.Finish());
  }
  if (column.numbers.dim() != 1 || column.numbers.is_complex()) {
    throw Error("write_parquet: the column ", column.name, " is ", detail::tensor_text(column.numbers),
                "; give it one real number for each row");
  }
  if (!column.numbers.is_floating_point()) return array_of<arrow::Int64Builder>(column.numbers);
  return column.numbers.scalar_type() == at::kDouble ? array_of<arrow::DoubleBuilder>(column.numbers)
                                                     : array_of<arrow::FloatBuilder>(column.numbers);
}

}  // namespace

void write_parquet(const std::vector<TableColumn>& columns, const std::filesystem::path& path) {
  arrow::FieldVector fields;
  arrow::ArrayVector arrays;
  for (const TableColumn& column : columns)
    fields.push_back(arrow::field(column.name, arrays.emplace_back(array_of(column))->type()));
  const auto table = arrow::Table::Make(arrow::schema(fields), arrays);
  detail::expect_ok(table->Validate());
  const auto bytes = detail::value_of(arrow::io::BufferOutputStream::Create());
  detail::expect_ok(parquet::arrow::WriteTable(*table, arrow::default_memory_pool(), bytes));
  detail::write_file(path, std::string_view(*detail::value_of(bytes->Finish())));
}

}  // namespace fulmen
