"""The parameter store and the checkpoint format."""

from ppl.params.param_store import (
    ParamStoreDict,
    get_param_store,
    module_from_param_with_module_name,
    param_with_module_name,
    user_param_name,
)

__all__ = [
    "ParamStoreDict",
    "get_param_store",
    "module_from_param_with_module_name",
    "param_with_module_name",
    "user_param_name",
]
