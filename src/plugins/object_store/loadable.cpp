#include "train/runs/remote_store.h"

/// The Python package and libfulmen_c load this folder as a shared library, which has an `open_remote_store`
/// of its own. By this name the engine finds that one, and copies it.
extern "C" auto* const store_opener_for_fulmen = &fulmen::detail::open_remote_store;
