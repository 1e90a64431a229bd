#include <random>

#include <fulmen/arrow/table.h>

#include "support/support.h"

// scripts/test-interop reads the CSV, Parquet and Arrow files that pandas and pyarrow write.
namespace fulmen::testing {
namespace {

using Tables = Sandbox;
using Names = std::vector<std::string>;

Table table_of(const std::string& text, const TableOptions& options = {}) {
  write_text("t.csv", text);
  return read_table("t.csv", options);
}

void expect_houses(const Table& table) {
  EXPECT_TRUE(table.numbers({"rooms", "area"}).equal(torch::tensor({{3.0F, 70.5F}, {2.0F, -1e3F}})));
  const auto [numbers, names] = table.classes("district");
  EXPECT_EQ(names, (Names{"Nörd", "old,\n\"town\""}));
  EXPECT_TRUE(numbers.equal(torch::tensor({1, 0})));
}

TEST_F(Tables, AnyWayOfSavingGivesTheSame) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed): the cases must repeat.
  const auto one_of = [&](const Names& choices) { return choices[random() % choices.size()]; };
  for (int round = 0; round < 200; ++round) {
    const std::string between = one_of({",", ";", "\t"});
    const std::string end = one_of({"\n", "\r\n", "\r"});
    const auto row = [&](const std::string& a, const std::string& b, const std::string& c) {
      const std::string blank = one_of({"", "", end, "  " + end, detail::concat(between, between, end)});
      return detail::concat(blank, a, between, b, between, c, end);
    };
    std::string text = one_of({"", "\ufeff"});
    text += row(one_of({"rooms", " Rooms ", "\"ROOMS\""}), "area", "district");
    text += row(one_of({"3", "+3", " 3.0"}), "70.5", "\"old," + end + R"(""town""")");
    text += row("\"2\"", one_of({"-1000", "-1E3"}), one_of({"Nörd", " Nörd\u00a0"}));
    if (random() % 2 == 0) text.resize(text.size() - end.size());
    SCOPED_TRACE(text);
    expect_houses(table_of(text));
  }
}

TEST_F(Tables, AnAmbiguousFileNamesTheOptionThatSettlesIt) {
  const std::string rows = "3;70,5;\"old,\n\"\"town\"\"\"\n2;-1000;Nörd\n";
  const std::string clean = "rooms;area;district\n" + rows;
  EXPECT_ERROR(R"(row 2, column "area": "70,5" is not a number; for decimal commas set decimal_point)",
               table_of(clean).numbers({"area"}));
  expect_houses(table_of(clean, {.decimal_point = ","}));
  EXPECT_ERROR("set skip_rows for a title", table_of("Houses\n\n" + clean));
  EXPECT_ERROR("if row 3 is the header, set skip_rows to 2",
               table_of("Houses;;\n;;\n" + clean).numbers({"rooms"}));
  expect_houses(table_of("Houses\n\n" + clean, {.decimal_point = ",", .skip_rows = 1}));
  expect_houses(table_of(rows, {.column_names = {"rooms", "area", "district"}, .decimal_point = ","}));
  EXPECT_ERROR(R"(last row, 4, starts with "Total"; set skip_footer)", table_of(clean + ";Total;5\n\n"));
  expect_houses(table_of(clean + "Total;5;\r\n;;\r\nA note\r\n", {.decimal_point = ",", .skip_footer = 2}));
  EXPECT_EQ(table_of(clean + "Total;5;\n", {.skip_footer = 0}).num_rows(), 3);
  EXPECT_EQ(table_of(clean + "\ufeff" + clean).num_rows(), 4);
  for (const char* bare :
       {"5.1,3.5,setosa\n4.9,3.0,setosa\n", "39,Clerk,Male\n50,Cook,Female\n", "p,x\ne,x\np,b\n"}) {
    EXPECT_ERROR("looks like data; if it is, set column_names", table_of(bare));
    EXPECT_EQ(table_of(bare, {.header = false}).num_rows(), table_of(bare, {.header = true}).num_rows() + 1);
  }

  EXPECT_ERROR("line 2, \"N?rd\", is not UTF-8; set encoding", table_of("a\nN\xf6rd\n"));
  EXPECT_EQ(table_of("a\nN\xf6rd\n", {.encoding = "windows-1252"}).classes("a").names, Names{"Nörd"});
  const std::string wide("\xff\xfez\0\n\0x\0", 8);
  EXPECT_ERROR("set encoding to \"UTF-16\"", table_of(wide));
  EXPECT_EQ(table_of(wide, {.encoding = "UTF-16"}).classes("z").names, Names{"x"});

  EXPECT_ERROR("set delimiter", table_of("a,b;c\n1,5;2\n"));
  EXPECT_EQ(table_of("a|b\n1|2\n", {.delimiter = "|"}).numbers({"b"}).item<int>(), 2);
  EXPECT_ERROR("\"1.234\" may have a point between its thousands",
               table_of("a;b\n1.234;0,5\n").numbers({"a"}));
  EXPECT_ERROR("\"1.23\" is not a number", table_of("a\n1.23\n", {.decimal_point = ","}).numbers({"a"}));
  const std::string grouped = "a;b\n950;1\n1.250;2\n2.100;3\n";
  EXPECT_ERROR("row 3, column \"a\": \"1.250\" may have a point between its thousands",
               table_of(grouped).numbers({"a"}));
  EXPECT_EQ(table_of(grouped, {.decimal_point = ","}).numbers({"a"}).sum().item<double>(), 4300);
  EXPECT_EQ(table_of(grouped + "0.5;4\n").numbers({"a"})[1].item<double>(), 1.25);
}

