"""The text of `plan.explain()`, and the HTML page of `plan.report(path)`."""

from scheduler.report.explanation import explain
from scheduler.report.page import report_page
