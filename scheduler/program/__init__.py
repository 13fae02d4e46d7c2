"""Building a program: its public methods, the editor behind them, loops and gradients."""

from scheduler.program import numpy_api
from scheduler.program.editor import RANDOM_KEY
from scheduler.program.loop import Loop
from scheduler.program.program import Program, editor_of
