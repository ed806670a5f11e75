"""Make a process see only the packages that a party's requirements.txt would have installed."""

import os
from importlib.metadata import packages_distributions, requires

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# Python imports this at start-up.
_SITECUSTOMIZE = """
import sys

class Hide:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in {hidden!r}:
            return None
        return self.finder.find_spec(name, path, target)

    def __getattr__(self, name):
        return getattr(self.finder, name)

for at, finder in enumerate(sys.meta_path):
    sys.meta_path[at] = Hide()
    sys.meta_path[at].finder = finder
"""


def installed_by(lines):
    """Return the names of the distributions that these requirements bring."""
    seen, waiting = set(), [Requirement(line) for line in lines]
    while waiting:
        wanted = waiting.pop()
        for extra in {"", *wanted.extras}:
            if (key := (canonicalize_name(wanted.name), extra)) not in seen:
                seen.add(key)
                needs = map(Requirement, requires(wanted.name) or ())
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def only_requirements(folder):
    """Return the environment variables that hide every other package from the party in `folder`."""
    lines = (folder / "requirements.txt").read_text().splitlines()
    allowed = installed_by(line for line in lines if not line.startswith("#")) | {"flwr-vfl"}
    hidden = {
        module
        for module, names in packages_distributions().items()
        if not allowed & set(map(canonicalize_name, names))
    }
    (site := folder / "site").mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(hidden=hidden))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))}
