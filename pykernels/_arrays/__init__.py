"""Other libraries' arrays, on the host and on a GPU, and our own `DeviceArray`."""