TEST_F(Tables, WhatParsesAndMayBeWrongIsReported) {
  const std::string unquoted = "text\tlabel\n\"Hello\t0\nplain\t1\nend\" he said\t0\n";
  EXPECT_ERROR("a quote in row 2 seems to take in the rows below it", table_of(unquoted));
  EXPECT_EQ(table_of(unquoted, {.quoting = false}).num_rows(), 3);
  EXPECT_EQ(table_of(unquoted, {.quoting = true}).num_rows(), 1);

  EXPECT_EQ(table_of("a,b\n1,2\n\n3,4\n,\n").num_rows(), 2);
  EXPECT_EQ(said("rows of empty cells"), 0);
  EXPECT_EQ(table_of("a,b\n1,2\n,\n3,4\n").num_rows(), 2);
  EXPECT_EQ(said("rows of empty cells"), 1);
  EXPECT_EQ(table_of("a,b\n1,2\n,\n\n \n3,4\n,\n", {.keep_empty_rows = true}).text("a"),
            (Names{"1", "", "3"}));
  EXPECT_ERROR("seems to take in the rows", table_of("text,label\n\"Hello,0\n5 ft 3\",1\n"));

  std::string late_comma = "a;b\n";
  for (int row = 0; row < 100; ++row) late_comma += "1;1.234\n";
  EXPECT_ERROR("between its thousands", table_of(late_comma).numbers({"b"}));
  EXPECT_ERROR("between its thousands", table_of(late_comma + "0,5;1\n").numbers({"b"}));

  EXPECT_ERROR("\"-999.0\" is missing", table_of("a\n-999.0\n", {.missing_values = {"-999"}}).numbers({"a"}));
  write_parquet({{.name = "a", .numbers = torch::tensor({1.0F, -999.9F})}}, "floats.parquet");
  EXPECT_ERROR("is missing", read_table("floats.parquet", {.missing_values = {"-999.9"}}).numbers({"a"}));
  EXPECT_ERROR("whole numbers have no NaN",
               table_of("a,b\n,1\n2,1\n").numbers({"a"}, {.allow_missing = true, .dtype = at::kLong}));
  EXPECT_EQ(table_of("a, \"b\"\n1, \"True\"\n2,true\n").classes("b").names, Names{"true"});
  EXPECT_ERROR("compressed with bzip2", table_of("BZh91AY"));

  fs::create_directories("set/year=1");
  write_text("set/test-0.csv", "a\n1\n");
  write_text("set/year=1/train-0.csv", "a,b\n1,2\n");
  EXPECT_ERROR("would be read as one set of data", read_table("set/"));
  fs::rename("set/test-0.csv", "set/train-1.csv");
  read_table("set/");
  fs::create_directory("set/_delta_log");
  EXPECT_ERROR("is a Delta Lake table", read_table("set"));
  for (const char* part : {"is not read as a column", "the column \"b\" of"})
    EXPECT_EQ(said(part), 1) << part;
}

