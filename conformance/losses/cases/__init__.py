"""Problems and cases as plain data, and the code that draws their input tensors from a seed."""
