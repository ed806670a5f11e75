"""What a label holder with similar data rebuilds of MNIST."""

from flwr_vfl.audit.privacy import active, passive
from simulations.privacy.bench import Bench, Figures, print_table
from simulations.privacy.clients import client, trained

KNOWN_ROWS = 1000
_ROWS = 12_000
_HIJACK_STEPS = 1600


def similar_data(bench: Bench) -> None:
    """Run the attacks that a rotation does not hinder, on an MLP with and without it."""
    images, device = bench.images("mnist"), bench.device

    def pairs(rotation: str, seed: int) -> Figures:
        capture = trained(client(images, 4000, width=64, rotation=rotation), 3, seed, device)
        return passive.known_pairs(capture, KNOWN_ROWS, device).figures()

    def hijack(rotation: str, seed: int) -> Figures:
        subject = client(images, _ROWS, rotation=rotation)
        leak = active.hijack(subject, _HIJACK_STEPS, conditioned=True, seed=seed, device=device)
        return leak.figures()

    victims = passive.known_and_victims(_ROWS, KNOWN_ROWS)[1]
    baselines = client(images, _ROWS).scorer.baselines(victims)
    rows = {name: leak.figures() for name, leak in baselines.items()}
    for rotation in ("input", "none"):
        for attack, measure in (("known-pairs", pairs), ("fsha-labels", hijack)):
            name = f"{attack}-{rotation}"
            rows[name] = bench.mean(f"similar-data/{name}", measure, rotation)
    print_table("attack and rotation", rows)
