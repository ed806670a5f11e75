"""``flwr-vfl demo``."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from flwr_vfl.cli.console import print_table


def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the data and both models.")
    ] = None,
) -> None:
    """Train on handwritten digits cut among four parties, then let one of them lie."""
    from flwr_vfl.simulation.demonstration import LIAR, demonstrate

    with tempfile.TemporaryDirectory() as scratch:
        results = demonstrate(out or Path(scratch))
    print("\nFour parties each hold a quarter of every 8 x 8 digit. Accuracy on test rows:")
    print_table(
        ("", "all honest", f"'{LIAR}' lies", "liar named", "exchanges"),
        [
            (name, f"{r.honest:.1%}", f"{r.attacked:.1%}", f"{r.named:.0%}", r.exchanges)
            for name, r in results.items()
        ],
    )
    print("The liar sends the scores of a typical 0, ten times larger, for every row.")
    default = results["RVFR"]
    print(
        f"No party saw a label: each learnt from noisy sums, at ε = {default.epsilon:g}. Of each "
        f"row, the label holder got at most {default.bits_per_row:.0f} bits from a party."
    )
    if out:
        print(f"The data and both models are in {out}. Try: flwr-vfl audit {out / 'rvfr'}")
