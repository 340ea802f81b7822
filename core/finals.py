"""The rule that picks a winner from finals."""

import math
import statistics

from tiletune.core.records import Finals, Status, Trial
from tiletune.core.values import Config

SMALLEST_GAIN = 0.01
STANDARD_ERRORS = 3
# The standard error of a median is 1.253 sigma / sqrt(n), and sigma is 1.483 median absolute deviations.
_MEDIAN_ERROR_PER_DEVIATION = 1.253 * 1.483


def beats(challenger: Trial, leader: Trial) -> bool:
    """Whether `challenger` is faster by more than the noise. Rounds are paired, so that drift cancels."""
    gains = [math.log(old / new) for new, old in zip(challenger.samples_us, leader.samples_us, strict=True)]
    gain = statistics.median(gains)
    deviation = statistics.median(abs(value - gain) for value in gains)
    noise = STANDARD_ERRORS * _MEDIAN_ERROR_PER_DEVIATION * deviation / math.sqrt(len(gains))
    # Most rounds can favour a config whose median, the time that users see, is the higher one.
    is_lower = statistics.median(challenger.samples_us) < statistics.median(leader.samples_us)
    return is_lower and gain > max(SMALLEST_GAIN, noise)


def passed_trial(finals: Finals, config: Config | None) -> Trial | None:
    return next((trial for trial in finals.trials if trial.config == config and trial.status is Status.OK), None)


def pick_winner(finals: Finals) -> Trial | None:
    """The fastest finalist that beats the default, else the default. An incumbent stays until it is beaten."""
    default, incumbent = passed_trial(finals, finals.default), passed_trial(finals, finals.incumbent)
    contenders = [
        trial for trial in finals.trials if trial.status is Status.OK and (default is None or beats(trial, default))
    ]
    if not contenders:
        return default
    fastest = min(contenders, key=lambda trial: statistics.median(trial.samples_us))
    if incumbent is not None and incumbent in contenders and not beats(fastest, incumbent):
        return incumbent
    return fastest
