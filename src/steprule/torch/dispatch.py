"""Lets `step` skip torch's wrapper for hooks and profiling while neither is in use. It costs a small step's time."""

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import torch

# These names are private. Without them, every step takes torch's own wrapper.
_module = sys.modules[torch.optim.Optimizer.__module__]
_global_pre_hooks = getattr(_module, "_global_optimizer_pre_hooks", True)
_global_post_hooks = getattr(_module, "_global_optimizer_post_hooks", True)
is_profiling = getattr(torch.autograd, "_profiler_enabled", lambda: True)
set_grad_enabled = getattr(torch._C, "_set_grad_enabled", torch.set_grad_enabled)
# The public form imports the whole compiler at once.
_disable = getattr(torch, "_disable_dynamo", None) or torch.compiler.disable
# Importing it takes about a second, and until something else has, nothing can be compiling.
_COMPILER = "torch._dynamo"


def outside_compiler[Method: Callable[..., Any]](method: Method) -> Method:
    """Keeps torch.compile from tracing `method`, without importing the compiler."""
    disabled = _disable(method)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return disabled(*args, **kwargs) if _COMPILER in sys.modules else method(*args, **kwargs)

    return cast(Method, wrapper)


def sparing_compiler_import[Method: Callable[..., Any]](bound: Method) -> Method:
    """One of torch.optim.Optimizer's methods, without the wrapper that would import the compiler."""
    function: Any = getattr(bound, "__func__", None)
    is_torchs_own = function is vars(torch.optim.Optimizer).get(bound.__name__) and hasattr(function, "__wrapped__")
    if is_torchs_own and _COMPILER not in sys.modules:
        return function.__wrapped__.__get__(cast(Any, bound).__self__)
    return bound


def with_hooks[Method: Callable[..., Any]](step: Method) -> Method:
    hooked_step = torch.optim.Optimizer.profile_hook_step(step)

    @outside_compiler
    @functools.wraps(step)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        own_hooks = getattr(self, "_optimizer_step_pre_hooks", True) or getattr(
            self, "_optimizer_step_post_hooks", True
        )
        # torch wraps the step of a subclass itself.
        if (own_hooks or _global_pre_hooks or _global_post_hooks or is_profiling()) and type(self).step is wrapper:
            return hooked_step(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    vars(wrapper)["hooked"] = True
    return cast(Method, wrapper)