TEST_F(Tables, OrdinaryLayoutsGiveTheSame) {
  for (const char* text : {
           "a    b\n  1  2.5\n 3   4\n",
           "a,b,\n1,2.5\n3,4\n",
           "a,b\n1,2.5,\n3,4,\n",
           "\"a\",\"b\"\n\"x\",1,2.5\n\"y\",3,4\n",
           "\"a\" \"b\"\n\"1\" 1 2.5\n\"2\" 3 4\n",
           "# made by \"me; today\n# units: m, s\na,b\n1,2.5\n#skipped\n3,4\n",
           "# a note\n# a,b\n1,2.5\n3,4\n",
           "sep=|\r\na|b\r\n1|2.5\r\n3|4\r\n",
           "{\"a\": 1, \"b\": 2.5}\n{\"b\": 4, \"a\": 3}\n",
       }) {
    SCOPED_TRACE(text);
    const Table table = table_of(text);
    EXPECT_EQ(table.data_columns(), (Names{"a", "b"}));
    EXPECT_TRUE(table.numbers({"a", "b"}).equal(torch::tensor({{1.0F, 2.5F}, {3.0F, 4.0F}})));
  }
  EXPECT_EQ(table_of("#,colour\n1,\"x\n# y\"\n#2,z\n").text("#"), (Names{"1", "#2"}));
  EXPECT_EQ(table_of("full name\nAda King\n").column_names(), Names{"full name"});
  EXPECT_ERROR("it is an HDF5 file", table_of("\x89HDF\r\n"));
  EXPECT_ERROR("in none of the formats", table_of({"\xf3\1\0\2", 4}));
}

TEST_F(Tables, WholeNumbersStayExact) {
  const Table table = table_of("id,part\n9007199254740995,1.5\n3.0,1\n");
  EXPECT_TRUE(table.numbers({"id"}, {.dtype = torch::kLong})
                  .flatten()
                  .equal(torch::tensor(std::vector<std::int64_t>{(1LL << 53) + 3, 3})));
  EXPECT_ERROR("\"1.5\" is no whole number", table.numbers({"part"}, {.dtype = torch::kLong}));
}

TEST_F(Tables, ABadCellIsNamedWithItsPlace) {
  const Table table = table_of("\na,b,c,d\n1,NA,x,1e50\n\n \n,2,,0\n");
  EXPECT_EQ(table.num_rows(), 2);
  EXPECT_ERROR(R"(in "t.csv", row 6, column "a": the value is missing)", table.numbers({"a"}));
  EXPECT_ERROR(R"(row 3, column "b": "NA" is missing)", table.numbers({"b"}));
  EXPECT_ERROR(R"(row 3, column "c": "x" is not a number)", table.numbers({"c"}, {.allow_missing = true}));
  EXPECT_ERROR(R"(row 6, column "c": the class is missing)", table.classes("c"));
  EXPECT_ERROR("1e+50 is too large for float32", table.numbers({"d"}));
  EXPECT_EQ(table.numbers({"d"}, {.dtype = torch::kDouble})[0].item<double>(), 1e50);
  EXPECT_TRUE(table.numbers({"a", "b"}, {.allow_missing = true})
                  .nan_to_num(9)
                  .equal(torch::tensor({{1.0F, 9.0F}, {9.0F, 2.0F}})));
  EXPECT_ERROR(R"(no column "e" among (a, b, c, d))", table.numbers({"e"}));
  EXPECT_ERROR("row 3", table_of("a\n1\n\"\"\n\n2\n").numbers({"a"}));
  EXPECT_TRUE(table_of("a\n?\n", {.missing_values = {"?"}})
                  .numbers({"a"}, {.allow_missing = true})
                  .isnan()
                  .item<bool>());

  EXPECT_ERROR("its row 4, \"3\", has 1 cells", table_of("a,b\n1,2\n\n3\n"));
  EXPECT_ERROR("its row 2 opens a quote that is never closed", table_of("a,b\n1,\"x\n2,y\n"));
  EXPECT_ERROR("2 columns called \"a\"", table_of("a,a\n1,2\n").numbers({"a"}));
  EXPECT_ERROR("it is empty", table_of("\n"));
  EXPECT_ERROR("no rows of data", table_of("a,b"));
}

