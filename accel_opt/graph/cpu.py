"""What the lowerings and programs need to know of XLA on CPU."""

import functools
import os

import jax

_EMITTERS = "xla_cpu_use_fusion_emitters"
_LEVEL = "xla_backend_optimization_level"
_MANY_TENSORS = 120


def in_use() -> bool:
    return jax.default_backend() == "cpu"


def is_narrow() -> bool:
    """Whether this process computes on a single CPU core, where XLA's threads gain nothing."""
    cores = len(os.sched_getaffinity(0))
    return in_use() and cores == 1


def unrolled() -> int:
    """The turns of a light loop to compile as one. A GPU launches them together, and a CPU gains nothing."""
    return 1 if in_use() else 8


def has_bad_emitters() -> bool:
    """With its fusion emitters, 0.7.1 silently got a strided convolution's second derivative wrong, and 0.10 right."""
    return jax.__version_info__ < (0, 10) and in_use()


def compiler_options(*, convolves: bool, small_tensors: int = 0) -> dict[str, str | int] | None:
    options: dict[str, str | int] = dict(options_for_convolutions() or {}) if convolves else {}
    if in_use():
        options["xla_cpu_prefer_vector_width"] = 512  # XLA stops at 256 bits, also where the processor has more.
    if in_use() and _LEVEL not in os.environ.get("XLA_FLAGS", ""):
        options[_LEVEL] = 2  # It compiles in two thirds of the time of the default 3, and the code is as fast.
    if is_narrow():
        options["xla_cpu_multi_thread_eigen"] = False
    # Each tensor has kernels of its own, and the fusion emitters take half a megabyte for each while they compile.
    if has_bad_emitters() or (small_tensors > _MANY_TENSORS and _has_option(_EMITTERS, False)):
        options[_EMITTERS] = False
    return options or None


def options_for_convolutions() -> dict[str, str] | None:
    """Newer XLA hands convolutions to YNNPACK, which takes up to twice as long as Eigen. These options prevent it."""
    name, value = (
        "xla_cpu_experimental_ynn_fusion_type",
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
    )
    return {name: value} if _has_option(name, value) else None


@functools.cache
def _has_option(name: str, value: str | bool) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except RuntimeError:
        return False
    return in_use()
