"""From a module to a graph: PyTorch's trace of it, and what that trace would miss."""

from scheduler.frontends.tracing.allocating import allocated
from scheduler.frontends.tracing.arguments import Arguments
from scheduler.frontends.tracing.calling import named_tensors
from scheduler.frontends.tracing.capture import capture
from scheduler.frontends.tracing.tracer import Tracer
from scheduler.frontends.tracing.untraced import hooks_on, is_pytorchs_own