TEST_F(Tables, ALargeFileOnThreadsKeepsItsRowNumbers) {
  constexpr int rows = 400'000;
  std::string text = "a,b\n";
  for (int row = 0; row < rows; ++row)
    text += std::to_string(row) + (row % 1000 == 0 ? ",\"x\ny\"\n\n" : ",plain text\n");
  at::set_num_threads(2);
  EXPECT_TRUE(table_of(text).numbers({"a"}).flatten().equal(torch::arange(rows, torch::kFloat)));
  EXPECT_ERROR("row 400402, column \"a\": \"?\"", table_of(text + "?,z\n!,z").numbers({"a"}));
  EXPECT_ERROR("its row 400403, \"1\", has 1 cells", table_of(text + " \n1\n"));
  // Arrow's threads do not stand in the way of forking ranks.
  Adder model;
  Trainer(quiet({.devices = 2, .max_epochs = 1}))
      .fit(model, tensor_loader(table_of(text).numbers({"a"}).slice(0, 0, 2)));
  EXPECT_EQ(model.value(), 0.5);
}

TEST_F(Tables, ClassesAreSortedAndCanBeShared) {
  const Table train = table_of("n,code,flag\n10,007,True\n9,b,false\n9.0,7,TRUE\n");
  EXPECT_EQ(train.classes("n").names, (Names{"9", "10"}));
  EXPECT_TRUE(train.numbers({"flag"}).flatten().equal(torch::tensor({1.0F, 0.0F, 1.0F})));
  const Names codes = train.classes("code").names;
  EXPECT_EQ(codes, (Names{"007", "7", "b"}));
  EXPECT_EQ(table_of("code\nb\n").classes("code", codes).numbers.item<int>(), 2);
  EXPECT_ERROR(R"(row 3, column "code": "c" is none of the known classes (007, 7, b))",
               table_of("code\nb\nc\n").classes("code", codes));
  table_of("a\nNA\nnorth\nNorth\n").classes("a");
  EXPECT_EQ(said("\"NA\" is read as a class") + said("\"North\" and \"north\""), 2);
}

TEST_F(Tables, AFoldersColumnsGoByName) {
  fs::create_directory("parts");
  write_text("parts/1.csv", "a,b\n1,2\n");
  write_text("parts/2.TSV", "B\tA\n4\t3\n");
  for (const char* stray : {"._1.csv", "_SUCCESS", "3.xlsx"}) write_text(fs::path("parts") / stray, "?");
  EXPECT_TRUE(read_table("parts").numbers({"a", "b"}).flatten().equal(torch::arange(1.0, 5.0)));
  EXPECT_EQ(said("not those of tables: \"parts/3.xlsx\""), 1);
  write_text("parts/4.csv", "a\n5\n");
  EXPECT_ERROR(R"("parts/4.csv" has no column "b")", read_table("parts").numbers({"b"}));
}

}  // namespace
}  // namespace fulmen::testing
