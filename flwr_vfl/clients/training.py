"""A party's side of one training, with its versions and its final model in its store."""

from collections.abc import Sequence

from torch import Tensor

from flwr_vfl.clients.model import PartyModel
from flwr_vfl.protocol.messages import Embeddings, Finish
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.schedules import SCHEDULES
from flwr_vfl.schedules.party import LocalRows
from flwr_vfl.schedules.versions import FileVersions


class Training:
    """One model in training.

    Parameters
    ----------
    rows : Tensor
        Where in the party's file the training, validation and test rows lie, in that order.
    ids, inputs
        Those rows' ids and preprocessed values.
    resident : bool
        As for `PartySchedule`.
    """

    def __init__(
        self, model: PartyModel, rows: Tensor, ids: Sequence[str], inputs: Tensor, resident: bool
    ) -> None:
        self.model, self._rows, record = model, rows, model.record
        local = LocalRows(
            ids, inputs.to(model.example), record.train_rows, record.validation_rows, record.loss
        )
        versions = FileVersions(model.files)
        self.schedule = SCHEDULES[record.schedule].party(model, local, versions, resident)

    def finish(self, request: Finish) -> Embeddings:
        """Freeze the model, and release the embeddings of all rows."""
        model = self.model
        if model.record.final is None:
            self.schedule.restore(request.version)
        elif model.record.final != request.version:
            raise RefusedError(Refusal.FINISHED)
        embeddings = self.schedule.embed_all()
        if model.record.final is None:
            model.save_final(request.version, self._rows)
        self.schedule.versions.keep_only(())
        return Embeddings(
            width=model.width,
            embeddings=embeddings,
            weights=model.digest(),
            levels=model.level_count,
        )
