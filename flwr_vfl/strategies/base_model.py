"""The earlier model that a training builds on, whose parties are kept as they are.

A kept party gets no training request. It is asked for its scores of the labelled rows as in a
prediction, so it releases no new version and gets no sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from flwr.serverapp import Grid
from torch import Tensor

from flwr_vfl.data.labels.splitting import TEST, TRAIN
from flwr_vfl.defenses.level_tables import LevelTables
from flwr_vfl.errors import InputError, PartyError
from flwr_vfl.evaluation.learnt_rows import learnt_rows
from flwr_vfl.log import logger
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.loading import lookup_plan
from flwr_vfl.prediction.model import Manifest
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderModelFiles, HolderStore, JobFolder
from flwr_vfl.store.row_tags import tags_of
from flwr_vfl.strategies.kept import KeptFacts, KeptRows
from flwr_vfl.strategies.plan import TrainingPlan
from flwr_vfl.transport.dispatch import Dispatcher
from flwr_vfl.transport.federation import Federation
from flwr_vfl.transport.lookups import Lookups

# A kept party was trained under these, and the new model's metrics report them.
_SHARED = ("schedule", "gradient_epsilon", "label_epsilon", "normalize_ids", "group")
_ADVICE = "Train without 'base', or"


def base_files(store: Path, base: str) -> HolderModelFiles:
    """Return the finished model that `base` names: one in `store`, or a simulation's folder."""
    files, job = HolderStore(store).model(base), JobFolder(Path(base)).holder
    if Path(base).is_absolute() and (names := job.model_names()):
        files = job.model(names[0])
    if not files.is_finished:
        raise InputError(
            f"'base' is {base!r:.200}, which is no finished model. Name one that 'flwr-vfl models' "
            "lists, or in a simulation the folder that train wrote."
        )
    return files


@dataclass(frozen=True)
class BaseModel:
    """The model in `files`, and those of its parties that the training in `plan` has too."""

    plan: TrainingPlan
    files: HolderModelFiles
    manifest: Manifest
    kept: list[str]

    @classmethod
    def of(cls, plan: TrainingPlan, store: Path, parties: Sequence[str]) -> Self | None:
        """Return the model that `plan` builds on, if any. Refuse one that does not fit."""
        if plan.settings.base is None:
            return None
        manifest = Manifest.load((files := base_files(store, plan.settings.base)).folder)
        base = cls(plan, files, manifest, [p for p in parties if p in manifest.weights])
        base._check_settings()
        return base

    def fetch(self, grid: Grid, timeout: float, totals: Federation) -> dict[str, KeptRows]:
        """Return what each kept party gives for the labelled rows, and add the cost to `totals`."""
        plan, manifest, sample = self.plan, self.manifest, self._sample()
        self._check_split(*sample)
        logger.info("Keeping as they are: %s", ", ".join(self.kept))
        settings = plan.settings.model_copy(update={"continue_without": False})
        lookups = Lookups(lookup_plan(plan.folder.parents[1], manifest, settings))
        federation = Federation(grid, self.kept, settings, timeout)
        dispatcher = Dispatcher(federation, lookups.converse)
        counts, kept = storage.load_json(self.files.metrics, "metrics")["parties"], {}
        for party, answer in dispatcher.ask(dict.fromkeys(self.kept, plan.rows.ids), None):
            if isinstance(answer, PartyError):
                raise answer
            kept[party] = KeptRows(
                held=torch.from_numpy(answer.held),
                embeddings=torch.from_numpy(answer.embeddings),
                usable=torch.ones(len(answer.held), dtype=torch.bool),
                facts=KeptFacts(
                    half=list(manifest.half_of(party)),
                    weights=manifest.weights[party],
                    levels=manifest.levels.get(party),
                    rows=counts[party]["matched"] + counts[party]["dropped"],
                ),
            )
        # A greeting and a lookup.
        totals.exchanges, totals.bytes = totals.exchanges + 2, totals.bytes + federation.bytes
        if plan.schedule.sends_scores and plan.settings.sums_epsilon is None:
            self._take_out_of_fold(kept, *sample)
        return kept

    def levels(self) -> LevelTables:
        """Return the kept parties' levels, of which other rows might not show every one."""
        return LevelTables.from_state(storage.load(self.files.weights, "model")[1]).of(self.kept)

    def _check_settings(self) -> None:
        plan, folder, then = self.plan, self.files.folder, self.manifest.settings
        if self.manifest.format < 3 or not (
            self.files.tags.exists() and self.files.sample.exists()
        ):
            raise InputError(
                f"The model in {folder} is from an earlier release or has lost its stored rows, so "
                "its test rows cannot be kept apart. Train without 'base'."
            )
        if not self.kept:
            raise InputError(
                f"The model in {folder} has none of these parties. {_ADVICE} name them as it does: "
                f"{', '.join(self.manifest.weights)}."
            )
        # Outside one-shot, only quarantine keeps one party's half free of the others'.
        keys, now = (
            _SHARED + ("defense",) * (not plan.schedule.sends_scores),
            plan.settings.stored(),
        )
        changed = [key for key in keys if then[key] != now[key]]
        changed += ["target"] * (self.manifest.target != plan.rows.labels.target.state())
        if changed:
            raise InputError(
                f"The model in {folder} differs in {', '.join(changed)}, which its parties were "
                f"trained for. {_ADVICE} use the same."
            )

    def _sample(self) -> tuple[Embedded, Tensor]:
        """Return the base's stored rows that are still labelled, and their positions now."""
        sample = Embedded.load_sample(self.files.folder, torch.device("cpu"))
        stored = storage.load(self.files.tags, "row tags")[1]
        now = {
            tag: at for at, tag in enumerate(tags_of(self.plan.rows.ids, self.plan.secret).tolist())
        }
        moved = {
            row: now.get(tag, -1)
            for row, tag in zip(stored["rows"].tolist(), stored["tags"].tolist(), strict=True)
        }
        positions = torch.tensor([moved.get(row, -1) for row in sample.rows.tolist()]).long()
        return sample[positions >= 0], positions[positions >= 0]

    def _learnt(self) -> Tensor:
        plan, folder = self.plan, self.files.folder
        rows = learnt_rows(folder.parents[1], folder.name, plan.settings, plan.rows.labels, ())
        return torch.from_numpy(rows)

    def _check_split(self, sample: Embedded, positions: Tensor) -> None:
        split = self.plan.rows.split
        leaked = self._learnt() & (split == TEST)
        leaked[positions] |= (sample.split == TRAIN) & (split[positions] != TRAIN)
        if count := int(leaked.sum()):
            raise InputError(
                f"{count:,} rows that the model in {self.files.folder} learnt from would now be "
                f"held out, and would flatter the new one. {_ADVICE} split as it did."
            )

    def _take_out_of_fold(
        self, kept: dict[str, KeptRows], sample: Embedded, positions: Tensor
    ) -> None:
        """Use the base's stored scores of its training rows, and leave out those without one.

        A party that was fitted to a clear gradient knows those rows' labels, so its scores of them
        as new rows would make the head trust it too much.
        """
        learnt = self._learnt() & (self.plan.rows.split == TRAIN)
        for party, rows in kept.items():
            stored = sample.mask[:, list(sample.blocks).index(party)] & (sample.split == TRAIN)
            rows.embeddings[positions[stored]] = sample.blocks[party][stored].to(rows.embeddings)
            rows.usable = ~(learnt & rows.held)
            rows.usable[positions[stored]] = True
