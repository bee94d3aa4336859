"""Spares the hundreds of processes that the tests start a third of their time to import and to exit.

That goes on looking for garbage among the objects of JAX and the graph library, which all stay.
"""

import atexit
import gc

gc.set_threshold(50_000, 10, 10)
atexit.register(gc.freeze)
