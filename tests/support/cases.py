"""Cases of the shared suite that take seconds in Triton's interpreter."""

import pytest

from support import targets


def costly_cases(names, cases, *, interpreted, slow=True):
    """Run each case on each target, but in the interpreter only those at these positions."""
    found = []
    for target in targets():
        own = [cases[i] for i in interpreted] if target.is_interpreted else cases
        marks = [pytest.mark.slow] if slow and target.is_interpreted else []
        for case in own:
            name = "-".join(str(value).removeprefix("torch.") for value in (*case, target))
            found.append(pytest.param(target, *case, marks=marks, id=name))
    return pytest.mark.parametrize(("target", *names), found, indirect=["target"])
