"""The test cases of a loss as plain data, and the code that draws their input tensors from a seed."""
