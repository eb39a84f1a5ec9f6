"""REMIND (Hayes et al., 2020): replays quantised features of a late layer, one new record at a time."""

from secure_fcil.methods.settings.baselines import RemindSettings
from secure_fcil.methods.streaming import Streaming


class Remind(Streaming[RemindSettings]):
    Settings = RemindSettings
    summary = "Freezes the lower layers, and replays their quantised features as each record streams by."

    def default_cut(self, most: int) -> int:
        return most
