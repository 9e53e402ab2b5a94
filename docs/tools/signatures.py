"""A griffe extension. A DataModule takes its arguments from its front end only at run time."""

import inspect
import re
from pkgutil import resolve_name

import griffe


class FrontEndArguments(griffe.Extension):
    def on_function_instance(self, *, func, **_):
        if not any(each.callable_path.endswith(".arguments_of") for each in func.decorators):
            return
        init = resolve_name(func.path)
        func.docstring = griffe.Docstring(
            init.__doc__, parent=func, parser="google", parser_options={"ignore_init_summary": True}
        )
        func.parameters = griffe.Parameters(
            *(
                griffe.Parameter(
                    each.name,
                    kind=griffe.ParameterKind[each.kind.name.lower()],
                    annotation=_without_modules(each.annotation),
                    default=None if each.default is each.empty else repr(each.default),
                )
                for each in inspect.signature(init).parameters.values()
            )
        )


def _without_modules(annotation):
    if annotation is inspect.Parameter.empty:
        return None
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"(\w+\.)+", "", text)
