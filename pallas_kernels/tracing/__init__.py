"""Everything that leans on the insides of JAX: its `jaxprs`, its `tracers` and its `lowering`.

Nothing of those is imported before it is used, so a change in JAX cannot break an import. Each
function says what happens if JAX has changed. That may cost speed, and never changes a result.
"""
