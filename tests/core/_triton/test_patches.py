import ast
import gc
import threading

import triton

import xpu_core
from support.kernels import add, norm


def test_two_threads_do_not_parse_kernels_at_once():
    """Before Python 3.11.9, a parse that a garbage collection interrupts fails if another thread parses meanwhile."""
    other, long = threading.Thread(target=lambda: add.parse()), triton.jit(norm.fn)
    vars(long).update(dict.fromkeys(("src", "_src"), norm.src + "    x = [1]\n" * 5000))
    waited, parse = [], ast.parse

    def interrupt(*args):
        if other.ident is None:
            other.start()
            other.join(0.5)
            waited.append(other.is_alive())

    with xpu_core.activate(device="cpu"):
        gc.collect()
        gc.callbacks.append(interrupt)
        try:
            long.parse()
        finally:
            gc.callbacks.remove(interrupt)
        other.join()
        assert ast.parse is parse
    assert waited == [True]
