"""One module for each kind of strategy. To support another, add a file here that has these two names:

- `STRATEGIES`: the classes that it is for. It also gets their subclasses, unless another module names those.
- `place(strategy, context)`: the `Placement` in a replica context, which is `None` outside any replica.
"""
