#include "support/support.h"

#include <cstdlib>
#include <fstream>

#include <fulmen/core/messages.h>
#include <fulmen/core/seed.h>

namespace fulmen::testing {

void Sandbox::SetUp() {
  std::string name = fs::temp_directory_path() / "fulmen-test-XXXXXX";
  ASSERT_NE(mkdtemp(name.data()), nullptr);
  folder_ = name;
  fs::create_directory(folder_ / "work");
  fs::current_path(folder_ / "work");
  at::set_num_threads(1);
  seed_everything(0);
  set_message_level(MessageLevel::debug);
  set_message_sink([file = folder_ / "messages"](MessageLevel, std::string_view text) {
    std::ofstream(file, std::ios::app) << text << '\0';
  });
}

void Sandbox::TearDown() {
  set_message_sink({});
  fs::current_path(folder_.parent_path());
  fs::remove_all(folder_);
}

int Sandbox::said(const std::string& part) const {
  int count = 0;
  std::ifstream file(folder_ / "messages");
  for (std::string message; std::getline(file, message, '\0');) count += contains(message, part) ? 1 : 0;
  return count;
}

::testing::AssertionResult contains(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << '<' << text << "> lacks <" << part << '>';
}

fs::path data_file(const std::string& name) {
  return fs::path(TEST_DATA) / name;
}

std::string read_text(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

void write_text(const fs::path& path, const std::string& text) {
  std::ofstream(path, std::ios::binary) << text;
}

void write_legacy(const fs::path& path, const std::string& opcodes, const std::string& storages) {
  write_text(path, "\x80\2\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\2M\xe9\3.\x80\2}.\x80\2" +
                       opcodes + "." + storages);
}

void write_safetensors(const fs::path& path, const std::string& header, const std::string& data) {
  const std::uint64_t size = header.size();
  write_text(path, std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data);
}

std::set<std::string> files_in(const fs::path& folder) {
  std::set<std::string> names;
  if (!fs::exists(folder)) return names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

}  // namespace fulmen::testing
