"""Why a party may refuse a request. Only the code crosses the wire, so no detail can leak."""

from enum import IntEnum

from flwr.app import Error, Message


class Refusal(IntEnum):
    """A party's error codes. They start at 100 to stay clear of Flower's own."""

    FAILED = 100
    MALFORMED = 101
    PROTOCOL = 102
    BAD_DATA = 103
    UNKNOWN_DATASET = 104
    DATA_CHANGED = 105
    UNKNOWN_MODEL = 106
    OTHER_MODEL = 107
    FINISHED = 108
    LATE = 109
    LOST_STATE = 110
    NOT_ALLOWED = 111
    TOO_MANY_IDS = 112
    RELEASE_LIMIT = 113
    NEEDS_PRIVATE_MATCHING = 114
    TOO_LARGE = 115
    PENDING = 116
    TABLE_TOO_LARGE = 117
    NEEDS_LEVELS_OFF = 118

    @property
    def sentence(self) -> str:
        """What to tell the label holder."""
        return _SENTENCES[self]

    @property
    def retryable(self) -> bool:
        """Whether the same request could succeed if it were sent again."""
        return self in (Refusal.FAILED, Refusal.MALFORMED)

    def reply_to(self, message: Message) -> Message:
        """Return the reply that carries this code and its sentence, and nothing else."""
        return Message(Error(int(self), self.sentence), reply_to=message)


_SENTENCES = {
    Refusal.FAILED: "it failed while answering. Its own log has the detail.",
    Refusal.MALFORMED: "the request reached it damaged or malformed.",
    Refusal.PROTOCOL: "it speaks another protocol version. Upgrade flwr_vfl on the older side.",
    Refusal.BAD_DATA: "it cannot use its data, settings or store. Its own log has the detail.",
    Refusal.UNKNOWN_DATASET: "it lists no data set of that name. Ask it which names it offers.",
    Refusal.DATA_CHANGED: "its data changed during this run. Restore the file, or start anew.",
    Refusal.UNKNOWN_MODEL: "its store lacks this model. Point it at the one that trained it.",
    Refusal.OTHER_MODEL: "its store is from another model. Point it at the one that trained this.",
    Refusal.FINISHED: "the model is finished and takes no more gradients. Train a new one.",
    Refusal.LATE: "it has already seen a later request. Stop any other run of this model.",
    Refusal.LOST_STATE: "it no longer has the state this step builds on. Resume the training.",
    Refusal.NOT_ALLOWED: "its settings do not allow this kind of run (see its 'allow').",
    Refusal.TOO_MANY_IDS: (
        "the run asks about more ids than it allows (see its 'max_ids' and 'max_ids_per_day')."
    ),
    Refusal.RELEASE_LIMIT: (
        "it has released all the versions it allows (see its 'max_versions' and "
        "'max_versions_per_month')."
    ),
    Refusal.NEEDS_PRIVATE_MATCHING: "it only matches ids privately. Set matching to 'private'.",
    Refusal.TOO_LARGE: "the request is larger than it accepts (see its 'max_request_mb').",
    Refusal.PENDING: "it is still at work on the request.",
    Refusal.TABLE_TOO_LARGE: "its sealed table would be too large (see its 'max_table_mb').",
    Refusal.NEEDS_LEVELS_OFF: (
        "it releases only the levels of a trained model. Use the one-shot schedule, or ask it to "
        'set levels = "off".'
    ),
}


class RefusedError(Exception):
    """Raised inside a party to refuse a request. The text goes to the party's own log alone.

    `key` is the party's setting that would allow the request, if there is one.
    """

    def __init__(self, refusal: Refusal, detail: str = "", key: str = "") -> None:
        super().__init__(detail or refusal.sentence)
        self.refusal, self.key = refusal, key
