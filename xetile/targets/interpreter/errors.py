"""The two ways in which a run stops early."""


class KernelFaultError(RuntimeError):
    """The kernel did something that is wrong or undefined on the hardware."""


class NotModelledError(NotImplementedError):
    """The kernel needs something that the interpreter has no rule for."""
