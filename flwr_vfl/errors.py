"""The errors a user is meant to read. Anything else that is raised is a bug."""


class VflError(Exception):
    """A problem the user can fix. The message names the cause and the fix."""


class InputError(VflError):
    """A file, setting or argument that cannot be used.

    The message may quote cells and column names, so a party logs it and never sends it.
    """


class PartyError(VflError):
    """A party refused a request, or did not answer it.

    Attributes
    ----------
    party : str
        The party's name.
    code : str
        Why, if a caller acts on it: a refusal's name, or a reason that the label holder found.
    """

    def __init__(self, message: str, party: str = "", code: str = "") -> None:
        super().__init__(message)
        self.party = party
        self.code = code
