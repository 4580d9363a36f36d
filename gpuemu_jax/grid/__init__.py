"""A Pallas kernel run in numpy, by the rules of the device that it is for."""
