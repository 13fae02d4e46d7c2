"""Whole programs in other types, and what that costs."""

from scheduler.conversion.choice import convert
from scheduler.conversion.comparison import Comparison, ComparisonRow, compare
from scheduler.conversion.converter import Converter
