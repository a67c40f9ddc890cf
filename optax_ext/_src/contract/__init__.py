"""What each of our optimizers and wrappers has to supply. Read this folder first.

An update has two phases, so that one norm can cover all gradients before any weight moves:

    pending = transformation.prepare(grads, state, params, extra)
    verdict = guard(pending.guards, pending.plans, ...)
    finished = pending.finish(verdict)

`chains/driver.py` makes these calls once, for the outermost of our transformations.
"""
