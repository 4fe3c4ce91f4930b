"""The state that any statement of a program reads without being handed it.

It is declared here, below its readers: distributions look for masks among the handlers, and
compiled code holds only while none of it changes.
"""

from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

#: The active ``Messenger`` objects, innermost first. It is a tuple, so that a copied context
#: shares nothing that can change.
HANDLER_STACK: ContextVar[tuple[Any, ...]] = ContextVar("handler_stack", default=())
#: The ``ParamStoreDict`` of the innermost scope, if there is one.
SCOPED_STORE: ContextVar[Any] = ContextVar("scoped_store")
#: Its ``store`` is the ``ParamStoreDict`` that all threads share outside of any scope.
PROCESS = SimpleNamespace(store=None)


def current_store() -> Any:
    """The parameter store that ``ppl.param`` uses in this thread."""
    return SCOPED_STORE.get(PROCESS.store)
