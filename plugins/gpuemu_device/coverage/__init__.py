"""What launches reached of a kernel, and the numbers that its code tests. Engines say what the code is."""
