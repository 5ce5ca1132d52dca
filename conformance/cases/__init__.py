"""From a table of plain data to the tensors that each rank holds."""
