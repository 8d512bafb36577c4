"""The errors and the warning that users catch. Each derives from the built-in they would expect."""


class CaptureError(Exception):
    """The base of every error that only `capture` raises."""


class CaptureWarning(UserWarning):
    """Something was not recorded as asked, or a recorded value is not finite."""


class RecordsLostError(CaptureError, RuntimeError):
    """Records could not be kept, and the session has `on_error="raise"`."""


class NonFiniteError(CaptureError, FloatingPointError):
    """A recorded tap holds a NaN or Inf, and the session has `on_nonfinite="raise"`."""


class ReplayError(CaptureError, RuntimeError):
    """A kept step doesn't go as it went in the job, so `capture.explain` can name no cause."""


class StoreError(CaptureError, OSError):
    """A run can't be reached, written or understood, or one of its files is damaged."""


class FindingError(CaptureError, RuntimeError):
    """A check found a fault during training, and the session has `on_finding="raise"`. See `.finding`."""

    def __init__(self, finding: object, more: str = "") -> None:
        super().__init__(f"{finding}{more}")
        self.finding = finding
