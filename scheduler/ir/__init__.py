"""What programs are made of: buffers, views and commands, and what a row of the op table is."""

from scheduler.ir.backward import Backward
from scheduler.ir.buffers import ALIGNMENT, Buffer, Role, Scope, encloses
from scheduler.ir.builder import Builder, Operand, as_type, emit, emit_all
from scheduler.ir.commands import Command, Listing, Phase, Record, Saving
from scheduler.ir.op import OPS, Affine, Call, Expression, Op, Partials, Result
from scheduler.ir.views import View
