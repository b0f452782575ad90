"""The two ways in which a study stops without a verdict."""


class StudyError(ValueError):
    """The plan, the data or the output folder cannot be used."""


class TaskError(RuntimeError):
    """The task failed. This says nothing about the optimizer, so the run is not scored."""
