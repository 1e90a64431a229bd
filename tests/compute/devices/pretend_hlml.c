/* The calls of Intel's libhlml that Fulmen makes, for three cards. Their modules are 7, 6 and 5. */
#include <stdlib.h>

static unsigned modules[] = {7, 6, 5};

/* NOLINTBEGIN(misc-use-internal-linkage) */
int hlml_init(void) {
  return getenv("PRETEND_HLML_HAS_NO_DRIVER") != NULL ? 9 : 0;
}

int hlml_device_get_count(unsigned* count) {
  *count = 3;
  return 0;
}

int hlml_device_get_handle_by_index(unsigned index, void** card) {
  *card = &modules[index];
  return 0;
}

int hlml_device_get_module_id(const unsigned* card, unsigned* module) {
  *module = *card;
  return 0;
}

struct Memory {
  unsigned long long free, total, used;
};

int hlml_device_get_memory_info(const unsigned* card, struct Memory* memory) {
  memory->total = 96000000000ULL;
  memory->used = *card * 1000000ULL;
  memory->free = memory->total - memory->used;
  return 0;
}

int hlml_device_get_utilization_rates(const unsigned* card, unsigned* percent) {
  *percent = *card * 10;
  return 0;
}
/* NOLINTEND(misc-use-internal-linkage) */
