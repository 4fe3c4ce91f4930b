"""The names under which a module's parameters are stored."""

DIVIDER = "$$$"


def param_with_module_name(pyro_name: str, param_name: str) -> str:
    """The name under which ``ppl.module(pyro_name, ...)`` stores a parameter."""
    return f"{pyro_name}{DIVIDER}{param_name}"


def module_from_param_with_module_name(param_name: str) -> str:
    """The module's part of a name made by :func:`param_with_module_name`."""
    return param_name.partition(DIVIDER)[0]


def user_param_name(param_name: str) -> str:
    """A stored name without the part that ``ppl.module`` added."""
    return param_name.split(DIVIDER, 1)[-1]


def normalize_param_name(name: str) -> str:
    """A stored name with dots alone, as ``torch.nn`` would write it."""
    return name.replace(DIVIDER, ".")
