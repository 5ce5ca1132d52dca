"""The training steps of other libraries, one file for each. Importing a file does not import its library."""
