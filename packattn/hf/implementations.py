"""packattn's values of `attn_implementation`: one name for each choice of options.

transformers keeps the name on the config, looks the attention function up by it in every layer, and
leaves it out of config.json. So the options need no state of their own.
"""

from __future__ import annotations

from typing import Any

from packattn import api
from packattn.hf.transformers_private import attn_implementation_of

NAME = "packattn"


def implementation(*, backend: str = "auto", deterministic: bool = True) -> str:
    """The `attn_implementation` that runs packattn with these options.

    Pass it to `from_pretrained`, `from_config` or `set_attn_implementation`. The defaults give
    "packattn".

    Args:
        backend: As for `packattn.attention`.
        deterministic: False allows a faster backward whose rounding varies from run to run.
    """
    api.check_backend(backend)
    if not isinstance(deterministic, bool):
        raise TypeError(f"deterministic must be True or False, got {deterministic!r}")
    name = NAME if backend == "auto" else f"{NAME}_{backend}"
    return name if deterministic else f"{name}_nondeterministic"


OPTIONS_BY_NAME: dict[str, dict[str, Any]] = {
    implementation(backend=backend, deterministic=deterministic): {
        "backend": backend,
        "deterministic": deterministic,
    }
    for backend in api.BACKEND_NAMES
    for deterministic in (True, False)
}


def uses_packattn(config: Any) -> bool:
    return attn_implementation_of(config) in OPTIONS_BY_NAME
