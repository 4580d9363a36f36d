// The same for every subject and mutant, so that the slow half of a build is made once.
#include <torch/extension.h>

void run(const char* dtype, void** tensors, const int64_t* sizes);

void launch(const std::string& dtype, const std::vector<torch::Tensor>& tensors, const std::vector<int64_t>& sizes) {
  std::vector<void*> addresses;
  for (const auto& tensor : tensors) addresses.push_back(tensor.data_ptr());
  run(dtype.c_str(), addresses.data(), sizes.data());
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("launch", launch); }
