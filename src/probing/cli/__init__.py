"""The command-line entry points, which defer slow imports until the arguments and input files are validated."""
