"""One call of a decorated kernel: its shape, and the configs that it may be launched with."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tiletune.client.autotuning.kernel import Arguments, AutotunedKernel
from tiletune.client.autotuning.untuned import warn_if_untuned
from tiletune.client.candidates import Candidate
from tiletune.client.device import probe
from tiletune.client.resolver import Resolver
from tiletune.core.caching import cached
from tiletune.core.lookup.index import Answer, Match
from tiletune.core.values import Config, Shape, canonical


class AllowedConfig(NamedTuple):
    values: Config
    config: Any
    """Triton's object, as the pruning function returned it."""


class Launch:
    """`kwargs` has `grid` and `warmup` too, as Triton's pruning functions get them. `pruned` spares the pruning."""

    def __init__(
        self, kernel: AutotunedKernel, args: Sequence[Any], kwargs: dict[str, Any], pruned: Sequence[Any] | None = None
    ) -> None:
        self.kernel, self.args, self.kwargs = kernel, args, kwargs
        self._positional = dict(zip(kernel.parameters, args, strict=False))
        passed = {name: value for name, value in kwargs.items() if name in kernel.parameters}
        self.arguments: Arguments = kernel.defaults | self._positional | passed
        configs, self._pruning = kernel.autotuner.configs, kernel.autotuner.dispatcher.pruning
        if pruned is None:
            # Triton does not prune a lone config.
            pruned = self._pruning.early(configs, self._positional, kwargs) if len(configs) > 1 else configs
        self.allowed = self._described(pruned)
        self.resets = False
        """Whether `reset_to_zero` and the autotuner's `pre_hook` apply to it."""
        self.is_carried_out = True
        """Otherwise an observer hears that it is `launching`, and no more."""

    @property
    def has_data(self) -> bool:
        """A warm-up may be given dtypes for tensors, and a trace has fake ones and no `warmup`."""
        return self.kwargs.get("warmup") is False

    @cached
    def shape(self) -> Shape:
        return self.kernel.shape_of(self.arguments)

    @cached
    def modelled(self) -> list[AllowedConfig]:
        """What `perf_model` and `top_k` leave."""
        if len(self.allowed) > 1 and self._pruning.has_model:
            configs = [each.config for each in self.allowed]
            return self._described(self._pruning.modelled(configs, self._positional, self.kwargs))
        return self.allowed

    @cached
    def searched(self) -> list[AllowedConfig]:
        """The default first, then the others that are `modelled`."""
        wanted = self.kernel.default_config and self.kernel.values_of(self.kernel.default_config)
        default = [each for each in self.allowed if each.values == wanted][:1]
        return default + [each for each in self.modelled if each.values != wanted] or self.allowed[:1]

    @cached
    def ordered(self) -> dict[str, AllowedConfig]:
        """The allowed configs by their canonical text, in the order in which an untuned launch tries them."""
        ordered: dict[str, AllowedConfig] = {}
        for each in (*self.searched, *self.allowed):
            ordered.setdefault(canonical(each.values), each)
        return ordered

    def allows(self, config: Config) -> bool:
        return canonical(config) in self._by_text

    def untuned_order(self) -> list[Config]:
        return [each.values for each in self.ordered.values()]

    def candidates(self, resolver: Resolver) -> Iterator[Candidate]:
        """The resolver's. A lone config has no winner, and is looked up only if it may be known to be wrong."""
        kernel, device = self.kernel, probe()
        if len(self.allowed) > 1:
            for candidate in resolver.candidates(kernel, self.shape, device, self):
                warn_if_untuned(kernel, self.shape, candidate)
                yield candidate
            return
        if resolver.has_faults(kernel, device):  # This raises if it is.
            next(resolver.fallbacks(kernel, self.shape, device, [self.allowed[0].values]))
        yield self.as_lone()

    def as_lone(self) -> Candidate:
        """Its first config, with no lookup."""
        return Candidate(Answer(self.kernel.name, Match.DEFAULT, self.allowed[0].values))

    def options_with(self, allowed: AllowedConfig) -> Arguments:
        """All that it passes beside its arguments when it takes this config, before any heuristics."""
        passed = {name: value for name, value in self.kwargs.items() if name not in self.arguments}
        return passed | dict(allowed.config.all_kwargs())

    def grid_for(self, arguments: Arguments, options: Arguments) -> tuple[int, ...]:
        """`options` have the values of the heuristics too."""
        if callable(grid := self.kwargs["grid"]):
            grid = grid(arguments | {name: options[name] for name in self.kernel.parameters if name in options})
        return tuple(map(int, grid))

    def config_of(self, candidate: Candidate) -> AllowedConfig:
        return self._by_text[canonical(candidate.config)]

    @cached
    def _by_text(self) -> dict[str, AllowedConfig]:
        """Of configs with equal values, the first."""
        return {canonical(each.values): each for each in reversed(self.allowed)}

    def _described(self, configs: Sequence[Any]) -> list[AllowedConfig]:
        return list(map(AllowedConfig, self.kernel.values_of_all(configs), configs))
