import sys
import threading

import prim

sys.setswitchinterval(1000)  # so the other thread runs only if this one lets go
md = prim.MemoryDesc((2000, 1000), "f32")
pd = prim.Engine(threads=1).primitive_desc(prim.SoftmaxForward(md))
context = prim.Primitive(pd).bind(src=prim.Memory(md), dst=prim.Memory(md))
gate = threading.Lock()
ran = []
gate.acquire()
threading.Thread(target=lambda: ran.append(gate.acquire())).start()
gate.release()
for _ in range(50):
    context.execute()
assert ran == [True]
