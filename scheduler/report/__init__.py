"""The text of `plan.explain()`, the HTML page of `plan.report(path)`, and what a notebook shows of a plan."""

from scheduler.report.explanation import explain
from scheduler.report.notebook import notebook_html
from scheduler.report.page import report_page
