#!/bin/sh
# keep_report.sh FILE COMMAND... runs nvcc, and keeps its messages in FILE. It shows all but ptxas's statistics.
report=$1
shift
"$@" 2>"$report"
status=$?
grep -vE '^ptxas info +: [^(]|bytes stack frame' "$report" >&2
exit $status
