"""The ways in which a command fails without it being our bug."""


class InputError(Exception):
    """Bad usage, a bad file, or a machine that lacks something. Exit status 2."""


class StorageError(InputError):
    """The database of --storage cannot be used, which is no fault of one problem."""


class NoKernelError(Exception):
    """There is no correct kernel to give. Exit status 1."""


def backend_line(model: str = "model") -> str:
    """What to write for whatever is not a problem file."""
    return f'torch.compile({model}, backend="autotune", options={{"timeout": 300}})'
