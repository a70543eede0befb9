"""Says what went wrong in a run, and what to try. docs/diagnosis.md has each rule.

Most signs also occur in healthy runs: a solved task has a low entropy, a tiny KL and nothing left to explain.
So they only count while the returns show that something is amiss.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from acktr.common.infos import SUCCESS
from acktr.runs.snapshot import Snapshot
from acktr.runtime.output import show_number

_FIRST_JUDGED_UPDATE = 10
_ENDLESS_STEPS = 5000  # of one environment
_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)  # with a deviation of 1


class Finding(NamedTuple):
    name: str
    symptom: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.symptom} {self.remedy}"


def diagnose(run: Snapshot) -> list[Finding]:
    """The gravest comes first."""
    return list(_Examination(run).findings())


class _Examination:
    def __init__(self, run: Snapshot) -> None:
        self.settings, self.progress, self.actions = run.settings, run.progress, run.actions
        self.vitals = vitals = run.progress.vitals
        self.success = run.progress.figures().get(SUCCESS)
        early, late, peak = vitals.early, vitals.late, vitals.peak

        # Whether the task is solved is known from its successes or its registration, or not at all.
        self.is_solved: bool | None = None
        if self.success is not None:
            self.is_solved = self.success >= 0.9
        elif vitals.solved_at is not None and run.progress.episodes:
            self.is_solved = run.progress.mean("score") >= vitals.solved_at

        is_zero_sum = abs(late.mean) < 1e-6 * math.sqrt(late.variance)  # self-play, whose mean cannot rise
        can_tell = late.is_enough and not (self.is_solved or is_zero_sum)
        has_risen = can_tell and peak.lead_over(early) > 4
        lost_most = peak.mean - late.mean > (peak.mean - early.mean) / 2
        self.has_fallen = has_risen and lost_most and peak.lead_over(late) > 4
        self.is_flat = can_tell and not self.has_fallen and late.lead_over(early) < 2

    def findings(self) -> Iterator[Finding]:
        if self.vitals.is_waiting:
            yield Finding(
                "not_started",
                f"Learning waits until the replay buffer holds {self.settings.replay_start:,} transitions.",
                "Train for longer, or lower replay_start.",
            )
            return
        yield from self._skipped_steps()
        if self.vitals.updates < _FIRST_JUDGED_UPDATE or self.is_solved:
            return
        if no_reward := list(self._no_reward()):  # the other signs would only follow from that
            yield from no_reward
            return
        yield from self._outcome()
        is_stuck = self.is_flat or self.has_fallen
        collapsed = list(self._entropy_collapsed()) if is_stuck or self.is_solved is False else []
        yield from collapsed
        yield from self._kl_too_high()
        if is_stuck and not collapsed:  # a policy without noise hardly moves anyway
            yield from self._kl_too_low()
        if is_stuck:
            yield from self._critic_explains_nothing()
        yield from self._saturated_actions()

    def _skipped_steps(self) -> Iterator[Finding]:
        skipped, updates, cause = self.progress.skipped_updates, self.progress.updates, self.vitals.last_skip
        if cause and skipped > 0.05 * updates:
            rewards_too = "" if self.settings.replay else " and normalize_rewards"
            yield Finding(
                "skipped_steps",
                f"{skipped:,} of {updates:,} updates were skipped, the last because {cause}.",
                f"Look for huge observations or rewards, keep normalize_observations{rewards_too} on, "
                f"and try {self._smaller_steps()}.",
            )

    def _no_reward(self) -> Iterator[Finding]:
        reward, lengths = self.vitals.least_reward, {episode.length for episode in self.progress.episodes}
        late, early = self.vitals.late, self.vitals.early
        lengths_matter = reward and (
            len(lengths) > 1 or early.variance or (late.weight and late.mean != early.mean)
        )
        if reward == self.vitals.greatest_reward and not lengths_matter:
            yield Finding(
                "no_reward",
                f"Every reward has been {reward:g}, so nothing has told good actions from bad ones.",
                "Check that the environment can pay a reward. If it is only rare, also reward progress "
                f"towards it, begin with easier episodes, or explore more with {self._more_noise()}.",
            )

    def _outcome(self) -> Iterator[Finding]:
        early, late, peak = (
            show_number(r.mean) for r in (self.vitals.early, self.vitals.late, self.vitals.peak)
        )
        each = self.vitals.updates * self.settings.rollout_steps
        if not self.progress.episodes and each >= _ENDLESS_STEPS:
            yield Finding(
                "no_episodes",
                f"No episode has ended in {each:,} steps of each environment, so there is no return to show.",
                "Give episodes a time limit, as with the wrapper TimeLimit(1000).",
            )
        elif self.has_fallen:
            yield Finding(
                "return_fell",
                f"The mean return rose from {early} to {peak}, and then fell to {late}.",
                f"A run folder's best.zip has the best policy. Try {self._smaller_steps()}.",
            )
        elif self.is_flat:
            yield Finding(
                "no_progress",
                f"The mean return has not clearly risen: it was {early} at first, and is {late} now.",
                "Try more steps, or let acktr tune search for better settings.",
            )
        if self.success is not None and self.success < 0.05 and len(self.progress.episodes) >= 50:
            yield Finding(
                "no_success",
                f"{self.success:.0%} of the last {len(self.progress.episodes)} episodes were a success.",
                "Check that a success earns more than anything else, such as standing still or ending early. "
                "If it does, also reward progress towards it, or try more steps, easier episodes at first, "
                f"or {self._more_noise()}.",
            )

    def _entropy_collapsed(self) -> Iterator[Finding]:
        entropy, classes = self.vitals.entropy, self.actions.classes
        if classes:
            most = sum(map(math.log, classes))
            is_low, detail = entropy < 0.05 * most, f"its entropy is {entropy:.2g} of a possible {most:.2g}"
        else:
            noise = math.exp(self._log_noise())
            is_low, detail = noise < 0.05, f"its noise is {noise:.2g}, on a scale from -1 to 1"
        if is_low:
            yield Finding(
                "entropy_collapsed",
                f"The policy has stopped exploring: {detail}.",
                f"Try {self._more_noise()}, or {self._smaller_steps()}.",
            )

    def _kl_too_high(self) -> Iterator[Finding]:
        kl, bound = self.vitals.kl, self.vitals.max_kl
        if bound and kl > 10 * bound:
            yield Finding(
                "kl_too_high",
                f"Updates move the policy too far: the KL is {kl:.2g}, far above its bound of {bound:.2g}.",
                f"Try {'' if self.settings.measure_kl else 'measure_kl on, or '}"
                f"damping {10 * self.settings.damping:.2g}.",
            )

    def _kl_too_low(self) -> Iterator[Finding]:
        """A short step on a batch without a signal is meant. One that a setting holds back is not."""
        kl, bound, settings = self.vitals.kl, self.vitals.max_kl, self.settings
        if bound and settings.max_kl < 1e-4:
            yield Finding(
                "kl_too_low",
                f"The policy hardly moves, since the bound on its KL is only {bound:.2g}.",
                "Try max_kl 0.01.",
            )
        elif kl < 0.001 * bound and self.vitals.unshortened > 0.8:
            yield Finding(
                "kl_too_low",
                f"The policy hardly moves: the KL is {kl:.2g}, far below its bound of {bound:.2g}.",
                f"Try learning_rate {100 * settings.learning_rate:.3g}, "
                f"or damping {settings.damping / 10:.2g}.",
            )

    def _critic_explains_nothing(self) -> Iterator[Finding]:
        explained, settings = self.vitals.explained_variance, self.settings
        if explained < 0.05 and self.vitals.late.variance:
            memory = "frame_stack 4" if settings.replay else "frame_stack 4 or recurrent lstm"
            memory = memory if settings.recurrent == "none" else "a fuller observation"
            batch = "replay_batch_size" if settings.replay else "rollout_steps"
            yield Finding(
                "critic_explains_nothing",
                f"The critic cannot predict the returns: its explained variance is {explained:.2f}.",
                f"If the observation hides some of the state, try {memory}. If the rewards are noisy, try "
                f"{batch} {4 * getattr(settings, batch)}.",
            )

    def _saturated_actions(self) -> Iterator[Finding]:
        if self.vitals.saturated > 0.9:
            yield Finding(
                "saturated_actions",
                f"{self.vitals.saturated:.0%} of the policy's actions lie at a bound of the action space.",
                "Unless the best actions are such extremes, widen the space, charge for large actions, or "
                f"try overshoot_coef {max(3 * self.settings.overshoot_coef, 0.3):.2g}.",
            )

    def _log_noise(self) -> float:
        """The present log σ of continuous actions. Sparse rewards raise it above `initial_log_std`."""
        return self.vitals.entropy / self.actions.size - _GAUSSIAN_ENTROPY

    def _more_noise(self) -> str:
        settings = self.settings
        if self.actions.classes:
            return f"entropy_coef {max(3 * settings.entropy_coef, 0.05):.2g}"
        first = round(max(settings.initial_log_std + 0.5, self._log_noise() + 0.5, 0), 1)
        floor = " and min_log_std -2" if settings.min_log_std < -3 and self.actions.bounded.any() else ""
        return f"initial_log_std {first:.2g}{floor}"

    def _smaller_steps(self) -> str:
        if self.settings.optimizer == "kfac":
            return f"max_kl {min(self.settings.max_kl / 4, 0.01):.2g}"
        return f"first_order_rate {self.settings.first_order_rate / 4:.2g}"
