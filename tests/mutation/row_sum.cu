void launch(void** tensors, const int64_t* sizes) {
  row_sum<<<sizes[0], dim3(32, 2)>>>((element*)tensors[0], (element*)tensors[1], sizes[2], sizes[3], sizes[1]);
}
