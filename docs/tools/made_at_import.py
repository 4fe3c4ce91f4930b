"""Gives the API reference the functions that a factory makes, which look like plain assignments."""

import inspect

import griffe


def _parameter(parameter):
    default = "..." if parameter.default is Ellipsis else repr(parameter.default)
    return griffe.Parameter(
        parameter.name,
        kind=griffe.ParameterKind(parameter.kind.description),
        default=None if parameter.default is parameter.empty else default,
    )


class MadeAtImport(griffe.Extension):
    def on_module_members(self, *, mod, **context):
        for name, member in list(mod.members.items()):
            if member.is_alias or not member.is_attribute or name.startswith("_"):
                continue
            made = griffe.dynamic_import(member.path)
            if (
                callable(made)
                and getattr(made, "__module__", "").startswith("ppl")
                and made.__doc__
            ):
                parameters = map(_parameter, inspect.signature(made).parameters.values())
                docstring = griffe.Docstring(inspect.getdoc(made), parser="sphinx")
                function = griffe.Function(
                    name, parameters=griffe.Parameters(*parameters), docstring=docstring
                )
                mod.set_member(name, function)
