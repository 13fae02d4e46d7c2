"""A plan's arrays and state, the boundary with the caller's arrays, and profiling."""
