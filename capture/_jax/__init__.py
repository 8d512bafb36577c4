"""The JAX back end. `backend.py` puts it together, and nothing else imports this package.

A tap leaves a primitive of ours in the jaxpr (`primitives`). When a compiled function that has one is called (`calls`),
its jaxpr is rewritten to return the values that this step records as extra results (`rewriting`, `payload`). The drain
takes those apart (`readback`). So nothing calls back to the host, and a step that records nothing is the bare program.
"""
