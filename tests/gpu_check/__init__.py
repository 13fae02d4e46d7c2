"""`make gpu-check`: builds, tests and times the CUDA back end, on a machine with a GPU and no network."""
