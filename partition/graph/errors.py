"""The two ways in which lowering a node can be refused."""


class Unsupported(Exception):
    """The device cannot compute this node correctly; the message says why."""


class InputError(ValueError):
    """The caller's inputs do not fit the model. It is raised to the caller and never causes a fallback."""
