"""The experiments of Semenov et al. (2024): UnSplit and FSHA against each kind of client."""

from pathlib import Path

from flwr_vfl.attacks.unsplit import UnSplit
from flwr_vfl.audit.privacy import active, passive
from flwr_vfl.audit.privacy.charts import picture_grid
from flwr_vfl.audit.privacy.scores import Leak
from flwr_vfl.devices import DeviceName
from flwr_vfl.store import storage
from simulations.privacy.bench import IMAGE_SETS, Bench, Figures, Images, print_table
from simulations.privacy.clients import CLIENTS, client, trained

_ROWS = 4000
_HIJACK_STEPS = 300


def unsplit(images: Images, name: str, seed: int, device: DeviceName) -> Leak:
    """Train a client for two epochs of split learning, and invert ten of its images."""
    subject = client(images, _ROWS // 4, **CLIENTS[name])
    capture = trained(subject, 2, seed, device, schedule="batch", batch_size=64)
    return passive.unsplit(capture, UnSplit(seed=seed, device=device), 10)


def fsha(images: Images, name: str, seed: int, device: DeviceName) -> Leak:
    """Hijack a client's training, with as many public images as it has private ones."""
    subject = client(images, _ROWS, **CLIENTS[name])
    return active.hijack(subject, _HIJACK_STEPS, conditioned=False, seed=seed, device=device)


_ATTACKS = {"unsplit": unsplit, "fsha": fsha}


def run(bench: Bench) -> None:
    """Print a table and draw a grid, of the first seed, for each data set and attack."""

    def measure(data: str, attack: str, name: str, seed: int) -> Figures:
        leak = _ATTACKS[attack](bench.images(data), name, seed, bench.device)
        assert leak.pictures is not None
        path = _pictures(bench, f"{data}-{attack}-{name}", seed)
        storage.save(path, "pictures", leak.figures(), {"pictures": leak.pictures})
        return leak.figures()

    for data in bench.chosen(*IMAGE_SETS):
        for attack in _ATTACKS:
            rows, leaks = {}, {}
            for name in CLIENTS:
                cell = f"{data}-{attack}-{name}"
                rows[name] = bench.mean(f"slides/{cell}", measure, data, attack, name)
                figures, tensors = storage.load(_pictures(bench, cell, bench.seeds[0]), "pictures")
                leaks[name] = Leak(**figures, pictures=tensors["pictures"])
            print_table(f"{attack} on {data}", rows)
            picture_grid(leaks).savefig(grid := bench.path(f"{data}-{attack}.png"), dpi=110)
            print(f"The pictures are in {grid}.")


def _pictures(bench: Bench, cell: str, seed: int) -> Path:
    return bench.path(f"slides/{cell}-{seed}.safetensors")
