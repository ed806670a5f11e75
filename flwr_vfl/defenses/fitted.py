"""The base of hooks whose state is a torch module sized by the blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flwr_vfl.defenses.numerical.scaling import BlockScaler
from flwr_vfl.errors import InputError
from flwr_vfl.heads.head import draw_seed
from flwr_vfl.hooks.server import Blocks, Hook, HookContext, join, widths_of
from flwr_vfl.randomness import seeded
from flwr_vfl.store import storage


@dataclass(eq=False)
class FittedHook(Hook):
    """A hook with a `BlockScaler` and modules of its own, which are saved and restored for it."""

    def __post_init__(self) -> None:
        self._modules = nn.ModuleDict()
        self._layout: dict[str, Tensor] = {}

    def build(self, widths: Sequence[int], suspect: Sequence[bool], outputs: int) -> nn.Module:
        """Create this hook's unfitted modules, and return them as one."""
        raise NotImplementedError

    @property
    def suspect(self) -> Tensor:
        """``[parties]``, true for those that are not trusted."""
        return self._layout["suspect"]

    def begin_fit(
        self, embeddings: Blocks, mask: Tensor, context: HookContext
    ) -> tuple[Tensor, Tensor]:
        """Build the modules and fit the scaler. Return the joined blocks and the rows' strata."""
        if context.targets is None:
            raise InputError(f"{type(self).__name__}.fit needs a context with targets.")
        joined, strata = join(embeddings), context.task.strata(context.targets)
        self._layout = {
            "widths": torch.tensor(widths_of(embeddings)),
            "suspect": torch.tensor([party not in context.trusted for party in context.parties]),
            "outputs": torch.tensor(context.task.outputs),
        }
        with seeded(draw_seed(context.generator)):
            self._create()
        self.place(joined)
        train = ~context.is_validation
        self.scaler.fit(joined[train], mask[train], strata[train])
        return joined, strata

    def place(self, like: Tensor) -> None:
        """Move the modules to the dtype and device of `like`."""
        if not self._layout:
            raise InputError(f"{type(self).__name__} is not fitted. Call its fit first.")
        centre = self.scaler.centre
        if (centre.dtype, centre.device) != (like.dtype, like.device):
            self._modules.to(like)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the modules' weights, and what is needed to build them again."""
        return storage.nest("layout", self._layout) | dict(self._modules.state_dict())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        self._layout = storage.unnest("layout", state)
        self._create()
        weights = {key: value for key, value in state.items() if not key.startswith("layout/")}
        self._modules.load_state_dict(weights, assign=True)
        self._modules.requires_grad_(False).eval()

    def _create(self) -> None:
        widths, suspect = self._layout["widths"].tolist(), self._layout["suspect"].tolist()
        self.scaler = BlockScaler(widths)
        own = self.build(widths, suspect, int(self._layout["outputs"]))
        self._modules = nn.ModuleDict({"scaler": self.scaler, "own": own})
