#pragma once

#include <filesystem>
#include <set>
#include <string>

#include <gtest/gtest.h>

#include "support/subjects.h"

namespace fulmen::testing {

/// Runs each test in an empty folder of its own, seeded, on one thread, with its messages kept.
class Sandbox : public ::testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// The messages that contain `part`, from this process and the ranks that it forked.
  int said(const std::string& part) const;

 private:
  fs::path folder_;
};

::testing::AssertionResult contains(const std::string& text, const std::string& part);
#define EXPECT_ERROR(part, ...) EXPECT_TRUE(contains(error_of([&] { __VA_ARGS__; }), part))

fs::path data_file(const std::string& name);
std::string read_text(const fs::path& path);
void write_text(const fs::path& path, const std::string& text);
/// A file of torch.save's older format around the opcodes of a pickle. By default it has no storages.
void write_legacy(const fs::path& path, const std::string& opcodes, const std::string& storages = "\x80\2].");
void write_safetensors(const fs::path& path, const std::string& header, const std::string& data);
std::set<std::string> files_in(const fs::path& folder);

}  // namespace fulmen::testing
