"""The passes. `context.py` has the shape that they share, and `planner/pipeline.py` their order."""
