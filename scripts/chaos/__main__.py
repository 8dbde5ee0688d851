"""The command. `options.py` has its usage."""

import sys

from scripts.chaos.options import parse_options
from scripts.chaos.run import Run
from scripts.chaos.stage import staged
from tests.support.hosts import host_letters


def main() -> int:
    options = parse_options()
    if len(host_letters()) < 3:
        sys.exit("This needs three hosts: run it inside scripts/testnet --hosts 3")
    with staged(options.head_cpus) as stage:
        run = Run(stage, options)
        run.play()
    run.report()
    if run.violations:
        return 1
    return 0


sys.exit(main())
