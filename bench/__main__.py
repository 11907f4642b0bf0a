"""Times this library beside its peers. Each run writes RUN.md, and most plot RUN.svg."""

import subprocess
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path

from .contenders import PEERS
from .runs import OPERATIONS, RUNS, SIZES_BETWEEN, WORKLOADS, Run


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> Namespace:
    runs = "\n".join(f"  {name:10}{run.__doc__}" for name, run in RUNS.items())
    parser = ArgumentParser(
        "cargo xtask bench",
        description=__doc__,
        epilog=f"runs:\n{runs}",
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--sdk", type=Path, required=True, help=SUPPRESS)
    parser.add_argument("--folder", type=Path, required=True, help=SUPPRESS)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS), metavar="RUN")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS)
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--sizes", nargs="+", type=positive, metavar="BYTES")
    between = "use sizes between the usual ones"
    sizes.add_argument(
        "--between", action="store_const", const=SIZES_BETWEEN, dest="sizes", help=between
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    shape = ("LAYERS", "WIDTH", "TOKENS")
    parser.add_argument("--gpt", nargs=3, type=positive, default=[4, 256, 64], metavar=shape)
    parser.add_argument("--ranks", type=int, choices=range(2, 65), metavar="2..64")
    parser.add_argument("--rounds", type=positive, default=5, help="turns for each library")
    options = parser.parse_args()
    if options.gpt[1] % 4:
        parser.error("the GPT has 4 heads, so its width must be a multiple of 4")
    needing_peers = (
        {"plain"} if options.ranks in (None, 2) else {"plain", "runtime", "read", "burst"}
    )
    if not options.peers and needing_peers & set(options.runs):
        parser.error(
            "with no peers there is only the floor, which needs 2 ranks and runtime memory"
        )
    return options


def main() -> None:
    options = parse_options()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.runs:
        text = "\n\n".join([f"## {RUNS[name].__doc__}", *RUNS[name](Run(name, options))]) + "\n"
        (options.folder / f"{name}.md").write_text(text)
        print(text, flush=True)
    print(f"The tables and plots are in {options.folder}")


try:
    main()
except (OSError, subprocess.CalledProcessError) as error:
    sys.exit(f"bench: {error}\nIt needs C and C++ compilers, and micromamba to install the peers.")
