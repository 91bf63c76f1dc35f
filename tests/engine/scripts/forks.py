import multiprocessing
import threading

from common import check, in_forked_child

import prim  # noqa: F401

if __name__ == "__main__":
    compiler = threading.Thread(target=check)
    compiler.start()
    for _ in range(3):  # during the imports and the compilations
        compiler.join(0.05)
        in_forked_child(check)
    compiler.join()
    in_forked_child(check)  # after use
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply(check).startswith("simd")
    check()
