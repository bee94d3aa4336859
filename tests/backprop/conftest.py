from tests.backprop.checks import quick_compiles  # noqa: F401
