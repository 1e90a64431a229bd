// Runs the tests, and then runs those that started ranks again, on Gloo. With FULMEN_TRANSPORT set, each test
// runs once, on that transport.
#include <array>
#include <cstdlib>
#include <iostream>
#include <pthread.h>
#include <set>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <gtest/gtest.h>

namespace {

std::set<std::string> forking_tests;

void note_fork() {
  if (const testing::TestInfo* test = testing::UnitTest::GetInstance()->current_test_info()) {
    forking_tests.insert(std::string(test->test_suite_name()) + '.' + test->name());
  }
}

bool passes_on_gloo(char* program) {
  std::string filter = "--gtest_filter=";
  for (const std::string& name : forking_tests) filter += name + ':';
  const std::array<char*, 3> arguments = {program, filter.data(), nullptr};
  setenv("FULMEN_TRANSPORT", "gloo", 1);
  std::cout << "\nAgain, with FULMEN_TRANSPORT=gloo\n" << std::flush;
  pid_t pid = 0;
  int status = 0;
  return posix_spawn(&pid, "/proc/self/exe", nullptr, nullptr, arguments.data(), environ) == 0 &&
         waitpid(pid, &status, 0) == pid && status == 0;
}

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (std::getenv("FULMEN_TRANSPORT") == nullptr) pthread_atfork(note_fork, nullptr, nullptr);
  return RUN_ALL_TESTS() == 0 && (forking_tests.empty() || passes_on_gloo(argv[0])) ? 0 : 1;
}
