"""Gives steprule.torch the submodules of torch.optim, so that `from steprule.torch.adamw import AdamW` works."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType


def mirror_submodules(package: ModuleType) -> None:
    """Each of torch's submodules appears in `package`, with the package's optimizer in place of torch's."""
    theirs = {name: module for name, module in list(sys.modules.items()) if name.startswith("torch.optim.")}
    for their_name, module in theirs.items():
        name = package.__name__ + their_name.removeprefix("torch.optim")
        contents = {key: value for key, value in vars(module).items() if not key.startswith("__")}
        replaced = {
            key: getattr(package, key)
            for key in package.__all__
            if key in contents and contents[key] is not getattr(package, key)
        }
        if name in sys.modules:
            # We have a module of that name ourselves.
            for key, value in contents.items():
                vars(sys.modules[name]).setdefault(key, value)
        elif replaced:
            mirror = module_from_spec(ModuleSpec(name, None))
            vars(mirror).update(contents | replaced, __all__=getattr(module, "__all__", list(replaced)))
            sys.modules[name] = mirror
        else:
            sys.modules[name] = module
