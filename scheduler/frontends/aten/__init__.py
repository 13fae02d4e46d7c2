"""A rule for each of PyTorch's ops that can be imported, by its name or by its name and overload."""

from scheduler.frontends.aten import comparisons, layers, losses, norms, pointwise, pools, shapes, statistics
from scheduler.frontends.aten.call import RULES, Call, Missing
