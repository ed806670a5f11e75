"""What a label holder with similar data rebuilds of MNIST, and what the presets take off it."""

import torch

from flwr_vfl.audit.privacy import active, passive
from flwr_vfl.audit.privacy.replay import class_labels, replay
from flwr_vfl.clients.settings import PRESETS
from simulations.privacy.bench import Bench, Figures, print_table
from simulations.privacy.clients import client, trained

KNOWN_ROWS = 1000
_ROWS = 12_000
# Where the training and the validation rows end. The test rows are the published ones.
_ENDS = 20_000, 22_000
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


def presets(bench: Bench) -> None:
    """Train one default party on whole images under each preset, and attack the strict one."""
    images, device = bench.images("mnist"), bench.device

    def honest(preset: str, seed: int) -> Figures:
        subject = client(images, None, privacy=preset)
        train, validation, _, test = torch.arange(len(subject)).tensor_split([*_ENDS, images.known])
        keys = class_labels(subject, {"train": train, "validation": validation, "test": test})
        copy = replay([subject], keys | {"schedule": "epoch", "seed": seed, "device": device})
        leak = passive.known_pairs(copy.captures[subject.name], KNOWN_ROWS, device)
        return copy.test | leak.figures()

    def cheating(attack: str, seed: int) -> Figures:
        subject = client(images, _ROWS // 3, privacy="strict")
        if attack == "steering":
            every_version = PRESETS["strict"]["max_versions"]
            return active.steer(subject, KNOWN_ROWS, every_version, device, seed).figures()
        conditioned = attack == "fsha-labels"
        leak = active.hijack(
            subject, _HIJACK_STEPS, conditioned=conditioned, seed=seed, device=device
        )
        return leak.figures()

    rows = {preset: bench.mean(f"image-presets/{preset}", honest, preset) for preset in PRESETS}
    print_table("known pairs, by preset", rows)
    attacks = ("fsha", "fsha-labels", "steering")
    print_table("strict", {a: bench.mean(f"image-presets/{a}", cheating, a) for a in attacks})
