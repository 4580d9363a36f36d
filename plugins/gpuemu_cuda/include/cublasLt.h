// Including cuBLASLt does no harm. Code that uses it is refused by name.
#pragma once
#include "cublas_v2.h"
