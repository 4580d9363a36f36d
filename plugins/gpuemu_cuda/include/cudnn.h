// Including cuDNN does no harm. Code that uses it is refused by name.
#pragma once
#include <cuda_runtime.h>
