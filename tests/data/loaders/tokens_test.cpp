#include <fulmen/data/tokens.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using TokenFiles = Sandbox;

template <class Token>
void write_tokens(const fs::path& path, const std::vector<Token>& tokens) {
  write_text(path, {reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(Token)});
}

Example all_windows(const fs::path& path, const TokenOptions& options) {
  return *token_loader(path, options, {.batch_size = 100}).epoch().begin();
}

TEST_F(TokenFiles, WindowsStayWithinTheirFile) {
  fs::create_directory("shards");
  write_tokens<std::uint16_t>("shards/a.bin", {0, 1, 2, 3, 4, 5});
  write_tokens<std::uint16_t>("shards/b.BIN", {65535, 11, 12});
  write_tokens<std::uint16_t>("shards/c.bin", {20, 21});
  write_text("shards/meta.json", "{}");
  const Example windows = all_windows("shards", {.dtype = torch::kUInt16, .length = 2});
  EXPECT_TRUE(windows.data.equal(torch::tensor({{0, 1}, {2, 3}, {65535, 11}})));
  EXPECT_TRUE(windows.target.equal(torch::tensor({{1, 2}, {3, 4}, {11, 12}})));
  EXPECT_EQ(said("too many for \"shards/c.bin\""), 1);
  EXPECT_EQ(
      token_loader({"shards/b.BIN", "shards/a.bin"}, {.dtype = torch::kUInt16, .length = 2, .stride = 1})
          .size(),
      5);
}

TEST_F(TokenFiles, AFileMayBeLargerThanTheMemory) {
  write_tokens<std::uint32_t>("large", {7, 4'000'000'000, 1, 2});
  fs::resize_file("large", std::uint64_t{1} << 40U);  // It is sparse.
  const TokenOptions options{.dtype = torch::kUInt32, .header_bytes = 4, .length = 2};
  EXPECT_TRUE(all_windows("large", options)
                  .data[0]
                  .equal(torch::tensor({std::int64_t{4'000'000'000}, std::int64_t{1}})));
  const Example shuffled =
      *token_loader("large", options, {.batch_size = 4, .shuffle = true}).epoch().begin();
  EXPECT_TRUE(shuffled.data.equal(torch::zeros({4, 2}, torch::kLong)));
}

TEST_F(TokenFiles, MistakesAreNamed) {
  write_tokens<std::uint16_t>("t.bin", {1, 2, 9});
  write_text("empty.bin", "");
  write_tokens<std::uint32_t>("shard.bin", {20240520, 1, 0});
  EXPECT_ERROR("set header_bytes to 1024", all_windows("shard.bin", {.dtype = torch::kUInt16, .length = 1}));
  EXPECT_ERROR("set dtype", all_windows("t.bin", {.length = 2}));
  EXPECT_ERROR("length is 0", all_windows("t.bin", {.dtype = torch::kUInt16}));
  EXPECT_ERROR("its 6 bytes are no whole number of uint32",
               all_windows("t.bin", {.dtype = torch::kUInt32, .length = 1}));
  EXPECT_ERROR("must be whole numbers", all_windows("t.bin", {.dtype = torch::kHalf, .length = 1}));
  EXPECT_ERROR("lower length", all_windows("t.bin", {.dtype = torch::kUInt16, .length = 3}));
  EXPECT_ERROR("lower length", all_windows("empty.bin", {.dtype = torch::kUInt16, .length = 3}));
  EXPECT_ERROR("token 2 of \"t.bin\" is 9, and vocab_size is 9",
               all_windows("t.bin", {.dtype = torch::kUInt16, .length = 1, .vocab_size = 9}));
}

}  // namespace
}  // namespace fulmen::testing
