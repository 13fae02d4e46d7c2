"""Takes statements and results out of a failing module for as long as it still fails."""

from dataclasses import replace

from tests.random_modules.case import INFERENCE, names_in
from tests.random_modules.checking import check_task
from tests.random_modules.generating import is_defined


def shrink(case, verdict):
    """The smallest case found that has the same outcome, and its verdict."""
    for smaller in _smaller(case, verdict.task):
        if is_defined(smaller, verdict.task):
            found = check_task(smaller, verdict.task)
            if found.outcome == verdict.outcome:
                return shrink(smaller, found)
    return case, verdict


def _smaller(case, task):
    for at in reversed(range(len(case.body))):
        made = names_in(case.body[at]) - names_in(*case.body[:at])
        gone, body = {name for name in made if name[0] == "v"}, [*case.body[:at]]
        for line in case.body[at + 1 :]:  # Whatever needs its results goes with it.
            if names_in(line) & gone:
                gone |= {name for name in names_in(line) - names_in(*body) if name[0] == "v"}
            else:
                body.append(line)
        left = sorted(names_in(case.body[at]) - gone & names_in(*body, *dict(case.inputs)))
        results, terms = (
            tuple(name for name in names if name not in gone) or tuple(left[:1])
            for names in _ends(case, task)
        )
        if results:
            yield replace(case, body=tuple(body), results=results, terms=terms).without_unused()
    for field, names in zip(("results", "terms"), _ends(case, task), strict=True):
        for name in names if names[1:] else ():
            yield replace(case, **{field: tuple(each for each in names if each != name)}).without_unused()


def _ends(case, task):
    return case.results, case.results[:1] if task == INFERENCE else case.terms
