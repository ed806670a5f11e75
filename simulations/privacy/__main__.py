"""Run privacy experiments. Finished results are kept, so the same command resumes."""

import logging
from dataclasses import fields

from flwr_vfl.errors import VflError
from simulations.federations import arguments
from simulations.privacy import default, leaks, lemmas, slides
from simulations.privacy.bench import IMAGE_SETS, Bench

EXPERIMENTS = {
    "default-labels": default.labels,
    "default-rows": default.rows,
    "lemmas": lemmas.run,
    "similar-data": leaks.similar_data,
    "slides": slides.run,
}


def main() -> None:
    """Run the experiments that the command line names."""
    parser = arguments(__doc__, [*IMAGE_SETS, *default.DATA_SETS])
    parser.prog = "python -m simulations.privacy"
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--download", action="store_true", help="fetch missing image sets")
    options = parser.parse_args()
    logging.getLogger("flwr.vfl").setLevel(logging.WARNING)
    bench = Bench(**{field.name: getattr(options, field.name) for field in fields(Bench)})
    try:
        for name in options.experiments:
            EXPERIMENTS[name](bench)
    except VflError as error:
        parser.exit(2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
