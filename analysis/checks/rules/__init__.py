"""The built-in rules. To add one, put a file here with a function under `@rule`. Nothing else needs to list it."""

#: The rules whose faults keep a model from learning, so that most other findings may follow from them.
SETUP = ("output-mismatch", "broadcast-loss", "input-scale", "poor-initialization")
#: With those by which training then goes wrong.
UNSTABLE = (*SETUP, "update-ratio", "loss-spike", "exploding-gradient")
#: With those that show where the signal is lost.
BLOCKED = (*UNSTABLE, "cause", "non-finite", "no-gradient", "dead-units", "saturated-units")

NO_VALIDATION = 'The run has no validation. Give `fit` some validation data, and record with what="health".'
