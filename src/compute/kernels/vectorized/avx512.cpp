#include "compute/kernels/vectorized/table.h"

constinit const fulmen::detail::VectorKernels fulmen::detail::avx512_kernels = CPU_CAPABILITY::table;
