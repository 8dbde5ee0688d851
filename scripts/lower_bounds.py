"""Prints the lowest release that the installed tqctl admits of each dependency, as a pip constraints file."""

from importlib.metadata import requires

from packaging.requirements import Requirement

for line in requires("tqctl") or []:
    requirement = Requirement(line)
    for bound in requirement.specifier:
        if bound.operator == ">=":
            print(f"{requirement.name}=={bound.version}")
