"""The exceptions that prim raises."""


class PrimError(Exception):
    """The base of every error that prim raises."""


class InvalidArguments(PrimError, ValueError):
    """An argument is wrong. Nothing has been written."""


class DataNotBound(InvalidArguments):
    """An execution argument that the primitive needs was not given."""


class Unimplemented(PrimError, NotImplementedError):
    """The request is valid, but the implementation (or every one) declines it."""
