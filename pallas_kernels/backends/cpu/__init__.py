"""A native CPU kernel: the body becomes one vectorised, threaded loop, compiled with llvmlite.

A body goes through `trace` (to a graph), `stages` and `instructions` (to vector operations),
`tiles` and `loop` (to a function over one chunk of an array), `handler` (to an XLA custom call that
shares the chunks out to threads) and `machine` (to machine code).
Those that need llvmlite are imported only once it is known to be there.
"""
