"""How a learner is asked to work."""

from dataclasses import dataclass

from tqdm import tqdm


@dataclass(frozen=True)
class Effort:
    seed: int = 0
    progress: bool = False
    warm: bool = False  # the model has been fitted before, and starts from there
    quick: bool = False  # one of many refits in a learning loop, which needs only short horizons

    def bar(self, total: int) -> tqdm:
        return tqdm(total=total, desc="fitting", disable=not self.progress, leave=False)
