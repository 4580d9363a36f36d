// The part of torch/extension.h that nearly every extension makes do with. It is precompiled.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/cuda.h>
#include <torch/types.h>
#include <torch/version.h>

namespace torch {
using NoGradGuard = at::NoGradGuard;
}
