#include "inspect.h"

int main(int argc, char** argv) {
  return fulmen::detail::inspect("fulmen-inspect", {argv + 1, argv + argc});
}
